"""What the commands share."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator

from ..evidence.exceptions import message_of
from ..evidence.user_code import is_user_file, place
from ..report import Report


class UsageError(Exception):
    """Printed as one line, with exit status 2."""


@contextlib.contextmanager
def stdout_kept_for_the_report() -> Iterator[None]:
    """What the user's code prints, in workers too, goes to stderr meanwhile."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def print_report(report: Report, as_json: bool) -> int:
    """Returns the exit status."""
    print(json.dumps(report.to_dict()) if as_json else report)
    return 0 if report.ok else 1


def one_line(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
    where = f" at {place(frames[-1].filename, frames[-1].lineno)}" if frames else ""
    message = "" if isinstance(error, SystemExit) and error.code is None else " ".join(message_of(error).split())
    return f"{type(error).__name__}{where}: {message}".removesuffix(": ")
