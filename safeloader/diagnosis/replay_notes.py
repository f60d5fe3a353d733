"""Say what the replay showed, and no more."""

from __future__ import annotations

from ..evidence.exceptions import message_of
from ..evidence.failure import Failure
from ..report import Error, Finding
from .case import Case, Verdict
from .code import brief
from .replay import Replay


def replay_finding(failure: Failure, case: Case, again: Replay, verdict: Verdict) -> Finding | None:
    job = case.job
    place = "in the main process" if job.num_workers else "on a second run"
    if again.was_interrupted:
        return _note("not run to its end: it was interrupted, or took far longer than the first time")
    if again.verdict == "reproduced":
        return _note(f"reproduced {place}")
    if again.verdict == "different" and again.error is not None:
        subject = again.stage if again.position is None else case.name([again.position])
        what = brief(Error(type(again.error).__name__, message_of(again.error), ""))
        why = "; a replay does not call worker_init_fn" if job.worker_init_fn and job.num_workers else ""
        return _note(f"different {place}, where {subject} raised {what}{why}")
    if again.verdict != "not-reproduced":
        return None
    if any(misfit.aspect in ("dtype", "requires-grad") for misfit in failure.misfits) and again.samples_match:
        return _note(f"not reproduced {place}: default_collate accepts these samples there, but not in a worker")
    advice = (
        "the failure may be passing, as with flaky storage (retries=2 tries again), "
        "or may depend on state that the replay lacks"
    )
    is_unexplained = failure.raised and verdict.blamed
    return _note(f"not reproduced {place}, with the same random state", advice if is_unexplained else None)


def _note(message: str, advice: str | None = None) -> Finding:
    return Finding("replay", "note", message, help=advice)
