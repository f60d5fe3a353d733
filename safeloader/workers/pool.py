"""Start, replace and stop a loader's worker processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from typing import Any

from .._torch.worker_loop import Call
from ..delivery.announcer import Announcer
from ..job import Job
from ..options import Options
from ..spawn import hook, preflight
from . import child
from .blackbox import STOP, BlackBox
from .channel import Channel
from .codec import Codec, Parcel
from .hub import Hub
from .worker import Inbox, Worker

_SECONDS_TO_FINISH = 5.0
_RESEED_STRIDE = 1_000_003  # more than any number of workers, whose seeds are consecutive


class StopFlag:
    """torch's `done_event`, without the lock that a worker could die holding."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers, self._is_set = workers, False

    def set(self) -> None:
        self._is_set = True
        for worker in self._workers:
            worker.box.slots[STOP] = 1

    def is_set(self) -> bool:
        return self._is_set


class Pool:
    def __init__(self, job: Job, announcer: Announcer) -> None:
        self._job, self._announcer = job, announcer
        self.owner = os.getpid()
        self.workers: list[Worker] = []
        self.processes: list[Any] = []  # torch's `_workers`
        self.hub = Hub()
        self.stop = StopFlag(self.workers)
        self.payload_size: int | None = None
        self._restarts = 0
        self.reserve = contextlib.ExitStack()  # a descriptor to give up, so that running out of them can be logged
        self._context = job.context
        self._call: Call | None = None
        self._seed = 0
        self._shipment: preflight.Shipment | None = None
        limits = (job.options.stall_warning, job.options.sample_timeout, job.timeout)
        self._patience = min(filter(None, limits), default=None)

    def add_worker(self, loop: Any, args: tuple[Any, ...]) -> None:
        if self._shipment is None:
            self._call, self._seed = Call.split(loop, args, self._job.num_workers)
            self._shipment = self._prepare(self._job.options, is_first=True)
        worker = self._launch(len(self.workers), self._seed, self._shipment)
        self.workers.append(worker)
        self.processes.append(worker.process)

    def serve(self) -> None:
        """Once all have been added. Lets go of the pickled dataset."""
        if self._shipment is not None:
            self._shipment = None
            with contextlib.suppress(OSError):
                self.reserve.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            for worker in self.workers:
                worker.serve(self.hub.inbox)

    def replace(self, dead: Worker) -> Worker:
        """The others keep running, and keep their random streams. The new one gets a seed of its own."""
        self._restarts += 1
        dead.close()
        seed = (self._seed + self._restarts * _RESEED_STRIDE) % (1 << 62)
        worker = self._launch(dead.id, seed, self._prepare(self._job.options))
        self.workers[dead.id], self.processes[dead.id] = worker, worker.process
        worker.serve(self.hub.inbox)
        return worker

    def throwaway(self, worker_id: int, options: Options, inbox: Inbox) -> Worker:
        """A worker outside the pool. The caller closes it."""
        worker = self._launch(worker_id, self._seed, self._prepare(options))
        worker.serve(inbox)
        return worker

    def wind_down(self) -> None:
        """torch would wait five seconds for each busy worker in turn."""
        self.stop.set()
        for worker in self.workers:
            worker.dismiss()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for worker in self.workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            if worker.process.exitcode is None:
                worker.kill()

    def close(self) -> None:
        self.reserve.close()
        self._shipment = None
        for worker in self.workers:
            worker.close()
        self.hub.discard_all()

    def _prepare(self, options: Options, is_first: bool = False) -> preflight.Shipment:
        assert self._call is not None
        cargo = child.Cargo(self._call, options._replace(log=None), self._job.fetcher)
        shipment = preflight.prepare(
            self._job, cargo, self._announcer, None if is_first else self.hub.codec.definitions
        )
        if (payload := shipment.payload) is not None:
            self.payload_size = len(payload.pickled)
            if is_first:
                self.hub.codec = Codec(payload.definitions)
        return shipment

    def _launch(self, worker_id: int, seed: int, shipment: preflight.Shipment) -> Worker:
        job, payload = self._job, shipment.payload
        with preflight.starting(job, self._announcer), contextlib.ExitStack() as on_failure:
            ours, theirs = Channel.pair()
            with contextlib.closing(theirs):  # before the next fork, which would hold it open
                on_failure.callback(ours.close)
                worker = Worker(worker_id, ours, BlackBox.create(), job.options.sample_timeout)
                on_failure.callback(worker.close)
                if payload is not None:
                    worker.lent = payload.inherited, payload.shared
                    worker.send(0, Codec(inline_limit=shipment.inline_limit).encode(payload.shared))
                    worker.send(0, Parcel(payload.pickled))
                launch = child.Launch(
                    worker_id=worker_id,
                    seed=seed,
                    channel=theirs,
                    box=worker.box,
                    patience=self._patience,
                    was_forked=not job.pickles,
                    cargo=shipment.cargo if payload is None else None,
                    inherited=[] if payload is None else payload.inherited,
                )
                worker.attach(self._start(launch))
            on_failure.pop_all()
        return worker

    def _start(self, launch: child.Launch) -> Any:
        try:
            return self._start_process(launch)
        except (EOFError, ConnectionError):
            if self._context.get_start_method() != "forkserver":
                raise
        # The fork server died importing the script. A spawned worker will fail likewise, and can say how.
        self._context = multiprocessing.get_context("spawn")
        return self._start_process(launch)

    def _start_process(self, launch: child.Launch) -> Any:
        process = self._context.Process(target=child.run, args=(launch,))
        process.daemon = True
        box = launch.box
        with (
            hook.watching_start_up(process, box.descriptor, box.ticket)
            if self._job.pickles
            else contextlib.nullcontext()
        ):
            process.start()
        return process
