"""Turn a worker's death into an error, a warning or another try."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ..delivery.announcer import Announcer
from ..delivery.epoch import Epoch
from ..delivery.task import Task
from ..diagnosis import deaths, start_up
from ..evidence.failure import Failure
from ..evidence.worker_state import Death, Retrial
from ..job import Job
from ..recovery.crashes import may_try_again, spares_keep_crashing
from ..report import Report
from ..spawn.main_module import line_being_run
from . import inquest
from .pool import Pool
from .worker import Worker

_BETWEEN_BATCHES = ("startup", "worker_init_fn", "idle")


@dataclass
class Casualty:
    worker: Worker
    death: Death
    task: Task | None  # the batch that it was working on
    start_failure: Failure | None
    is_on_its_way: bool = False  # in torch's queue, behind the batches that come before it
    is_reported: bool = False

    @property
    def could_not_start(self) -> bool:
        return self.death.seen.stage == "startup" and not self.death.may_be_from_outside


class Coroner:
    def __init__(self, job: Job, pool: Pool, announcer: Announcer) -> None:
        self._job, self._pool, self._announcer = job, pool, announcer
        self._script_line = line_being_run() if job.pickles else None
        self._has_raised = False

    def examine(self, worker: Worker, start_failure: Failure | None) -> Casualty:
        death = inquest.examine_the_dead(worker)
        task = None if death.seen.stage in _BETWEEN_BATCHES else worker.task_in_hand()
        if task is None or task.is_new_epoch:
            task, death = None, death._replace(seen=death.seen._replace(sample=None))
        return Casualty(worker, death, task, start_failure)

    def can_go_on(self, casualty: Casualty, task: Task) -> bool:
        """Whether a successor may take `task`, the oldest that the dead worker owed."""
        return not casualty.could_not_start and may_try_again(self._job, task, casualty.death, task is casualty.task)

    def error_for(self, casualty: Casualty, task: Task) -> BaseException:
        self._has_raised, epoch = True, task.epoch
        if epoch.recovery is not None and task.mishaps is not None and spares_keep_crashing(task):
            return epoch.recovery.nothing_loads(task, len(task.mishaps.convicted))
        if casualty.could_not_start:
            report = start_up.diagnose(
                self._job,
                casualty.death,
                casualty.start_failure,
                self._pool.payload_size,
                self._script_line,
                epoch.where(),
            )
            return self._announcer.error(report, traceback=report.error and report.error.traceback)
        report = self._report(casualty, epoch, self._retry(casualty))
        return self._announcer.error(report, deaths.headline(casualty.death, self._job))

    def mention(self, casualty: Casualty, epoch: Epoch) -> None:
        casualty.is_reported = True
        if not (casualty.death.was_interrupted or self._has_raised):
            self._announcer.warn(self._report(casualty, epoch, Retrial()))

    def _report(self, casualty: Casualty, epoch: Epoch, retrial: Retrial) -> Report:
        task, seen = casualty.task, casualty.death.seen
        case = (task.epoch if task else epoch).case(
            task, seen.stage, stream_start=seen.stream_start, worker=seen.worker
        )
        return deaths.diagnose(casualty.death, case, retrial)

    def _retry(self, casualty: Casualty) -> Retrial:
        job, death, task = self._job, casualty.death, casualty.task
        is_worth_it = not (death.timed_out or death.shortage or death.was_interrupted or job.is_stream)
        if task is not None and job.options.replay and is_worth_it:
            with contextlib.suppress(Exception, KeyboardInterrupt):  # the death must be reported whatever happens
                return inquest.retry_elsewhere(self._pool, job, death, task.candidates)
        return Retrial()
