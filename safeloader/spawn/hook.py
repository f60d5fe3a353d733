"""Get `early.py` to run in a worker before multiprocessing imports the user's script there.

The only thing of ours that a child unpickles before that import is the process's name.
"""

from __future__ import annotations

import contextlib
import operator
import os
import runpy
from collections.abc import Callable, Iterator
from typing import Any

from . import early


class _Later:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> Any:
        return self._reduced


class _HookedName(str):
    make_ticket: Callable[[], Any] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        name, make_ticket, self.make_ticket = str(self), self.make_ticket, None  # the name is pickled twice
        if make_ticket is None:
            return str, (name,)
        ran = _Later(runpy.run_path, early.__file__, {"ticket": make_ticket(), "process_name": name})
        return operator.getitem, (ran, "process_name")


@contextlib.contextmanager
def watching_start_up(process: Any, descriptor: int, ticket: Callable[[int], Any]) -> Iterator[None]:
    """Start the process inside this block."""
    name = process.name
    spare = os.dup(descriptor)  # one descriptor cannot be handed to a child twice
    try:
        if os.path.isfile(early.__file__):  # not so in a frozen program
            process.name = hooked = _HookedName(name)
            hooked.make_ticket = lambda: ticket(spare)
        yield
    finally:
        process.name = name
        os.close(spare)
