"""Decide what follows a worker's death: another try, dropping the sample, or an error."""

from __future__ import annotations

from ..delivery.task import Mishaps, Task
from ..errors import SafeLoaderError
from ..evidence.worker_state import Death
from ..job import Job

_KILLS_FROM_OUTSIDE = 12  # in a row, before one batch is done: past that, something will not let it finish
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
        return death.may_be_from_outside and mishaps.strikes[None] < _KILLS_FROM_OUTSIDE
    # A crash may have been a kill from outside, so it takes a second one. A timeout is what it is.
    if mishaps.strikes[sample] > max(options.retries, 0 if death.timed_out else 1):
        mishaps.convicted[sample] = death
        task.plan = task.plan._replace(bad=task.plan.bad | {sample})
    return sum(number >= len(task.keys) for number in mishaps.convicted) < _SPARES_THAT_MAY_CRASH
