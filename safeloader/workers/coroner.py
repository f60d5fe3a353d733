"""Turn a worker's death into an error, a warning or another try."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from ..delivery.announcer import Announcer
from ..delivery.epoch import Epoch
from ..delivery.task import Task
from ..diagnosis import deaths, start_up
from ..diagnosis.case import Case
from ..errors import promise_final_report, report_of
from ..evidence.failure import Failure
from ..evidence.worker_state import Death, Retrial
from ..job import Job
from ..recovery.crashes import may_try_again, spares_keep_crashing
from ..report import Report
from ..spawn.main_module import line_being_run
from . import inquest
from .pool import Pool
from .throwaway import Throwaway
from .worker import Worker

_SECONDS_FOR_A_QUICK_VERDICT = 0.3  # enough under fork, so that the log is written before the error is seen


@dataclass
class Casualty:
    worker: Worker
    death: Death
    task: Task | None  # the batch that it was working on
    last_failure: Failure | None  # one that kept it from starting, or that it was examining
    is_on_its_way: bool = False  # in torch's queue, behind the batches that come before it
    is_reported: bool = False

    @property
    def could_not_start(self) -> bool:
        return self.death.seen.stage == "startup" and not self.death.may_be_from_outside

    @property
    def unfinished_failure(self) -> Failure | None:
        """An exception matters more than a death in the course of examining it."""
        if self.last_failure is None or self.death.seen.stage != "diagnosis":
            return None
        fate = "took too long" if self.death.timed_out else deaths.cause_of(self.death)
        return replace(
            self.last_failure, mishap=f"the worker {fate} while it examined the failure", is_safe_to_repeat=False
        )


class Coroner:
    def __init__(self, job: Job, pool: Pool, announcer: Announcer) -> None:
        self._job, self._pool, self._announcer = job, pool, announcer
        self._script_line = line_being_run() if job.pickles else None
        self._has_raised = False

    def examine(self, worker: Worker, last_failure: Failure | None) -> Casualty:
        death = inquest.examine_the_dead(worker)
        task = None if death.seen.is_between_batches else worker.task_in_hand()
        if task is None or task.is_new_epoch:
            task, death = None, death._replace(seen=death.seen._replace(sample=None))
        return Casualty(worker, death, task, last_failure)

    def can_go_on(self, casualty: Casualty, task: Task) -> bool:
        """Whether a successor may take `task`, the oldest that the dead worker owed."""
        is_final = casualty.could_not_start or casualty.unfinished_failure
        return not is_final and may_try_again(self._job, task, casualty.death, task is casualty.task)

    def error_for(self, casualty: Casualty, task: Task) -> BaseException:
        self._has_raised, epoch = True, task.epoch
        if epoch.recovery is not None and task.mishaps is not None and spares_keep_crashing(task):
            return epoch.recovery.nothing_loads(task, len(task.mishaps.convicted))
        if casualty.could_not_start:
            report = start_up.diagnose(
                self._job,
                casualty.death,
                casualty.last_failure,
                self._pool.payload_size,
                self._script_line,
                epoch.where(),
            )
            return self._announcer.error(report, traceback=report.error and report.error.traceback)
        return self._error_to_be_confirmed(casualty, self._case(casualty, epoch))

    def mention(self, casualty: Casualty, epoch: Epoch) -> None:
        casualty.is_reported = True
        if not (casualty.death.was_interrupted or self._has_raised):
            self._announcer.warn(deaths.diagnose(casualty.death, self._case(casualty, epoch), Retrial()))

    def _case(self, casualty: Casualty, epoch: Epoch) -> Case:
        task, seen = casualty.task, casualty.death.seen
        return (task.epoch if task else epoch).case(
            task, seen.stage, stream_start=seen.stream_start, worker=seen.worker
        )

    def _error_to_be_confirmed(self, casualty: Casualty, case: Case) -> BaseException:
        job, announcer, death, task = self._job, self._announcer, casualty.death, casualty.task

        def conclude(retrial: Retrial) -> Report:
            announcer.log(report := deaths.diagnose(death, case, retrial))
            return report

        unconfirmed = deaths.diagnose(death, case, Retrial())
        error = announcer.error(unconfirmed, deaths.headline(death, job), is_logged=False)
        throwaway = None
        with contextlib.suppress(Exception, KeyboardInterrupt):  # the death must be reported whatever happens
            if task is not None and self._is_worth_a_retrial(death):
                throwaway = Throwaway(
                    self._pool, job, death, task.candidates, conclude, deaths.notice_of_a_retrial(death, case)
                )
                promise_final_report(error, throwaway.report)
                if throwaway.ends_within(_SECONDS_FOR_A_QUICK_VERDICT):
                    report_of(error)
        if throwaway is None:
            announcer.log(unconfirmed)
        return error

    def _is_worth_a_retrial(self, death: Death) -> bool:
        is_settled = death.shortage or death.was_interrupted or (death.timed_out and death.seen.sample is not None)
        return self._job.options.replay and not (is_settled or self._job.is_stream or death.seen.stage == "diagnosis")
