"""Have the kernel end a worker when its parent dies. That works even while the worker holds the GIL."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable

_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE, _CHILDREN_GO_FREE = 0x2000, 0x1000


def hold_on_to_the_parent() -> None:
    """In the worker, on Linux: SIGKILL when the parent's end of multiprocessing's sentinel pipe closes."""
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()) is not None:
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)


def hold_on_to_the_worker(process_handle: int) -> Callable[[], object]:
    """In the parent, on Windows: a job that ends with its only handle. Returns what closes that."""
    if sys.platform != "win32":
        return lambda: None
    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = _KILL_ON_CLOSE | _CHILDREN_GO_FREE
    if kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)):
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(process_handle))
    return lambda: kernel.CloseHandle(job)
