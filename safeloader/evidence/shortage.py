"""Recognise errors that mean the machine ran short, and measure what it ran short of."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
from typing import NamedTuple

from .exceptions import message_of

SHARED_MEMORY_MOUNT = "/dev/shm"

_NO_DESCRIPTORS = re.compile(
    r"Too many open files|received 0 items of ancdata|could not duplicate a shared memory file"
)
_NO_SHARED_MEMORY = re.compile(r"(shared memory|</torch_).*No space left|unable to write to file </torch_", re.DOTALL)
_NO_MEMORY = re.compile(r"WinError 1455|paging file is too small|error code: <1455>|unable to mmap .*Cannot allocate")


class Shortage(NamedTuple):
    resource: str  # descriptors, shared-memory or memory
    limit: int | None = None
    used: int | None = None
    batch_needs: int | None = None


def shortage_behind(error: BaseException) -> Shortage | None:
    message = message_of(error)[:2000] if isinstance(error, OSError | RuntimeError) else ""
    if (isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)) or _NO_DESCRIPTORS.search(message):
        return descriptors()
    if _NO_SHARED_MEMORY.search(message):
        return shared_memory()
    return Shortage("memory") if _NO_MEMORY.search(message) else None


def descriptors() -> Shortage:
    if sys.platform == "win32":
        return Shortage("descriptors")
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # Listing /proc/self/fd would itself need a descriptor.
    return Shortage("descriptors", limit, sum(map(_is_open, range(limit))) if 0 < limit <= 200_000 else None)


def shared_memory() -> Shortage:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(SHARED_MEMORY_MOUNT)
        return Shortage("shared-memory", usage.total, usage.used)
    return Shortage("shared-memory")


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True
