"""What `safeloader run` does inside the script's processes."""

from __future__ import annotations

import atexit
import json
import multiprocessing
import os
import sys
from typing import Any

from .. import iterate
from ..delivery.announcer import current_rank
from ..errors import report_of
from ..scanning import scan
from ..spawn.check import check_spawn
from ..spawn.main_module import is_being_imported_by_a_child
from . import installation

VARIABLE = "SAFELOADER_RUN"


def activate() -> None:
    if VARIABLE not in os.environ:
        return
    orders = json.loads(os.environ[VARIABLE])
    installation.install(**orders["options"])
    if orders["inspect"]:
        iterate.before_iterating = lambda loader: _inspect_and_exit(loader, orders["inspect"])
        if multiprocessing.parent_process() is None and os.environ.pop(f"{VARIABLE}_IS_FIRST", ""):
            atexit.register(print, "safeloader: this process ended without iterating a DataLoader", file=sys.stderr)


def _inspect_and_exit(loader: Any, how: str) -> None:
    """Not by SystemExit, which a script's own `except:` would swallow before training on."""
    try:
        if how == "check-spawn":
            multiprocessing.set_start_method("spawn", force=True)
        report = scan(loader) if how == "scan" else check_spawn(loader)
    except Exception as error:
        if (found := report_of(error)) is None or is_being_imported_by_a_child():
            raise
        report = found
    speaks = not current_rank()
    if speaks:
        print(
            str(report)
            .encode(sys.stdout.encoding or "ascii", "backslashreplace")
            .decode(sys.stdout.encoding or "ascii")
        )
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(int(speaks and not report.ok))
