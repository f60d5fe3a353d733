"""Pick out the few samples that may be among the slowest, so that the rest need not be sent."""

from __future__ import annotations

import heapq

KEPT = 5


class Slowest:
    def __init__(self) -> None:
        self.to_beat = 0.0
        self._seconds = [0.0] * KEPT
        self._found: tuple[tuple[float, int], ...] = ()

    def note(self, seconds: float, position: int) -> None:
        """For a sample that took longer than `to_beat`."""
        heapq.heapreplace(self._seconds, seconds)
        self.to_beat = self._seconds[0]
        self._found = (*heapq.nlargest(KEPT - 1, self._found), (seconds, position))

    def take(self) -> tuple[tuple[float, int], ...]:
        """The seconds and positions of those noted since the last call."""
        found, self._found = self._found, ()
        return found
