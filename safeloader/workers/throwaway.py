"""Run the suspect of a death again in a process of its own. The error does not wait for that; its report does."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

from ..evidence.failure import LOADING
from ..evidence.misfit import Record
from ..evidence.worker_state import Death, Retrial
from ..fetching.messages import Batch, Plan
from ..fetching.position import INIT, STAGE, STARTUP
from ..job import Job
from ..report import Report, words
from .channel import TICK, Message
from .inquest import examine_the_dead
from .pool import Pool
from .worker import Inbox

_LONGEST_START_UP = 120.0
_SECONDS_TO_WARM_UP = 10.0  # a dataset may open its store on the first read
_LONGEST_SILENT_WAIT = 1.0

_running: set[Throwaway] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


def wait_for_all() -> None:
    """Before any worker starts: what `worker_init_fn` claims under a worker's id is in use until then."""
    for throwaway in list(_running):
        throwaway.report()


def _wait_at_exit() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        wait_for_all()


class Throwaway:
    """It runs the sample in hand, or else each sample of the batch, and may outlast the loader's iterator."""

    def __init__(
        self, pool: Pool, job: Job, death: Death, keys: list[Any], conclude: Callable[[Retrial], Report], notice: str
    ) -> None:
        self._death, self._codec, self._conclude, self._notice = death, pool.hub.codec, conclude, notice
        seen = death.seen
        self._limit = _SECONDS_TO_WARM_UP + 2 * seen.seconds
        only_loads = seen.sample is not None and seen.stage in LOADING
        keys = [keys[seen.sample]] if seen.sample is not None and only_loads else keys
        plan = Plan(0, Record(), careful=True, only_loads=only_loads)
        order = self._codec.encode((keys if job.batched else keys[0], plan))
        self._only_loads = only_loads
        self._report: Report | None = None
        self._is_called_off = False
        self._inbox: Inbox = queue.SimpleQueue()
        self._worker = pool.throwaway(seen.worker, job.options._replace(on_error="skip", retries=0), self._inbox)
        self._worker.send(1, order)
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safeloader-throwaway", daemon=True)
        # At exit multiprocessing ends its children, and that would be taken for the verdict.
        self._at_exit = Finalize(None, _wait_at_exit, exitpriority=0)
        _running.add(self)
        self._thread.start()

    def ends_within(self, seconds: float) -> bool:
        """Ctrl-C calls it off."""
        try:
            deadline = time.monotonic() + seconds
            while not self._has_ended.wait(TICK):  # on Windows, Ctrl-C does not end a wait
                if time.monotonic() > deadline:
                    return False
        except KeyboardInterrupt:
            self._is_called_off = True
            self._thread.join()
            raise
        self._thread.join()
        return True

    def report(self) -> Report | None:
        """Waits for the verdict."""
        if not self.ends_within(_LONGEST_SILENT_WAIT):
            # It is all that is seen if a scheduler ends the job now.
            print(f"[safeloader] {self._notice}", file=sys.stderr, flush=True)
            self.ends_within(float("inf"))
        return self._report

    def _run(self) -> None:
        try:
            retrial = Retrial()
            with contextlib.closing(self._worker), contextlib.suppress(Exception):  # the death must still be logged
                retrial = self._watch()
            self._report = self._conclude(retrial)
        finally:
            self._at_exit.cancel()
            _running.discard(self)
            self._has_ended.set()

    def _watch(self) -> Retrial:
        worker, began = self._worker, time.monotonic()

        def has_begun() -> bool:
            return worker.box.slots[STAGE] not in (STARTUP, INIT)

        while worker.seconds <= (self._limit if has_begun() else _LONGEST_START_UP):
            if self._is_called_off:
                return Retrial()
            worker.has_exited = worker.process.exitcode is not None
            with contextlib.suppress(queue.Empty):
                answer = self._inbox.get(timeout=TICK)[1]
                return self._after_dying() if answer is None else self._after_answering(answer)
        return Retrial(setback=f"was stopped after {words.duration(time.monotonic() - began)}", survived=has_begun())

    def _after_answering(self, answer: Message) -> Retrial:
        """An exception clears nobody: the program may have removed its files since."""
        outcome = self._codec.decode(answer)
        if isinstance(outcome, Batch) and not outcome.setbacks:
            return Retrial("not-reproduced")
        failure = outcome.setbacks[0].failure if outcome.setbacks else outcome.failure
        return Retrial(setback=f"met with {failure.error.type}")

    def _after_dying(self) -> Retrial:
        first, again = self._death, examine_the_dead(self._worker)
        if again.was_interrupted:
            return Retrial()
        if again.seen.is_between_batches:
            return Retrial(setback="ended before it got that far")
        is_alike = (again.exit_code, again.timed_out, again.seen.stage) == (
            first.exit_code,
            first.timed_out,
            first.seen.stage,
        )
        sample = first.seen.sample if self._only_loads else again.seen.sample
        is_alike = is_alike and first.seen.sample in (None, sample)
        return Retrial("reproduced" if is_alike else "different", sample)
