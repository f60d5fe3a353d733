"""What a worker that did not end well leaves behind."""

from __future__ import annotations

import contextlib
import glob
import os

import psutil
import torch

from ..evidence.shortage import SHARED_MEMORY_MOUNT


def end_subprocesses_of(pid: int) -> None:
    """A stuck sample is often waiting for a decoder that it started."""
    with contextlib.suppress(Exception):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "torch_shm_manager" not in child.name():  # it has shared memory to clean up
                    child.kill()


def remove_shared_memory_of(pid: int) -> None:
    """torch unlinks each file just after making it, unless a kill or a full mount comes between.

    OpenMP removes its own at exit, which a forked worker skips.
    """
    owners = ["__KMP_REGISTERED_LIB"] + ["torch"] * (torch.multiprocessing.get_sharing_strategy() == "file_descriptor")
    for path in (path for owner in owners for path in glob.glob(f"{SHARED_MEMORY_MOUNT}/{owner}_{pid}_*")):
        with contextlib.suppress(OSError):
            os.unlink(path)
