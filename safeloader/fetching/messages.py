"""What a fetcher is asked for, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..evidence.failure import Failure
from ..evidence.misfit import Record


class Plan(NamedTuple):
    """How to recover within one batch. Its candidates are numbered: its own samples, then the spares."""

    task: int
    record: Record
    spares: tuple[Any, ...] = ()
    bad: frozenset[int] = frozenset()  # candidates that must not be run
    careful: bool = False  # take each sample through every stage alone, to see which one crashes
    only_loads: bool = False  # stop before collate_fn


class Setback(NamedTuple):
    """A failure that was recovered from, with the candidate that stood at each of its positions."""

    failure: Failure
    candidates: tuple[int, ...] | None  # None: positions are candidate numbers
    dropped: tuple[int, ...]  # positions


class Batch(NamedTuple):
    data: Any
    size: int
    slow: tuple[tuple[float, int], ...] = ()  # seconds and position, of samples that may be among the slowest
    stream_start: int = 0
    members: tuple[int, ...] | None = None  # candidates, where the batch is not as it was asked for
    setbacks: tuple[Setback, ...] = ()


class Failed(NamedTuple):
    failure: Failure
    candidates: tuple[int, ...] | None = None
    setbacks: tuple[Setback, ...] = ()


class Shortfall(NamedTuple):
    """The batch needs more spares."""

    needed: int
    loaded: tuple[int, ...]
    setbacks: tuple[Setback, ...] = ()


class StreamEnd(NamedTuple):
    setbacks: tuple[Setback, ...] = ()
    cut_short: Failure | None = None  # a StopIteration that did not come from the stream
    right_after: int | None = None  # the position at which the iterator raised, just before it ended
