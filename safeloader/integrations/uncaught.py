"""Explain an error that nobody catches, if it comes from a loop over a loader."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .._torch.patches import Patches, wrap_spawned_functions
from ..delivery import in_hand
from ..delivery.history import History
from ..errors import report_of
from .explaining import explained
from .loops import comes_from_the_loop

_histories: weakref.WeakSet[History] = weakref.WeakSet()
_latest: list[History] = []  # a loader made in the `for` line is gone by the time that its error is seen
_patches: Patches | None = None


def begin(patches: Patches) -> None:
    global _patches
    _patches = patches
    in_hand.on_new_epoch = _watch
    _chain_the_hook()
    wrap_spawned_functions(patches, _call_and_explain)
    if (shell := _ipython()) is not None:
        shell.events.register("post_run_cell", _after_a_cell)


def end() -> None:
    global _patches
    if _patches is not None and (shell := _ipython()) and _after_a_cell in shell.events.callbacks["post_run_cell"]:
        shell.events.unregister("post_run_cell", _after_a_cell)
    _patches = in_hand.on_new_epoch = None
    _histories.clear()
    _latest.clear()


def _watch(history: History) -> None:
    _histories.add(history)
    _latest[:] = [*[known for known in _latest if known is not history][-3:], history]
    _chain_the_hook()  # the script may have set its own since


def _chain_the_hook() -> None:
    if _patches is not None and not _patches.is_outermost(sys, "excepthook") and _ipython() is None:
        _patches.wrap(sys, "excepthook", _excepthook)


def _explain(error: BaseException) -> BaseException:
    holding = sorted((history for history in _histories if history.in_hand.batches), key=lambda h: -h.in_hand.when)
    return explained(error, *(history for history in holding if comes_from_the_loop(error, history.in_hand.callers)))


def _excepthook(previous: Any, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    error = _explain(error)
    previous(type(error), error, traceback)


def _call_and_explain(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        if (twin := _explain(error)) is error:
            raise
        raise twin from twin.__cause__


def _after_a_cell(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is not None and report_of(error) is None and (report := report_of(_explain(error))) is not None:
        print(report, file=sys.stderr)


def _ipython() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
