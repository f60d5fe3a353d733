"""Keep the user's code, when it is run again, from hanging and so hiding the error that it was to explain."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

_SECONDS, _SLOWDOWN = 15.0, 10  # imports and caches may be cold, and tracing is slow
_SECONDS_TO_RESPOND = 1.0


class Overdue(Exception):
    pass


def time_for_a_second_run(first_run: float) -> float:
    return _SECONDS + _SLOWDOWN * first_run


@contextlib.contextmanager
def deadline(seconds: float, notice: str | None = None) -> Iterator[None]:
    """Interrupts the block as Ctrl-C would, and raises Overdue. Prints the notice if the block does not respond."""
    thread = threading.current_thread()
    has_ended, has_fired, firing = threading.Event(), threading.Event(), threading.Lock()

    def watch() -> None:
        has_ended.wait(seconds)
        with firing:
            if has_ended.is_set():
                return
            has_fired.set()
            _interrupt(thread, takes_signals)
        if not has_ended.wait(_SECONDS_TO_RESPOND) and notice:
            print(notice, file=sys.stderr, flush=True)

    watcher = threading.Thread(target=watch, name="safeloader-deadline", daemon=True)
    with _taking_sigint(has_fired) as takes_signals:
        watcher.start()
        try:
            try:
                yield
            finally:
                with firing:
                    has_ended.set()
                if has_fired.is_set():
                    time.sleep(0.05)  # an interrupt that is on its way must land here, and not in the caller
        except KeyboardInterrupt:
            if not has_fired.is_set():
                raise
            raise Overdue(f"the second run did not end within {seconds:.0f} s") from None
        finally:
            has_ended.set()
            watcher.join()


@contextlib.contextmanager
def _taking_sigint(has_fired: threading.Event) -> Iterator[bool]:
    """The program may ignore SIGINT, or save a checkpoint on it. A real Ctrl-C still gets that treatment."""
    own = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or own in (None, signal.SIG_DFL):
        yield False
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if has_fired.is_set():
            raise KeyboardInterrupt
        if callable(own):
            own(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield True
    finally:
        signal.signal(signal.SIGINT, own)


def _interrupt(thread: threading.Thread, takes_signals: bool) -> None:
    """Only a signal ends a sleep or, on POSIX, a wait for a lock; and only the main thread takes signals."""
    assert thread.ident is not None
    if not takes_signals:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(KeyboardInterrupt))
    elif sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(thread.ident, signal.SIGINT)
