"""Read samples from the two kinds of dataset, as torch's fetchers do, noting the position."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Subset

from .position import GETITEM, GETITEMS, ITER, NO_SAMPLE, SAMPLE, STAGE, STREAM_START, Position
from .slowest import Slowest

_clock = time.perf_counter


def keys_of(index: Any, batched: bool) -> list[Any]:
    """One key for each sample of a batch."""
    return (index if type(index) is list else list(index)) if batched else [index]


class MapSource:
    def __init__(self, dataset: Any, batched: bool, position: Position) -> None:
        self.dataset = dataset
        self.slowest = Slowest()
        self._position = position
        # A stock Subset only maps indices in its `__getitems__`; going past it keeps each sample apart.
        self._subsets: list[Any] = []
        self._inner = dataset
        while batched and getattr(type(self._inner), "__getitems__", None) is Subset.__getitems__:
            self._subsets.append(self._inner)
            self._inner = self._inner.dataset
        self.reads_in_bulk = batched and bool(getattr(self._inner, "__getitems__", None))

    def read(self, keys: Sequence[Any], samples: list[Any], first: int = 0) -> None:
        """One by one. Appends as it goes, so that a failure leaves the samples before it."""
        position, dataset, subsets = self._position, self._inner, self._subsets
        position[SAMPLE] = NO_SAMPLE
        position[STAGE] = GETITEM
        clock, slowest = _clock, self.slowest
        then = clock()
        for position[SAMPLE], key in enumerate(keys, first):
            if subsets:
                for subset in subsets:
                    key = subset.indices[key]
            try:
                samples.append(dataset[key])
            finally:
                now = clock()
                if now - then > slowest.to_beat:
                    slowest.note(now - then, position[SAMPLE], key)
            then = now

    def read_bulk(self, index: Any, number: int = NO_SAMPLE) -> Any:
        self._position[SAMPLE] = number
        self._position[STAGE] = GETITEMS
        return self.dataset.__getitems__(index)

    def read_one(self, key: Any, number: int) -> Any:
        if self.reads_in_bulk:
            then = _clock()
            samples = self.read_bulk([key], number)
            if (seconds := _clock() - then) > self.slowest.to_beat:
                self.slowest.note(seconds, number, key)
            return samples[0] if are_samples(samples, 1) else samples
        samples = []
        self.read([key], samples, number)
        return samples[0]


def are_samples(result: Any, count: int) -> bool:
    """`__getitems__` may return anything that its collate_fn understands, such as a finished batch."""
    return type(result) is list and len(result) == count


class StreamSource:
    def __init__(self, dataset: Any, iterator: Iterator[Any], position: Position) -> None:
        self.dataset = dataset
        self.iterator = iterator
        self.has_ended = False
        self.taken = 0  # items asked for so far, those that raised included
        self.slowest = Slowest()
        self._position = position

    def begin_batch(self) -> int:
        self._position[STREAM_START] = self.taken
        return self.taken

    def read(self, count: int, samples: list[Any], first: int = 0) -> None:
        if self.has_ended:
            return
        position, iterator, before = self._position, self.iterator, len(samples)
        position[SAMPLE] = NO_SAMPLE
        position[STAGE] = ITER
        slowest, then = self.slowest, _clock()
        try:
            for position[SAMPLE] in range(first, first + count):
                samples.append(next(iterator))
                now = _clock()
                if now - then > slowest.to_beat:
                    slowest.note(now - then, position[SAMPLE])
                then = now
        except StopIteration:
            self.has_ended = True
        except BaseException:
            self.taken += 1
            raise
        finally:
            self.taken += len(samples) - before
