"""A worker's flight recorder: a nameless file that the main process can read after any death.

Its first page, mapped by both, holds the position record and a few flags. The rest is text: the
stacks that faulthandler writes, and the worker's last words.
"""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from multiprocessing import reduction
from typing import Any

from ..fetching.position import NO_SAMPLE, SAMPLE, SLOTS

# Slots after those of the position record. The main process writes the first two.
# SHARING is the size of the tensor that was last stacked into shared memory.
STOP, STACK_WANTED, STACK_GIVEN, MEMORY, FIRST_MEMORY, MEMORY_LEFT, SHARING, IN_DEBUGGER = range(SLOTS, SLOTS + 8)

_PAGE = 4096
_LONGEST_TEXT = 1_000_000
_WINDOWS_FLAGS = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)


class BlackBox:
    def __init__(self, descriptor: int, path: str | None) -> None:
        self.descriptor, self._path = descriptor, path
        self._page = mmap.mmap(descriptor, _PAGE)
        self.slots: Any = memoryview(self._page).cast("q")
        self._read_up_to = _PAGE

    @classmethod
    def create(cls) -> BlackBox:
        descriptor, path = _nameless_file()
        try:
            os.write(descriptor, bytes(_PAGE))
            box = cls(descriptor, path)
        except BaseException:
            os.close(descriptor)
            raise
        box.slots[SAMPLE] = NO_SAMPLE
        return box

    def __reduce__(self) -> Any:
        return _reopen, (self.ticket(self.descriptor),)

    def ticket(self, descriptor: int) -> Any:
        """What a starting process needs to open the file: arguments for `os.open`, or a descriptor."""
        if sys.platform == "win32":
            return self._path, _WINDOWS_FLAGS
        return reduction.DupFd(descriptor)

    def write(self, text: str) -> None:
        os.write(self.descriptor, text.encode("utf-8", "backslashreplace"))

    def read_new_text(self) -> str:
        if sys.platform == "win32":
            os.lseek(self.descriptor, self._read_up_to, os.SEEK_SET)
            data = os.read(self.descriptor, _LONGEST_TEXT)
        else:
            data = os.pread(self.descriptor, _LONGEST_TEXT, self._read_up_to)  # the offset is the worker's
        self._read_up_to += len(data)
        return data.decode("utf-8", "replace")

    def close(self) -> None:
        """The slots keep their last values."""
        if isinstance(self.slots, memoryview):
            view, self.slots = self.slots, self.slots[: IN_DEBUGGER + 1].tolist()
            view.release()
            self._page.close()
            os.close(self.descriptor)


def _nameless_file() -> tuple[int, str | None]:
    """Not in /dev/shm, which may be the very thing that is full."""
    if sys.platform == "win32":
        path = os.path.join(tempfile.gettempdir(), f"safeloader-{os.urandom(8).hex()}")
        return os.open(path, _WINDOWS_FLAGS | os.O_CREAT | os.O_EXCL | os.O_SHORT_LIVED, 0o600), path
    try:
        return os.memfd_create("safeloader"), None
    except (AttributeError, OSError):
        descriptor, path = tempfile.mkstemp(prefix="safeloader-")
        os.unlink(path)
        return descriptor, None


def _reopen(ticket: Any) -> BlackBox:
    return BlackBox(os.open(*ticket) if isinstance(ticket, tuple) else ticket.detach(), None)
