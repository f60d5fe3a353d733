"""How one trait is spread over the samples, remembering who has each value only while that may prove rare."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

_MANY_VALUES = 64
_MOST_SIZES = 2000


class Spread:
    """Samples go by ordinal. Adding and merging give the same result in any order."""

    def __init__(self, room: int) -> None:
        self.counts: Counter[Any] = Counter()
        self.total = 0
        self._room = room  # the most samples that can count as rare
        self._holders: dict[Any, array[int]] = {}

    def add(self, value: Any, ordinals: Iterable[int], count: int) -> None:
        if len(self.counts) >= _MOST_SIZES and value not in self.counts:
            value = min(self.counts, key=lambda known: abs(known - value)) if isinstance(value, int) else None
        self.counts[value] += count
        self.total += count
        if self.counts[value] > self._room or len(self.counts) > _MANY_VALUES:
            self._holders.pop(value, None)
        else:
            self._holders.setdefault(value, array("I")).extend(ordinals)
        if len(self.counts) == _MANY_VALUES + 1:
            self._holders.clear()

    def merge(self, other: Spread) -> None:
        for value, count in other.counts.items():
            self.add(value, other._holders.get(value, ()), count)

    def ranked(self) -> list[tuple[Any, int]]:
        return sorted(self.counts.items(), key=lambda item: (-item[1], str(item[0])))

    @property
    def usual(self) -> Any:
        return self.ranked()[0][0] if self.counts else None

    def is_rare(self, count: int) -> bool:
        return count <= max(self.total // 10, 1) and self.total >= 4 * count

    def rare(self) -> list[Any]:
        return [value for value, count in self.ranked()[1:] if self.is_rare(count) and value in self._holders]

    def holders(self, *values: Any) -> list[int]:
        return sorted({ordinal for value in values for ordinal in self._holders.get(value, ())})
