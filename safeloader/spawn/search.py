"""After pickling has failed: where in the user's objects the trouble is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from multiprocessing import synchronize
from types import FunctionType
from typing import Any

from ..evidence.unpicklable import Unpicklable, find_unpicklable
from ..job import Job
from . import payload
from .main_module import why_a_worker_lacks


def faults_in(roots: dict[str, Any], pickler: str) -> list[Unpicklable]:
    if pickler == "pickle":
        return _search(roots, pickler, payload.is_set_aside, why_a_worker_lacks)
    return _search(roots, pickler, payload.is_set_aside, lambda definition: None)


def holders_of(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[Unpicklable]:
    """Where a class, an instance of it or a function sits, given a test for the class or function."""
    found = _search(
        roots, "pickle", payload.is_set_aside, lambda definition: "wanted" if is_wanted(definition) else None
    )
    return [fault for fault in found if fault.kind == "wanted"]


def fork_only_locks(roots: dict[str, Any]) -> list[Unpicklable]:
    found = _search(
        roots, "pickle", lambda value: payload.is_set_aside(value) and not is_fork_only(value), lambda _: None
    )
    return [fault._replace(kind="fork-lock") for fault in found]


def is_fork_only(value: Any) -> bool:
    return os.name == "posix" and issubclass(type(value), synchronize.SemLock) and value._semlock.name is None


def cloudpickle_would_do(job: Job) -> bool:
    if job.options.pickler == "pickle":
        with contextlib.suppress(Exception, payload.NeedsARealProcess):
            payload.pack(job.roots, "cloudpickle")
            return True
    return False


def _search(
    roots: dict[str, Any], pickler: str, is_exempt: Callable[[Any], bool], refuse: Callable[[Any], str | None]
) -> list[Unpicklable]:
    by_value = _contents_sent_by_value if pickler == "cloudpickle" else None
    with contextlib.suppress(payload.NeedsARealProcess), payload.as_if_starting():
        found = find_unpicklable(roots, payload.reducers_for(pickler), is_exempt, refuse, by_value)
        return [fault for fault, _ in found]
    return []


def _contents_sent_by_value(definition: Any) -> list[tuple[str, Any]]:
    """What cloudpickle takes along with a class or function that cannot be imported."""
    if isinstance(definition, type):
        return [
            (f".{name}", part)
            for name, part in vars(definition).items()
            if name not in ("__dict__", "__weakref__", "_abc_impl")
        ]
    if not isinstance(definition, FunctionType):
        return []
    module = definition.__globals__
    parts = [(f".__globals__[{name!r}]", module[name]) for name in definition.__code__.co_names if name in module]
    for number, cell in enumerate(definition.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            parts.append((f".__closure__[{number}].cell_contents", cell.cell_contents))
    return [*parts, (".__defaults__", definition.__defaults__)]
