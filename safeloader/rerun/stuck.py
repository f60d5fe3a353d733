"""See why a stuck worker's `while` loop goes round, by running its sample for a few turns in a fork.

The worker is still at work on that sample, so the fork ends before it writes a file or starts a program.
"""

from __future__ import annotations

import ast
import contextlib
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .._compat import disposable
from ..core.crash_policy import Turns, WorkerState, loop_in
from ..core.failure import Case
from ..core.pipeline import Pipeline
from ..introspect import exceptions
from ..introspect.frames import Secrets
from ..introspect.handles import handles_used_by, undisturbed
from . import sandbox
from .isolation import isolated
from .provenance import LineLog

_SECONDS = 0.7
_JUMPS = (ast.Continue, ast.Break, ast.Return)
_TRIES = (1, 5)  # the first alone, in case the loop sleeps between tries


class _Enough(BaseException):
    pass


def with_its_turns(seen: WorkerState, case: Case) -> WorkerState:
    """Only where there is fork: nothing else can be sure to end the loop."""
    job, found, positions = case.job, loop_in(seen.stack), case.holding(seen)[1]
    if found is None or not positions or job.is_stream or not job.options.replay or not sandbox.CAN_FORK:
        return seen
    key = case.keys[positions[0]]

    def work() -> Iterator[Turns]:
        torch.set_num_threads(1)  # OpenMP's threads are not in this process
        pipeline = Pipeline(job.dataset, job.collate_fn, job.batched, job.options._replace(validate=None))
        with undisturbed(handles_used_by(job.dataset), True), isolated(pipeline, [key], in_a_fork=True) as copies:
            disposable.forbid_changes()
            for tries in _TRIES:
                watch = _Watch(*found, tries)
                with contextlib.suppress(_Enough), sandbox.tracing_values(watch.on_event):
                    copies.load_one(key, 0)
                yield watch.result()

    with contextlib.suppress(Exception):  # the stall must be reported whatever becomes of this
        return seen._replace(turns=sandbox.in_a_fork(work, _SECONDS, None).result)
    return seen


class _Watch:
    """Each turn ends with an error that was caught, or else with the last test that could have ended it."""

    def __init__(self, file: str, loop: ast.While, tries: int) -> None:
        self._file, self._loop, self._tries, self._log = file, loop, tries, LineLog(Secrets())
        branches = (it for it in ast.walk(loop) if isinstance(it, ast.If))
        self._tests = {
            it.test.lineno: it.test for it in branches if any(isinstance(part, _JUMPS) for part in ast.walk(it))
        }
        self._frame: FrameType | None = None
        self._endings: list[BaseException | ast.expr] = []
        self._ending: BaseException | ast.expr | None = None

    def on_event(self, frame: FrameType, event: str, value: Any) -> bool:
        is_wanted, line = self._log.on_event(frame, event, value), frame.f_lineno
        if event == "line" and (frame.f_code.co_filename, line) == (self._file, self._loop.lineno):
            self._endings += [self._ending] if self._ending is not None and frame is self._frame else []
            self._frame, self._ending = frame, None
            if len(self._endings) >= self._tries:
                raise _Enough
        elif frame is self._frame and event == "exception" and not isinstance(value[1], StopIteration):
            self._ending = value[1]
        elif frame is self._frame and event == "line" and not isinstance(self._ending, BaseException):
            self._ending = self._tests.get(line, self._ending or self._loop.test)
        return is_wanted or frame.f_code.co_filename == self._file

    def result(self) -> Turns:
        if len(self._endings) < self._tries or self._frame is None:
            return Turns(0, 0)
        kinds = [type(it) if isinstance(it, BaseException) else it for it in self._endings]
        ((usual, count),) = Counter(kinds).most_common(1)
        if isinstance(first := self._endings[kinds.index(usual)], BaseException):
            return Turns(count, self._tries, exceptions.record(first, Secrets.of(first)))
        test, behind = self._log.of_a_test(self._frame, first)
        return Turns(count, self._tries, None, test, behind)
