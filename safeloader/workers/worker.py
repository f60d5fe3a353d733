"""The main process's hold on one worker: its process, its channel, and the tasks it has not answered."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections import deque
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any

from .. import machine
from ..evidence.deadline import time_for_a_second_run
from ..evidence.worker_state import Sighting
from ..fetching.position import (
    DIAGNOSIS,
    GETITEM,
    GETITEMS,
    ITER,
    NO_SAMPLE,
    RETRIES,
    SAMPLE,
    SECONDS_TO_EXAMINE,
    STAGE,
    STAGES,
    STARTUP,
    STREAM_START,
    TASK,
    VALIDATE,
)
from . import leftovers, lifeline
from .blackbox import IN_DEBUGGER, MEMORY, STACK_GIVEN, STACK_WANTED, STOP, BlackBox
from .channel import TICK, Channel, Message
from .codec import Parcel
from .lookout import STACK_SIGNAL
from .stacks import read_stack

if TYPE_CHECKING:
    from ..delivery.task import Task

# A longer gap between two ticks means that this process was itself stopped, by a debugger or Ctrl-Z.
LONGEST_TICK = 1.0
_STACK_PATIENCE = 0.4
_SECONDS_OF_GRACE = 5.0  # for a worker to give up an examination by itself

Inbox = queue.SimpleQueue[tuple[Any, Message | None]]


class Worker:
    """A thread reads its answers into `inbox` as they come, and then None. Another writes its tasks.
    So neither process ever blocks on the other."""

    def __init__(self, worker_id: int, channel: Channel, box: BlackBox, sample_timeout: float | None) -> None:
        self.id, self.channel, self.box = worker_id, channel, box
        self.process: Any = None
        self.lent: Any = None  # what must stay alive until the worker has loaded it
        self.pending: deque[Task] = deque()
        self.oom_kills_at_start = machine.oom_kills()
        self.largest_batch = 1
        self._seconds = 0.0
        self.timed_out: Sighting | None = None
        self.has_exited = False
        self._sample_timeout = sample_timeout
        self._outbox: queue.SimpleQueue[tuple[int, Parcel] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._last_seen: tuple[int, ...] = ()
        self._last_tick = time.monotonic()
        self._is_drained = False
        self._cleanups = contextlib.ExitStack()
        self._asking = threading.Lock()

    @property
    def seconds(self) -> float:
        """Spent at the current sample and stage."""
        return self._seconds if self._position() == self._last_seen else 0.0

    def attach(self, process: Any) -> None:
        self.process = process
        # A negative priority also runs it at exit, after multiprocessing has ended the worker.
        self._cleanups.callback(Finalize(None, leftovers.remove_shared_memory_of, (process.pid,), exitpriority=-1))
        self._cleanups.callback(lifeline.hold_on_to_the_worker(process.sentinel))

    def serve(self, inbox: Inbox) -> None:
        """Call it once no more workers are to be forked: forking beside threads is unsafe."""
        for role, target, args in (("reader", self._read, (inbox,)), ("writer", self._write, ())):
            thread = threading.Thread(target=target, args=args, name=f"safeloader-{role}-{self.id}", daemon=True)
            thread.start()
            self._threads.append(thread)

    def send(self, serial: int, parcel: Parcel) -> None:
        self._outbox.put((serial, parcel))

    def dismiss(self) -> None:
        self.send(0, Parcel(b""))

    def kill(self) -> None:
        if not self.has_exited:
            leftovers.end_subprocesses_of(self.process.pid)
        with contextlib.suppress(OSError):
            self.process.kill()

    def close(self) -> None:
        self.box.slots[STOP] = 1
        if self.process is not None:
            if self.process.exitcode is None:
                self.kill()
            self.process.join(5)
        self.has_exited = True
        self._outbox.put(None)
        self.channel.interrupt()
        for thread in self._threads:
            if thread is not threading.current_thread():  # garbage collection can run this anywhere
                thread.join(5)
        self.channel.close()
        self.box.close()
        self._cleanups.close()
        self.lent = None

    def task_in_hand(self) -> Task | None:
        serial = self.box.slots[TASK]
        return next((task for task in self.pending if task.serial == serial), None)

    def sighting(self, text: str, crashed: bool = False) -> Sighting:
        slots = self.box.slots
        return Sighting(
            worker=self.id,
            pid=self.process.pid,
            stage=STAGES[slots[STAGE]],
            sample=None if slots[SAMPLE] == NO_SAMPLE else slots[SAMPLE],
            stream_start=slots[STREAM_START],
            stack=read_stack(text, crashed),
            memory=slots[MEMORY] or None,
            seconds=self.seconds,
        )

    def observe(self) -> Sighting:
        """What the living worker is doing. Takes a fraction of a second."""
        with self._asking:
            began, cpu_before = time.monotonic(), machine.cpu_seconds(self.process.pid)
            seen = self.sighting("")._replace(stack=read_stack(self._ask_for_stack(), crashed=False))
            time.sleep(max(0.0, 2 * TICK - (time.monotonic() - began)))
            cpu_after = machine.cpu_seconds(self.process.pid)
        if cpu_before is None or cpu_after is None:
            return seen
        is_computing = cpu_after - cpu_before > 0.12 * (time.monotonic() - began)
        return seen._replace(is_computing=is_computing, waits_on_a_lock=machine.waits_on_a_lock(self.process.pid))

    def _ask_for_stack(self) -> str:
        """Its own thread answers safely. A signal is the last resort, for when that cannot get the GIL."""
        slots = self.box.slots
        slots[STACK_WANTED] += 1
        deadline = time.monotonic() + (_STACK_PATIENCE if slots[STAGE] != STARTUP else 2 * TICK)
        while slots[STACK_GIVEN] != slots[STACK_WANTED] and time.monotonic() < deadline:
            time.sleep(0.01)
        if slots[STACK_GIVEN] != slots[STACK_WANTED] and STACK_SIGNAL:
            with contextlib.suppress(OSError):
                os.kill(self.process.pid, STACK_SIGNAL)
                time.sleep(TICK)
        return self.box.read_new_text()

    def _position(self) -> tuple[int, ...]:
        slots = self.box.slots
        return slots[TASK], slots[STAGE], slots[SAMPLE], slots[RETRIES]

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader tells of its death
            while (entry := self._outbox.get()) is not None:
                self.channel.send(entry[0], entry[1].body, entry[1].descriptors)
                del entry  # it may be the whole pickled dataset

    def _read(self, inbox: Inbox) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    inbox.put((self, self.channel.receive(self._on_silence)))
        finally:
            inbox.put((self, None))

    def _on_silence(self) -> None:
        # A grandchild can hold the channel open, so its end cannot be waited for.
        if self._is_drained:
            raise EOFError
        self._is_drained = self.has_exited
        now, position = time.monotonic(), self._position()
        if position != self._last_seen:
            self._seconds = 0.0
        elif not self.box.slots[IN_DEBUGGER]:
            self._seconds += min(now - self._last_tick, LONGEST_TICK)
        self._last_seen, self._last_tick = position, now
        if self.seconds > self._time_allowed(position) and not self.has_exited and self.timed_out is None:
            seen = self.observe()
            if self._position() == position:
                self.timed_out = seen
                self.kill()

    def _time_allowed(self, position: tuple[int, ...]) -> float:
        _, stage, sample, _ = position
        if stage == DIAGNOSIS and (allowed := self.box.slots[SECONDS_TO_EXAMINE]):
            return float(allowed + _SECONDS_OF_GRACE)
        if stage == DIAGNOSIS and self._sample_timeout is not None:
            return time_for_a_second_run(self._sample_timeout)
        if self._sample_timeout is None or stage not in (GETITEM, GETITEMS, ITER, VALIDATE):
            return float("inf")
        if sample == NO_SAMPLE:
            return self._sample_timeout * self.largest_batch if stage == GETITEMS else float("inf")
        return self._sample_timeout
