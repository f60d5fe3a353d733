"""Recovering with a map-style dataset, where spare indices take the place of bad ones."""

from __future__ import annotations

import contextlib
from typing import Any

from ..evidence.copies import copy_sample
from ..evidence.failure import Failure
from ..fetching.examiner import Attempt
from ..fetching.messages import Batch, Plan, Shortfall
from ..fetching.sources import MapSource
from .recovering import RecoveringFetcher, Work

_MOST_PROBES = 4


class _TryOneByOne(BaseException):
    """`__getitems__` failed, and each sample's own error is wanted rather than the batch's."""


class RecoveringMapFetcher(RecoveringFetcher):
    source: MapSource

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._waiting_for_spares: dict[int, Work] = {}

    def _begin(self, keys: list[Any], plan: Plan) -> Work:
        work = Work(plan, [*keys, *plan.spares], len(keys), self.random.note())
        if (earlier := self._waiting_for_spares.pop(plan.task, None)) is not None:
            work.loaded, work.slow = earlier.loaded, earlier.slow
        return work

    def _first_try(self, work: Work) -> Any:
        """The quick way, for as long as nothing fails."""
        if work.bad or work.plan.careful:
            return None
        if self.source.reads_in_bulk:
            with contextlib.suppress(_TryOneByOne):
                return self._collate(work, list(range(work.size)), self._read_bulk_or_stop)
        elif not (self.options.retries or self.options.validate or self.inherited):
            samples: list[Any] = []
            try:
                self.source.read(work.keys[: work.size], samples)
            except Exception as error:
                self._drop(work, error, self.examiner.examine(error, self._attempt_at(work, None)))
            work.loaded = dict(enumerate(samples))
        return None

    def _try_to_finish(self, work: Work) -> Any:
        slots: list[int | None] = [number if self._has(work, number) else None for number in range(work.size)]
        if work.plan.only_loads:
            return self.give_up(Batch(None, 0, setbacks=tuple(work.setbacks)))
        if self.options.on_error == "replace" or all(slot is None for slot in slots):
            spares = (number for number in range(work.size, len(work.keys)) if self._has(work, number))
            slots = [next(spares, None) if slot is None else slot for slot in slots]
            if None in slots:
                self._waiting_for_spares[work.plan.task] = work
                self._take_the_slowest(work)
                return self.give_up(Shortfall(slots.count(None), tuple(work.loaded), tuple(work.setbacks)))
        members = [slot for slot in slots if slot is not None]

        def samples(attempt: Attempt) -> Any:
            if self.source.reads_in_bulk:  # it may pad or sort across the batch, so it is asked for the whole
                return attempt.hand_over(self.read_bulk(self.source, list(attempt.keys), attempt), self.steps)
            attempt.samples = [work.loaded[member] for member in members]
            if not self.steps.collates_by_default:
                work.loaded = {}  # should it fail, it may have changed them
            return attempt.hand_over(attempt.samples, self.steps)

        return self._collate(work, members, samples)

    def _after_failing_together(self, work: Work, error: Exception, failure: Failure, members: list[int]) -> Any:
        """Where every sample fails, it takes another sample to show that the code is not at fault."""
        all_fail = any(misfit.alone and len(misfit.minority) == len(members) for misfit in failure.misfits)
        if (all_fail or (failure.shrunk and failure.shrunk.any_sample_fails)) and not failure.culprits(work.record):
            spares = [number for number in range(work.size, len(work.keys)) if number not in members]
            if not work.plan.spares:
                usable = tuple(number for number in range(work.size) if number not in work.bad)
                return self.give_up(Shortfall(1, usable, tuple(work.setbacks)))
            if any(
                self._has(work, spare) and self._passes(work, spare, len(members)) for spare in spares[:_MOST_PROBES]
            ):
                failure.raised, failure.misfits = (
                    tuple(range(len(members))),
                    tuple(m._replace(against_precedent=True) for m in failure.misfits),
                )
        return super()._after_failing_together(work, error, failure, members)

    def _passes(self, work: Work, number: int, times: int) -> bool:
        with contextlib.suppress(Exception):
            batch = self.steps.collate([copy_sample(work.loaded[number]) for _ in range(times)], number)
            return self.codec is None or bool(self.codec.dumps(batch))
        return False

    def _read_bulk_or_stop(self, attempt: Attempt) -> Any:
        try:
            samples = self.read_bulk(self.source, list(attempt.keys), attempt)
        except Exception:
            raise _TryOneByOne from None
        return attempt.hand_over(samples, self.steps)

    def _has(self, work: Work, number: int) -> bool:
        """Whether the candidate loads. It is tried once."""
        if number not in work.loaded and number not in work.bad:
            noted = self.random.note() if self.inherited else None
            try:
                work.loaded[number] = self.load(self.source, work.keys[number], number, may_retry=number < work.size)
                if work.plan.careful and not work.plan.only_loads:
                    self._rehearse(work, number)
            except Exception as error:
                self._drop(work, error, self.examiner.examine(error, self._attempt_at(work, noted, number), number))
        return number in work.loaded

    @staticmethod
    def _attempt_at(work: Work, noted: Any, number: int = 0) -> Attempt:
        attempt = Attempt(noted, number)
        attempt.keys = work.keys
        return attempt
