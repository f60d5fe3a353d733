"""Choose replacements, only ever from indices that this loader's sampler has given in this epoch."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ..fetching.sources import keys_of
from ..report.indices import identity

_POOL = 10_000  # the latest indices; older ones are forgotten


class Spares:
    def __init__(self, batched: bool, seed: int, epoch: int) -> None:
        self._batched = batched
        self._random = random.Random(f"{seed}-{epoch}")  # none of the user's streams
        self._given: deque[Any] = deque(maxlen=_POOL)
        self._read_ahead: deque[Any] = deque()
        self._sampler: Iterator[Any] = iter(())

    def next_index(self, sampler: Iterator[Any]) -> Any:
        self._sampler = sampler
        return self._read_ahead.popleft() if self._read_ahead else self._take_from_the_sampler()

    def a_few(self, count: int, is_excluded: Callable[[Hashable], bool]) -> list[Any]:
        """Quick, and so perhaps fewer than `count`."""
        drawn = self._random.choices(self._given, k=count) if self._given else []
        return _distinct(drawn, is_excluded)

    def more(self, count: int, is_excluded: Callable[[Hashable], bool]) -> list[Any]:
        """Fewer than `count` only if the sampler has no more to give."""
        fresh = _distinct(self._given, is_excluded)
        while len(fresh) < count and len(self._read_ahead) < _POOL:
            try:
                self._read_ahead.append(index := self._take_from_the_sampler())
            except StopIteration:
                break
            fresh = _distinct([*fresh, *keys_of(index, self._batched)], is_excluded)
        return self._random.sample(fresh, min(count, len(fresh)))

    def _take_from_the_sampler(self) -> Any:
        index = next(self._sampler)
        if self._batched and (type(index) is list or isinstance(index, Iterator)):
            index = list(index)
        self._given.extend(keys_of(index, self._batched))
        return index


def _distinct(keys: Iterable[Any], is_excluded: Callable[[Hashable], bool]) -> list[Any]:
    return [key for name, key in {identity(key): key for key in keys}.items() if not is_excluded(name)]
