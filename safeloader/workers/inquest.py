"""Gather the evidence of a worker's death, and try the suspect again in a throwaway process."""

from __future__ import annotations

import contextlib
import queue
import signal
import time
from typing import Any

from .. import machine
from ..evidence import shortage
from ..evidence.misfit import Record
from ..evidence.worker_state import Death, Retrial
from ..fetching.messages import Plan
from ..fetching.position import INIT, STAGE, STARTUP
from ..job import Job
from ..report import words
from .blackbox import MEMORY_LEFT, SHARING
from .channel import TICK
from .pool import Pool
from .stacks import read_fatal_error, read_last_words
from .worker import Inbox, Worker

_LONGEST_START_UP = 120.0
_LEAST_FOR_A_BATCH = 5.0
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


def retry_elsewhere(pool: Pool, job: Job, death: Death, keys: list[Any]) -> Retrial:
    """Run the sample in hand, or else each sample of the batch, with a time limit."""
    seen = death.seen
    limit = 1.5 * seen.seconds + 0.5
    if seen.sample is None:
        limit = max(limit, _LEAST_FOR_A_BATCH)
    else:
        keys = [keys[seen.sample]]
    inbox: Inbox = queue.SimpleQueue()
    worker = pool.throwaway(seen.worker, job.options._replace(on_error="skip", retries=0), inbox)
    try:
        order = keys if job.batched else keys[0], Plan(0, Record(), careful=True)
        worker.send(1, pool.hub.codec.encode(order))
        began = time.monotonic()
        while worker.seconds <= (_LONGEST_START_UP if worker.box.slots[STAGE] in (STARTUP, INIT) else limit):
            worker.has_exited = worker.process.exitcode is not None
            with contextlib.suppress(queue.Empty):
                if (answer := inbox.get(timeout=TICK)[1]) is not None:
                    pool.hub.codec.discard(answer)
                    return Retrial("not-reproduced")
                again = examine_the_dead(worker)
                is_alike = (again.exit_code, again.seen.stage) == (death.exit_code, seen.stage)
                return Retrial(
                    "reproduced" if is_alike else "different", again.seen.sample if seen.sample is None else seen.sample
                )
        return Retrial("not-run", gave_up_after=time.monotonic() - began)
    finally:
        worker.close()
