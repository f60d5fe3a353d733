"""Pick out the few samples that may be among the slowest, so that the rest need not be sent."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

KEPT = 5


class Slowest:
    def __init__(self) -> None:
        self.to_beat = 0.0
        self._seconds: dict[Hashable, float] = {}
        self._found: tuple[tuple[float, int], ...] = ()

    def note(self, seconds: float, position: int, key: Any = None) -> None:
        """For a sample that took longer than `to_beat`. One that a sampler repeats takes one place."""
        known, name = self._seconds, key if type(key) in (int, str) else object()
        if seconds > known.get(name, 0.0):
            known[name] = seconds
            if len(known) > KEPT:
                del known[min(known, key=known.__getitem__)]
            self.to_beat = min(known.values()) if len(known) == KEPT else 0.0
            self._found = (*(entry for entry in self._found if entry[0] >= self.to_beat), (seconds, position))

    def take(self) -> tuple[tuple[float, int], ...]:
        """The seconds and positions of those noted since the last call."""
        found, self._found = self._found, ()
        return found
