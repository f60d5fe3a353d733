"""Trim a traceback to what the user needs."""

from __future__ import annotations

import contextlib
from types import FrameType

from ..errors import carrier_of_the_report
from ..evidence.user_code import is_own_file


def drop_machinery(error: BaseException) -> None:
    """Drop safeloader's and DataLoader's frames from between the training loop and the user's own.

    Their variables are released too: they lead back to the error and to the workers.
    """
    if carrier_of_the_report(error) is not None:
        traceback = error.__traceback__
        while traceback is not None and _is_machinery(traceback.tb_frame):
            _release(traceback.tb_frame)
            traceback = traceback.tb_next
        caller = traceback.tb_frame.f_back if traceback else None
        while caller is not None and _is_machinery(caller):
            finished = caller
            caller = finished.f_back
            _release(finished)
        BaseException.with_traceback(error, traceback)


def _is_machinery(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return is_own_file(frame.f_code.co_filename) or module in ("torch.utils.data.dataloader", "contextlib")


def _release(frame: FrameType) -> None:
    with contextlib.suppress(RuntimeError):  # it is still running
        frame.clear()
