"""What the main process can see of a worker that is dead or stuck."""

from __future__ import annotations

import os
import signal
from typing import NamedTuple

from .shortage import Shortage

_CRASH_SIGNALS = {getattr(signal, f"SIG{name}", None) for name in ("SEGV", "ABRT", "BUS", "FPE", "ILL", "TRAP", "SYS")}


class StackLine(NamedTuple):
    file: str
    line: int
    function: str
    source: str


class LastWords(NamedTuple):
    """The exception that ended a worker outside any batch."""

    type: str
    message: str
    traceback: str
    stack: tuple[StackLine, ...]  # innermost first
    importing_main: bool


class Sighting(NamedTuple):
    worker: int
    pid: int
    stage: str
    sample: int | None  # the candidate in hand
    stream_start: int
    stack: tuple[StackLine, ...]  # innermost first
    memory: int | None
    seconds: float  # spent at this sample and stage
    is_computing: bool | None = None
    waits_on_a_lock: bool = False

    @property
    def is_between_batches(self) -> bool:
        return self.stage in ("startup", "worker_init_fn", "idle")


class Death(NamedTuple):
    seen: Sighting
    exit_code: int | None
    timed_out: bool = False  # safeloader ended it, for sample_timeout
    last_words: LastWords | None = None
    fatal_error: str | None = None  # as faulthandler names it
    out_of_memory: str | None = None  # the evidence
    shortage: Shortage | None = None

    @property
    def may_be_from_outside(self) -> bool:
        """Any signal but a crash's own; and on Windows what Task Manager, psutil and Python kill with."""
        silent_exit = (
            self.exit_code in (1, 9, 15, 0xFFFFFFFF) and not (self.last_words or self.fatal_error) and os.name == "nt"
        )
        was_sent_a_signal = (self.exit_code or 0) < 0 and -(self.exit_code or 0) not in _CRASH_SIGNALS
        return not self.timed_out and (was_sent_a_signal or silent_exit)

    @property
    def was_interrupted(self) -> bool:
        return self.last_words is not None and self.last_words.type == "KeyboardInterrupt"


class Retrial(NamedTuple):
    """What happened when a throwaway process ran the sample that a worker died on."""

    verdict: str = "not-run"
    sample: int | None = None
    setback: str | None = None  # why it shows nothing either way; follows "a throwaway process"
    survived: bool = False  # it ran for longer than the dead worker had
