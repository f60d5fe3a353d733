"""The one result queue that torch expects, fed by each worker's own channel."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable
from typing import Any

from ..evidence.failure import Failure
from ..fetching.messages import Batch, Failed
from ..fetching.pinning import pinning_failure
from .codec import Codec
from .worker import Inbox, Worker


class Arrival:
    """A worker's answer, or with no serial number the end of its channel.

    It passes through torch's pinning thread, which leaves a plain class to pin itself.
    """

    __slots__ = ("_pin", "outcome", "serial", "worker")

    def __init__(self, worker: Worker, serial: int | None, outcome: Any, pin: Callable[[Any], Any] | None) -> None:
        self.worker, self.serial, self.outcome, self._pin = worker, serial, outcome, pin

    def pin_memory(self) -> Arrival:
        if isinstance(batch := self.outcome, Batch) and self._pin is not None:
            try:
                self.outcome = batch._replace(data=self._pin(batch.data))
            except Exception as error:
                self.outcome = pinning_failure(error, batch, self._pin)
        return self


class Hub:
    def __init__(self) -> None:
        self.inbox: Inbox = queue.SimpleQueue()
        self.codec = Codec()
        self.pin: Callable[[Any], Any] | None = None

    def get(self, timeout: float) -> tuple[None, Arrival | None]:
        """Unpickles in the caller's thread, as a multiprocessing queue does."""
        worker, message = self.inbox.get(timeout=timeout)
        if message is None:
            return None, worker and Arrival(worker, None, None, None)
        try:
            outcome = self.codec.decode(message)
        except Exception as error:
            outcome = Failed(failure := Failure.of(error, "unpickle"))
            if failure.shortage and failure.shortage.resource == "descriptors":
                failure.shortage = failure.shortage._replace(batch_needs=len(message.descriptors) or None)
        return None, Arrival(worker, message.serial, outcome, self.pin)

    def put(self, wake_up: tuple[None, None]) -> None:
        self.inbox.put(wake_up)

    def discard_all(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (message := self.inbox.get_nowait()[1]) is not None:
                    self.codec.discard(message)

    def cancel_join_thread(self) -> None:
        pass

    def close(self) -> None:
        pass
