"""A failure that comes from a global which the main process has set, and a spawned worker has not."""

from __future__ import annotations

import dataclasses
import os
import re

from ..evidence.failure import Failure
from ..evidence.global_values import Global
from ..evidence.values import Value
from ..report import Finding
from ..spawn.main_module import script_path
from .case import Case, Verdict
from .elsewhere import what_failed
from .replay import Replay


def set_under_the_guard(failure: Failure, case: Case, again: Replay) -> Verdict | None:
    if not case.job.pickles or again.verdict == "reproduced":
        return None
    findings: dict[str, Finding] = {}
    # Those that the error itself points at come first.
    for there in sorted(failure.globals, key=lambda seen: not _is_missed(seen, failure)):
        here = there.in_this_process()
        if here.value is None or len(here.field) < len(there.field):
            continue  # it is the main process that lacks it
        text = _in_the_worker(there, here.field)
        is_fine_here = again.verdict == "not-reproduced"
        matters = _is_missed(there, failure) or (is_fine_here and _may_explain(there, here.value, failure))
        if matters and text != here.value.text:
            message = f"the global {here.field} is {text} in the worker, but {here.value.text} in the main process"
            findings.setdefault(here.field, Finding("global-not-in-worker", "error", message, here.field, help=_why()))
    if not findings:
        return None
    first, *others = findings.values()
    because = "because" if failure.error.type == "NameError" else "perhaps because"
    kind = "startup" if failure.stage == "worker_init_fn" else "sample"
    summary = f"{what_failed(failure, case)}, {because} {first.message}"
    return Verdict(kind, summary, [dataclasses.replace(first, message=summary), *others[:2]])


def _in_the_worker(there: Global, field: str) -> str:
    if there.value is None or (there.field != field and there.value.family != "none"):
        return "undefined"
    return there.value.text


def _is_missed(there: Global, failure: Failure) -> bool:
    """Whether the error is about its having no value. That needs no replay."""
    error = failure.error
    if there.value is None:
        return error.type == "NameError" and repr(there.name) in error.message
    name = re.findall(r"\w+", there.field)[-1]
    is_on_a_failing_line = any(re.search(rf"\b{name}\b", frame.source) for frame in failure.frames)
    return there.value.family == "none" and "NoneType" in error.message and is_on_a_failing_line


def _may_explain(there: Global, here: Value, failure: Failure) -> bool:
    """Counters, caches and clocks differ between processes too, and flaky storage does not fail twice either."""
    if there.value is None or there.is_assigned:
        return False
    is_a_name = there.value.family in ("text", "path")
    if (here.family == "none" or here.empty) and not (is_a_name or there.value.family == "number"):
        return False  # the worker has opened or filled it
    return not failure.may_be_flaky or (is_a_name and there.value.text.strip("'") in failure.error.message)


def _why() -> str:
    script = os.path.basename(script_path() or "the modules")
    return (
        f"a spawned worker imports {script} afresh, and never runs the code under `if __name__ == '__main__':`. "
        "Store the value on the dataset, or set it at the top level or in worker_init_fn"
    )
