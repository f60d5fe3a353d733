"""How long the trainer waits, which samples are slow, and what the workers weigh."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..fetching.slowest import KEPT
from ..report import words
from ..report.indices import plain_index, show_index


class SlowSample(NamedTuple):
    index: Any  # in a stream, the position
    seconds: float


@dataclass(frozen=True, repr=False)
class Stats:
    """Since the loader was made. Time counts from each epoch's start to its latest batch."""

    batches: int
    seconds: float
    waiting_seconds: float
    slowest: tuple[SlowSample, ...]
    worker_memory: tuple[int, ...]  # resident bytes, by worker id

    @property
    def waiting(self) -> float:
        """The share of the time that was spent waiting for data, from 0 to 1."""
        return min(self.waiting_seconds / self.seconds, 1.0) if self.seconds else 0.0

    def __repr__(self) -> str:
        if not self.batches:
            return "safeloader: no batch has been loaded yet"
        lines = [
            f"safeloader: {words.count(self.batches, 'batch', 'batches')} in {words.duration(self.seconds)}",
            f"  waiting {self.waiting:.0%} of the time ({words.duration(self.waiting_seconds)}) for data",
        ]
        if self.slowest:
            slowest = (f"sample {show_index(slow.index)} ({words.duration(slow.seconds)})" for slow in self.slowest)
            lines.append(f"  slowest {', '.join(slowest)}")
        if self.worker_memory:
            workers = (f"worker {number} {words.size(size)}" for number, size in enumerate(self.worker_memory))
            lines.append(f"  memory  {', '.join(workers)} (resident, shared pages included)")
        return "\n".join(lines)


class Timing:
    def __init__(self) -> None:
        self.seconds = self.waiting_seconds = 0.0
        self.worker_memory: dict[int, int] = {}
        self._slowest: list[SlowSample] = []
        self._counted_up_to = 0.0

    def begin_epoch(self) -> None:
        self._counted_up_to = time.perf_counter()

    def note_wait(self, asked: float) -> None:
        now = time.perf_counter()
        self.waiting_seconds += now - asked
        self.seconds += now - self._counted_up_to
        self._counted_up_to = now

    def note_slow(self, index: Any, seconds: float) -> None:
        if len(self._slowest) < KEPT or seconds > self._slowest[-1].seconds:
            slow = SlowSample(plain_index(index), seconds)
            if all(known.index != slow.index or known.seconds < seconds for known in self._slowest):
                others = [known for known in self._slowest if known.index != slow.index]
                self._slowest = sorted([*others, slow], key=lambda sample: -sample.seconds)[:KEPT]

    def frozen(self, batches: int) -> Stats:
        memory = tuple(self.worker_memory.get(number, 0) for number in range(max(self.worker_memory, default=-1) + 1))
        return Stats(batches, self.seconds, self.waiting_seconds, tuple(self._slowest), memory)
