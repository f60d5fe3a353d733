"""Pick out the few samples that may be among the slowest, so that the rest need not be sent."""

from __future__ import annotations

import heapq
import operator

KEPT = 5


class Slowest:
    def __init__(self) -> None:
        self._seconds = [0.0] * KEPT

    def among(self, times: list[float]) -> tuple[tuple[float, int], ...]:
        """`times` holds the clock before the first sample and after each."""
        slowest = self._seconds
        if times[-1] - times[0] <= slowest[0] or max(map(operator.sub, times[1:], times)) <= slowest[0]:
            return ()
        found = []
        for position, seconds in enumerate(map(operator.sub, times[1:], times)):
            if seconds > slowest[0]:
                heapq.heapreplace(slowest, seconds)
                found.append((seconds, position))
        return tuple(found)
