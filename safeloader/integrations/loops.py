"""Whether an error was raised inside the loop that asked for the latest batch."""

from __future__ import annotations

import ast
import linecache
import traceback
from collections.abc import Sequence
from types import CodeType

from ..delivery.in_hand import Caller
from ..evidence.user_code import is_user_file

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


def comes_from_the_loop(error: BaseException, callers: Sequence[Caller]) -> bool:
    """`callers` were on the stack at `next()`, innermost first. The innermost that the error passed decides."""
    unwound = {(id(frame), frame.f_code): line for frame, line in traceback.walk_tb(error.__traceback__)}
    for frame_id, code, asked_at in callers:
        if (raised_at := unwound.get((frame_id, code))) is not None:
            if not is_user_file(code.co_filename):
                return True  # a framework's own loop
            if raised_at == asked_at and code is not next(
                own for _, own, _ in callers if is_user_file(own.co_filename)
            ):
                return False  # it came later in a call whose own loop had ended
            return _share_a_loop(code, asked_at, raised_at)
    return False


def _share_a_loop(code: CodeType, asked_at: int, raised_at: int) -> bool:
    if not (lines := linecache.getlines(code.co_filename)):
        return raised_at >= asked_at  # no source to go by
    try:
        loops = [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, _LOOPS)]
    except SyntaxError:
        return False
    around = [loop for loop in loops if loop.lineno <= asked_at <= (loop.end_lineno or 0)]
    innermost = max(around, key=lambda loop: loop.lineno, default=None)
    if innermost is None:  # one batch was taken, to be trained on in a later loop
        return any(asked_at < loop.lineno <= raised_at <= (loop.end_lineno or 0) for loop in loops)
    return innermost.lineno <= raised_at <= (innermost.end_lineno or 0)
