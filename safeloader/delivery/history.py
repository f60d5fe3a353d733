"""What a loader remembers from batch to batch and from epoch to epoch. It pickles, as the loader does."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Hashable
from typing import Any

from ..evidence.misfit import Record
from ..report import Report
from . import in_hand
from .in_hand import InHand
from .stats import Timing

FAILURES_KEPT = 1000


class History:
    def __init__(self) -> None:
        self.epochs = 0
        self.batches = 0
        self.samples = 0
        self.last_indices: list[Any] | None = None
        self.failures: deque[Report] = deque(maxlen=FAILURES_KEPT)
        self.crashers: dict[Hashable, Report] = {}  # samples that are not to be run again
        self.warned_of: set[Hashable] = set()
        self.unsaid_summary: str | None = None  # of an epoch that was left before its end
        self.timing = Timing()
        self.in_hand = InHand()
        self.explain_blocks = 0  # that are open

    @property
    def record(self) -> Record:
        return Record(self.batches, self.samples)

    def let_go_of_shared_memory(self) -> None:
        """Not while an error may be on its way out of the loop, to be explained."""
        if not self.explain_blocks and in_hand.on_new_epoch is None:
            with contextlib.suppress(Exception):  # a container of the user's that cannot be rebuilt
                self.in_hand.loosen()

    def copy_of_last_indices(self) -> list[Any] | None:
        return None if self.last_indices is None else list(self.last_indices)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "last_indices": None}  # an index need not pickle


def history_of(loader: Any) -> History:
    """Kept on the loader, whoever built it."""
    if "_safeloader_history" not in vars(loader):
        vars(loader)["_safeloader_history"] = History()
    history: History = vars(loader)["_safeloader_history"]
    return history
