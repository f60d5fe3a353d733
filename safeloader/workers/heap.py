"""Keep a worker from handing its samples' memory back after each batch, only to fault it in again for the next."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_FROM_THE_HEAP = 32 << 20


def keep_freed_memory() -> None:
    """glibc raises both thresholds by itself as it sees larger blocks freed. These are the values it stops at."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform == "linux" and not is_tuned:
        with contextlib.suppress(OSError, AttributeError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_THE_HEAP)
