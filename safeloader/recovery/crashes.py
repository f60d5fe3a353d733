"""Decide what follows a worker's death: another try, dropping the sample, or an error."""

from __future__ import annotations

from ..delivery.task import Mishaps, Task
from ..errors import SafeLoaderError
from ..evidence.worker_state import Death
from ..job import Job

_KILLS_FROM_OUTSIDE = 12  # in a row, before one batch is done: past that, something will not let it finish
_DEATHS_WHILE_IDLE = 3
_SPARES_THAT_MAY_CRASH = 8


def may_try_again(job: Job, task: Task, death: Death, was_working_on_it: bool) -> bool:
    """Notes the death on the task, and amends the task's plan for the worker that takes over."""
    options = job.options
    if (
        job.is_stream
        or death.was_interrupted
        or death.shortage
        or not issubclass(SafeLoaderError, options.recover_from)
    ):
        return False
    mishaps = task.mishaps = task.mishaps or Mishaps()
    sample = death.seen.sample if was_working_on_it else None
    mishaps.deaths.append((death, was_working_on_it))
    mishaps.strikes[sample] += 1
    if task.plan is None:
        return sample is not None and mishaps.strikes[sample] <= options.retries
    if sample is None:
        if was_working_on_it and not task.plan.careful:
            task.plan = task.plan._replace(careful=True)
            return True
        if death.may_be_from_outside:
            return mishaps.strikes[None] < _KILLS_FROM_OUTSIDE
        return death.seen.stage == "idle" and mishaps.strikes[None] <= _DEATHS_WHILE_IDLE
    if mishaps.strikes[sample] > max(options.retries, _further_chances(death)):
        mishaps.convicted[sample] = death
        task.plan = task.plan._replace(bad=task.plan.bad | {sample})
    return not spares_keep_crashing(task)


def spares_keep_crashing(task: Task) -> bool:
    convicted = task.mishaps.convicted if task.mishaps else ()
    return sum(number >= len(task.keys) for number in convicted) >= _SPARES_THAT_MAY_CRASH


def _further_chances(death: Death) -> int:
    """A crash must repeat. Kills from outside can strike one slow sample twice, so those must repeat more."""
    if death.timed_out:
        return 0
    return 3 if death.may_be_from_outside and not death.out_of_memory else 1
