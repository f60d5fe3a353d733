"""Keep a replay that hangs from hiding the error that it was to explain."""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def interrupted_after(seconds: float, notice: str) -> Iterator[None]:
    """Raises KeyboardInterrupt in the block, as Ctrl-C would. Where that cannot be done, prints the notice."""
    can_interrupt = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    fired = threading.Event()

    def fire() -> None:
        if not can_interrupt or sys.platform == "win32":  # there, no signal ends a wait for a lock
            print(notice, file=sys.stderr, flush=True)
        if can_interrupt:
            fired.set()
            if sys.platform == "win32":
                _thread.interrupt_main()
            else:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    timer = threading.Timer(seconds, fire)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if fired.is_set():
            time.sleep(0.05)  # an interrupt that is on its way must land here, and not in the caller
