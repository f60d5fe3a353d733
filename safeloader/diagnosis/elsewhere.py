"""Faults that surface in a sample, but are not the sample's."""

from __future__ import annotations

import re
import sys

from ..evidence.failure import LOADING, Failure
from ..evidence.frames import global_text
from ..evidence.handles import Handle, handles_used_by
from ..evidence.user_code import place
from ..report import Finding
from ..spawn.main_module import script_path
from .case import Case, Verdict
from .code import brief
from .replay import Replay

_OPEN_IN_THE_WORKER = "open it in each worker instead: on first use in __getitem__, or in worker_init_fn"


def _what_failed(failure: Failure, case: Case) -> str:
    subject = case.name(failure.raised) if failure.raised else failure.stage
    return f"{subject} raised {failure.error.type}"


def cuda_after_fork(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if not failure.used_cuda_after_fork:
        return None
    advice = (
        "keep the dataset and collate_fn on the CPU and move each batch to the GPU in the training loop; "
        'or pass multiprocessing_context="spawn", or num_workers=0'
    )
    message = "CUDA cannot be used in a forked worker; no sample is at fault"
    return Verdict.single("sample", Finding("cuda-after-fork", "error", message, help=advice))


def inherited_handle(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    job = case.job
    if job.start_method != "fork" or failure.stage not in (*LOADING, "collate_fn"):
        return None
    if failure.shared_files:
        summary = f"forked workers share the open file {failure.shared_files[0]} and move each other's offset"
        message = f"{_what_failed(failure, case)}, but all is well when its worker has the file to itself"
        found = [
            Finding("inherited-handle", "error", message, field, help=_OPEN_IN_THE_WORKER)
            for field in failure.shared_files
        ]
        return Verdict("sample", summary, found)
    # Nothing could be tried for a stream's file or a library's connection, so those are only suspected.
    fine_here = again.verdict == "not-reproduced" and not (failure.stage == "collate_fn" and again.samples_match)
    handles = handles_used_by(job.dataset) if fine_here or job.is_stream else []
    suspects = [handle for handle in handles if _may_explain(handle, failure, case)]
    if not suspects or (job.is_stream and job.options.recovers):
        return None
    message = "was opened before the workers were forked, so they all share it"
    found = [
        Finding("inherited-handle", "error", message, handle.field, help=_OPEN_IN_THE_WORKER) for handle in suspects[:3]
    ]
    summary = f"{_what_failed(failure, case)}, perhaps because forked workers share {suspects[0].field}"
    return Verdict("sample", summary, found)


def _may_explain(handle: Handle, failure: Failure, case: Case) -> bool:
    if handle.stream is not None or handle.kind == "image":
        return case.job.is_stream and case.job.num_workers > 1 and handle.is_named_while_loading
    came_from_it = re.search(rf"(?m)^(  File .*)?{handle.kind}", failure.error.traceback)
    line_uses_it = any(handle.field.rpartition(".")[2] in frame.source for frame in failure.frames[:1])
    return not case.job.is_stream and bool(came_from_it or line_uses_it or handle.kind in ("video", "socket"))


def index_out_of_range(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if (overrun := failure.overrun) is None:
        return None
    length = f"len({overrun.dataset}) is {overrun.claimed}"
    if overrun.table is None:
        message = f"index {overrun.index} is out of range: {length}"
        advice = "the sampler, or a Subset's indices, were made for a longer dataset"
        return Verdict.single("sample", Finding("index-out-of-range", "error", message, overrun.dataset, help=advice))
    table = overrun.table
    reads = f"index {overrun.index} reads {table}[{overrun.key}], which has only {overrun.length} items"
    message = f"__len__ is too large: {length}, but {reads}"
    advice = f"make __len__ agree with {table}, or restore the items that it lacks"
    return Verdict.single(
        "sample",
        Finding(
            "len-too-large", "error", message, table if table.startswith("dataset") else overrun.dataset, help=advice
        ),
    )


def global_set_under_the_guard(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if not case.job.pickles or again.verdict == "reproduced":
        return None
    findings = []
    for seen in failure.globals:
        module = sys.modules.get(seen.module)
        here = global_text(seen.expression, vars(module)) if module else None
        name = seen.expression.partition(".")[0]
        is_undefined = seen.text is None and failure.error.type == "NameError" and repr(name) in failure.error.message
        differs = seen.text is not None and again.verdict == "not-reproduced"
        if here is not None and here != seen.text and (is_undefined or differs):
            field = here.partition(" = ")[0] if here.startswith(f"{name}.") else name
            there, here = (seen.text or "undefined").removeprefix(f"{field} = "), here.removeprefix(f"{field} = ")
            message = f"the global {field} is {there} in the worker, but {here} in the main process"
            findings.append(Finding("global-not-in-worker", "error", message, field, help=_why_globals_differ()))
    unique = list({finding.field: finding for finding in findings}.values())
    return Verdict("sample", unique[0].message, unique[:3]) if unique else None


def _why_globals_differ() -> str:
    path = script_path()
    script = place(path, 0).removesuffix(":0") if path else "the modules"
    return (
        f"a spawned worker imports {script} afresh, and never runs the code under `if __name__ == '__main__':`. "
        "Store the value on the dataset, or set it at the top level or in worker_init_fn"
    )


def outside_any_batch(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if failure.stage == "worker_init_fn":
        message = f"worker_init_fn raised {brief(failure.error)}"
        return Verdict.single("startup", Finding("worker-init-failed", "error", message, "worker_init_fn"))
    if failure.stage == "__iter__" and failure.stream_start is None:
        message = f"{type(case.job.dataset).__name__}.__iter__ raised {brief(failure.error)}"
        return Verdict.single("sample", Finding("stream-did-not-open", "error", message))
    return None
