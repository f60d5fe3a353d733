"""What a scan asks of its workers, and what they send back. Samples never travel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..evidence.failure import Failure
from ..evidence.ranges import Range, flaw_in
from ..report import Sample
from .traits import Traits, magnitude, traits_of

_SMALL_LABEL = 1000


@dataclass
class Chunk:
    """Samples to read. Positions in a summary count through all its batches."""

    batches: Sequence[Sequence[Any]]
    seed: int
    repeats: int
    collates: bool

    def __iter__(self) -> Iterator[Any]:
        return (key for batch in self.batches for key in batch)


@dataclass
class CloseUp:
    """A second look at one sample, and whether it collates with a usual one."""

    key: Any
    beside: Sequence[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter([self.key, *self.beside])


class Portrait(NamedTuple):
    sample: Sample
    clashes: bool


class Fault(NamedTuple):
    cause: Hashable
    positions: tuple[int, ...]
    failure: Failure | None  # the first few of each cause
    members: Sequence[int] = ()  # the positions that those in the failure stand for


@dataclass
class Summary:
    size: int = 0
    seen: dict[tuple[str, Traits, int | None], list[int]] = field(default_factory=dict)  # with the magnitude
    ranges: dict[str, Range] = field(default_factory=dict)
    labels: dict[str, Counter[int] | None] = field(default_factory=dict)
    not_finite: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    slow: list[tuple[float, int]] = field(default_factory=list)
    worker: int = 0
    stream_start: int = 0
    openings: list[tuple[int, ...]] = field(default_factory=list)  # fingerprints of a stream's first items
    generators: dict[str, int] = field(default_factory=dict)  # fingerprints of those that the dataset draws on

    def add(self, position: int, sample: Any) -> None:
        for path, traits, extent in list(traits_of(sample)):
            if extent is not None and (flaw := flaw_in(extent)):
                self.not_finite.setdefault((path, flaw), []).append(position)
                extent = None
            self.seen.setdefault((path, traits, extent and magnitude(extent)), []).append(position)
            if extent is not None:
                low, high = self.ranges.get(path, extent)
                self.ranges[path] = min(low, extent[0]), max(high, extent[1])
                if type(extent[0]) is int and traits.kind != "list" and math.prod(traits.shape or ()) == 1:
                    self._count_label(path, extent[0])

    def keep_first(self, count: int) -> None:
        """A stream's workers cannot know where the limit falls. Ranges and label counts stay as they are."""
        if count < self.size:
            self.size = count
            for table in (self.seen, self.not_finite):
                for key, positions in list(table.items()):
                    positions[:] = [position for position in positions if position < count]
                    if not positions:
                        del table[key]  # type: ignore[arg-type]
            self.faults = [fault for fault in self.faults if max((*fault.positions, *fault.members)) < count]
            self.slow = [entry for entry in self.slow if entry[1] < count]

    def _count_label(self, path: str, label: int) -> None:
        if abs(label) >= _SMALL_LABEL:
            self.labels[path] = None
        elif path not in self.labels:
            self.labels[path] = Counter([label])
        elif (counts := self.labels[path]) is not None:
            counts[label] += 1
