"""A thread in each worker. It notes memory, gives its stack when asked, and ends an orphaned worker."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time

from .. import machine
from .blackbox import FIRST_MEMORY, IN_DEBUGGER, MEMORY, MEMORY_LEFT, STACK_GIVEN, STACK_WANTED, BlackBox

_TICK = 0.1
_TICKS_BETWEEN_MEASURES = 3
# Ignored by default, so it is harmless to a worker that has not registered it yet.
STACK_SIGNAL = getattr(signal, "SIGURG", None)


def record_crashes(box: BlackBox) -> None:
    faulthandler.disable()  # one that was inherited through fork would not take over from torch's handlers
    faulthandler.enable(box.descriptor)
    if sys.platform != "win32" and STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, box.descriptor)


class Lookout(threading.Thread):
    def __init__(self, box: BlackBox, patience: float | None) -> None:
        """`patience` is how soon the main process may want the stack of a worker that holds the GIL."""
        super().__init__(name="safeloader-lookout", daemon=True)
        self._box = box
        self._patience = patience if STACK_SIGNAL is None else None
        self._parent_id = os.getppid()
        self._main_thread_id = threading.get_ident()

    def run(self) -> None:
        slots, parent, ticks = self._box.slots, multiprocessing.parent_process(), 0
        while os.getppid() == self._parent_id and (parent is None or parent.is_alive()):
            if slots[STACK_GIVEN] != (wanted := slots[STACK_WANTED]):
                faulthandler.dump_traceback(self._box.descriptor)
                slots[STACK_GIVEN] = wanted
            if ticks % _TICKS_BETWEEN_MEASURES == 0:
                self.measure()
            if self._patience is not None:
                # Fires only if this thread cannot come back to put it off again.
                faulthandler.dump_traceback_later(max(0.7 * self._patience, 4 * _TICK), file=self._box.descriptor)
            ticks += 1
            time.sleep(_TICK)
        os._exit(1)

    def measure(self) -> None:
        slots = self._box.slots
        slots[MEMORY] = machine.resident_memory(os.getpid()) or 0
        slots[FIRST_MEMORY] = slots[FIRST_MEMORY] or slots[MEMORY]
        memory = machine.memory()
        slots[MEMORY_LEFT] = 1 + int(1000 * memory.available / memory.total) if memory else 0
        slots[IN_DEBUGGER] = self._is_in_debugger()

    def _is_in_debugger(self) -> bool:
        frame = sys._current_frames().get(self._main_thread_id)
        while frame is not None:
            if str(frame.f_globals.get("__name__")).startswith(("bdb", "pydevd", "_pydevd")):
                return True
            frame = frame.f_back
        return False
