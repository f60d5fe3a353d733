"""See why a dataset is empty, by evaluating the expression that built it once more, line by line.

A constructor may download, unpack or write a cache. So this runs only in a fork whose writes the kernel refuses.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, cast

import torch

from .._compat import disposable
from ..core.controls import Provenance
from ..introspect.containers import attributes_of, leaves_in
from ..introspect.frames import LiveFrame, Secrets
from ..introspect.origins import makers_of, variables_holding
from ..introspect.source import called_name, in_one_scope, scope_of
from ..introspect.user_code import is_user_file
from . import sandbox
from .provenance import LineLog, is_nothing

_SECONDS, _MOST_EVENTS = 2.0, 1_000_000


def why_it_is_empty(dataset: object, tables: Sequence[str], callers: Sequence[LiveFrame]) -> Provenance | None:
    """`tables` are its attributes that are empty, and `callers` are innermost first."""

    def work() -> Iterator[Provenance | None]:
        if not disposable.forbid_changes():
            return
        torch.set_num_threads(1)  # OpenMP's threads are not in this process
        for expression, frame, names in _builders(dataset, callers):
            (secrets := Secrets()).learn_from(frame)
            with contextlib.closing(LineLog(secrets, _MOST_EVENTS)) as log:
                with log.noting():
                    built = eval(compile(ast.Expression(expression), "<frozen safeloader>", "eval"), names)
                twin: Any = next(it for it in (built, *leaves_in(built, 1, 8)) if _is_as_empty(it, dataset))
                found = (
                    log.behind_a_table(it) for it in (*map(attributes_of(twin).get, tables), twin) if is_nothing(it)
                )
                yield next(filter(None, found), None)
                return

    with contextlib.suppress(Exception):  # the error must be reported whatever becomes of this
        found: Provenance | None = sandbox.in_a_fork(work, _SECONDS, None).result if sandbox.CAN_FORK else None
        return None if found and found.swallowed and found.swallowed.type == "PermissionError" else found
    return None


def _is_as_empty(twin: object, dataset: object) -> bool:
    return type(twin) is type(dataset) and not len(cast(Any, twin))


def _builders(dataset: object, callers: Sequence[LiveFrame]) -> Iterator[tuple[ast.expr, FrameType, dict[str, Any]]]:
    """The assignment to a variable that holds it, or else the only call of its class."""
    users = [it for it in callers if is_user_file(it[0].f_code.co_filename)]
    for number, (frame, line) in enumerate(users):
        held = variables_holding(dataset, frame)
        for made in (made for name in held for made in makers_of(name, users[number:][::-1])):
            if isinstance(made.assignment, ast.Assign) and isinstance(made.assignment.value, ast.Call):
                yield made.assignment.value, frame, made.names
        nodes = in_one_scope(scope_of(frame.f_code) or ast.Pass())
        calls = [it for it in nodes if isinstance(it, ast.Call) and called_name(it) == type(dataset).__name__]
        if len(calls) == 1 and calls[0].lineno <= line:
            yield calls[0], frame, {**frame.f_globals, **frame.f_locals}
