"""Count the time spent waiting for a batch, and say who is stuck once it is too long."""

from __future__ import annotations

import time

from .. import machine
from ..delivery.announcer import Announcer
from ..delivery.epoch import Epoch
from ..diagnosis import stalls
from ..job import Job
from ..report import Report
from .blackbox import IN_DEBUGGER
from .pool import Pool
from .worker import LONGEST_TICK, Worker


class StallWatch:
    def __init__(self, job: Job, pool: Pool, announcer: Announcer) -> None:
        self._job, self._pool, self._announcer = job, pool, announcer
        self._stuck: list[Worker] = []
        self.reset()
        self.begin_wait()

    def reset(self) -> None:
        """A batch has been delivered."""
        self._for_this_batch = 0.0
        self._has_warned = False

    def begin_wait(self) -> None:
        """torch's `timeout` runs from the last answer of any worker."""
        self._since_any_answer = 0.0
        self._last_tick = time.monotonic()

    def tick(self, epoch: Epoch, timeout: float) -> None:
        now = time.monotonic()
        passed, self._last_tick = min(now - self._last_tick, LONGEST_TICK), now
        if any(worker.box.slots[IN_DEBUGGER] for worker in self._pool.workers):
            return
        self._for_this_batch += passed
        self._since_any_answer += passed
        if timeout and self._since_any_answer >= timeout:
            headline = f"DataLoader timed out after {timeout} seconds"
            raise self._announcer.error(self._report(epoch, self._since_any_answer, "error"), headline)
        limit = self._job.options.stall_warning
        if limit is not None and self._for_this_batch >= limit and not self._has_warned:
            self._has_warned = True
            if not any(machine.is_being_traced(worker.process.pid) for worker in self._pool.workers):
                self._announcer.warn(self._report(epoch, self._for_this_batch, "warning"))

    def end_the_stuck(self) -> None:
        for worker in self._stuck:
            if worker.pending and worker.seconds > 0.5:
                worker.kill()

    def _report(self, epoch: Epoch, waited: float, severity: str) -> Report:
        busy = [worker for worker in self._pool.workers if worker.pending and not worker.has_exited]
        self._stuck = busy = sorted(busy, key=lambda worker: worker.pending[0].serial)
        observed = []
        for worker in busy[: stalls.MOST_OBSERVED]:
            seen, task = worker.observe(), worker.task_in_hand()
            task = task if task and not task.is_new_epoch and seen.stage != "idle" else None
            observed.append((seen, epoch.case(task, seen.stage, stream_start=seen.stream_start, worker=worker.id)))
        return stalls.diagnose(observed, waited, severity, epoch.where())
