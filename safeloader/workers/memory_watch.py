"""Warn once when memory is nearly gone and the workers have been taking it."""

from __future__ import annotations

import time

from .. import machine
from ..delivery.announcer import Announcer
from ..delivery.epoch import Epoch
from ..delivery.history import History
from ..diagnosis import resources
from ..job import Job
from .blackbox import FIRST_MEMORY, MEMORY
from .pool import Pool
from .worker import Worker

_NEARLY_GONE = 0.1
_GROWN = 50_000_000  # more than a forked worker makes its own just by running
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_BETWEEN_CLOSE_LOOKS = 2.0  # reading a large process's page tables is slow


class MemoryWatch:
    def __init__(self, job: Job, pool: Pool, announcer: Announcer, history: History) -> None:
        self._job, self._pool, self._announcer, self._history = job, pool, announcer, history
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def note(self) -> None:
        for worker in self._pool.workers:
            memory = worker.box.slots[MEMORY] or (not worker.has_exited and machine.resident_memory(worker.process.pid))
            if memory:
                self._history.timing.worker_memory[worker.id] = memory

    def check(self, epoch: Epoch) -> None:
        self.note()
        began = time.monotonic()
        if began < self._next_check or "memory" in self._history.warned_of:
            return
        self._next_check = began + _SECONDS_BETWEEN_CHECKS
        memory = machine.memory()
        if memory is None or memory.available > _NEARLY_GONE * memory.total:
            return
        growth = [self._growth(worker) for worker in self._pool.workers]
        self._next_check += min(50 * (time.monotonic() - began), _SECONDS_BETWEEN_CLOSE_LOOKS)
        if max(growth) > _GROWN:
            self._history.warned_of.add("memory")
            self._announcer.warn(resources.growing_workers(self._job, memory, growth, epoch.where()))

    def _growth(self, worker: Worker) -> int:
        if self._job.pickles:
            return int(worker.box.slots[MEMORY] - worker.box.slots[FIRST_MEMORY])
        # A page that fork has had to copy was resident before too, so only the private share shows it.
        return machine.private_memory(worker.process.pid) or 0
