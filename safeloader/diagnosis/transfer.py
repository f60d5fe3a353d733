"""A batch loaded and collated, but could not be pickled, unpickled or pinned."""

from __future__ import annotations

from ..evidence.failure import Failure
from ..evidence.unpicklable import Unpicklable
from ..report import Finding
from .case import Case, Verdict, verb
from .code import brief
from .pickling import what_it_is
from .replay import Replay

_ADVICE = {
    "graph-tensor": "call .detach() on it, or compute it under torch.no_grad()",
    "generator": "turn it into a list",
    "dict-view": "turn it into a list",
    "local-class": "define the class at the top level of a module",
}


def failed_to_travel(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if failure.stage == "pickle":
        return _not_pickled(failure, case)
    if failure.stage == "sampler":
        message = f"the sampler's indices cannot be sent to a worker: {brief(failure.error)}"
        advice = "have the sampler yield plain values, such as lists of ints or strings"
        return Verdict.single("transfer", Finding("unpicklable-index", "error", message, help=advice))
    if failure.stage not in ("unpickle", "pin_memory"):
        return None
    blamed = failure.raised or again.failing_alone
    field = again.field or (failure.part and failure.part[0])
    subject = case.name(blamed) if blamed else "the batch"
    if failure.stage == "unpickle":
        code, says = "unpickling-failed", "left the worker, but cannot be unpickled in the main process"
        advice = "return plain data, or mend the object's __reduce__ or __setstate__ so that pickle can rebuild it"
    else:
        code, says = "pinning-failed", f"cannot be pinned: {brief(failure.error)}"
        advice = "only dense CPU tensors can be pinned; return those, or pass pin_memory=False"
        if failure.part and failure.part[1].family != "tensor":
            advice = "mend its pin_memory() method, or pass pin_memory=False"
    return Verdict.single(
        "transfer", Finding(code, "error", f"{subject} {says}", field, case.indices(blamed), advice), blamed
    )


def _not_pickled(failure: Failure, case: Case) -> Verdict:
    blamed = failure.culprits(case.record)
    holders = {misfit.field: misfit.culprits(case.record) for misfit in failure.misfits}
    findings = [_finding(fault, case, holders.get(fault.field, ())) for fault in failure.unpicklable]
    if blamed:
        summary = (
            f"{case.name(blamed)} {verb(blamed, 'holds', 'hold')} something that cannot be pickled to leave the worker"
        )
    elif findings:
        summary = f"{findings[0].field} cannot be pickled, so the batch cannot leave the worker"
    else:
        summary = f"the batch cannot be pickled to leave the worker: {brief(failure.error)}"
        findings = [Finding("unpicklable-batch", "error", summary, "batch")]
    return Verdict("transfer", summary, findings, blamed)


def _finding(fault: Unpicklable, case: Case, positions: tuple[int, ...]) -> Finding:
    advice = _ADVICE.get(fault.kind, "leave it out, or return plain data in its place, such as a path or an id")
    return Finding("unpicklable-sample", "error", what_it_is(fault), fault.field, case.indices(positions), advice)
