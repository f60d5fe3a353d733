"""Gather the evidence of a worker's death."""

from __future__ import annotations

import signal
from typing import Any

from .. import machine
from ..evidence import shortage
from ..evidence.worker_state import Death
from ..report import words
from .blackbox import MEMORY_LEFT, SHARING
from .stacks import read_fatal_error, read_last_words
from .worker import Worker

_NEARLY_NONE_LEFT = 30  # thousandths of all memory


def examine_the_dead(worker: Worker) -> Death:
    worker.process.join(2)
    if worker.process.exitcode is None:  # alive, but it has closed its channel
        worker.kill()
        worker.process.join(5)
    worker.has_exited = True
    code, text = worker.process.exitcode, worker.box.read_new_text()
    if worker.timed_out is not None:
        return Death(worker.timed_out, code, timed_out=True)
    seen, last_words = worker.sighting(text, crashed=True), read_last_words(text)
    return Death(
        seen._replace(stack=last_words.stack) if last_words else seen,
        code,
        last_words=last_words,
        fatal_error=read_fatal_error(text),
        out_of_memory=_evidence_of_no_memory(worker) if code == -9 else None,
        shortage=_full_shared_memory(worker, seen.stack) if code == -getattr(signal, "SIGBUS", 1000) else None,
    )


def _evidence_of_no_memory(worker: Worker) -> str | None:
    before, after = worker.oom_kills_at_start, machine.oom_kills()
    if before is not None and after is not None:
        # Where the kernel keeps count, the count decides.
        return f"the cgroup's oom_kill counter rose from {before} to {after}" if after > before else None
    memory = machine.memory()
    if memory and 0 < (left := worker.box.slots[MEMORY_LEFT]) <= _NEARLY_NONE_LEFT:
        return f"only {(left - 1) / 10:.1f}% of {words.size(memory.total)} was available just before"
    return None


def _full_shared_memory(worker: Worker, stack: Any) -> shortage.Shortage | None:
    """Older torch maps shared memory without reserving it, and the first write past the limit is a SIGBUS."""
    measured = shortage.shared_memory()._replace(batch_needs=worker.box.slots[SHARING] or None)
    was_writing_to_it = any(
        line.function in ("collate_tensor_fn", "_share_fd_cpu_", "share_by_descriptor") for line in stack[:3]
    )
    is_full = measured.limit is not None and measured.used is not None and measured.used > 0.95 * measured.limit
    return measured if was_writing_to_it or is_full else None
