"""Recovering with a stream, for as long as its iterator survives."""

from __future__ import annotations

import math
import sys
from typing import Any

from ..evidence.copies import copy_sample
from ..fetching.examiner import Attempt
from ..fetching.messages import Plan, StreamEnd
from ..fetching.sources import StreamSource
from .generators import has_killed_a_generator
from .recovering import LONGEST_RUN_OF_FAILURES, RecoveringFetcher, Unrecoverable, Work


class RecoveringStreamFetcher(RecoveringFetcher):
    """Candidates are the items in the order that they are taken, so a replacement is simply the next."""

    source: StreamSource
    _raised_last: int | None = None  # the position, if the iterator has given nothing since it raised

    def _begin(self, keys: list[Any], plan: Plan) -> Work:
        start = self.source.begin_batch()
        work = Work(plan, range(start, sys.maxsize), len(keys))
        work.stream_start = start
        return work

    def _try_to_finish(self, work: Work) -> Any:
        replaces = self.options.on_error == "replace"
        while not self.source.has_ended and (len(work.loaded) < work.size if replaces else self._is_short(work)):
            self._take(work)
        is_short = len(work.loaded) < work.size if replaces else self._is_short(work)
        if not work.loaded or (self.drop_last and is_short):
            return self.give_up(StreamEnd(tuple(work.setbacks), right_after=self._raised_last))

        def samples(attempt: Attempt) -> Any:
            attempt.samples = list(work.loaded.values())
            # An item cannot be read twice, so a collate_fn that might change it gets a copy.
            return attempt.samples if self.steps.collates_by_default else list(map(copy_sample, attempt.samples))

        return self._collate(work, list(work.loaded), samples)

    @property
    def _most_failures(self) -> float:
        budget = self.options.max_failures
        return math.inf if budget is None or 0 < budget < 1 else budget

    def _is_short(self, work: Work) -> bool:
        return len(work.loaded) + len(work.bad) < work.size or not work.loaded

    def _take(self, work: Work) -> None:
        number = len(work.loaded) + len(work.bad)
        items: list[Any] = []
        try:
            self.source.read(1, items, number)
            if items:
                self.examiner.in_hand, self._raised_last = items[0], None
            self.steps.check(items, number)
        except Exception as error:
            attempt = Attempt(None)
            attempt.keys, attempt.stream_start = [work.keys[number]], work.stream_start
            failure = self.examiner.examine(error, attempt, 0)
            self._raised_last = None if items else work.keys[number]
            if not items and has_killed_a_generator(self.source.iterator, error):
                failure.stream_fate = "dead"
            elif len(work.bad) > min(LONGEST_RUN_OF_FAILURES + work.size, self._most_failures):
                failure.stream_fate = "endless"
            if failure.stream_fate:
                raise Unrecoverable(failure, [number]) from None
            self._drop(work, error, failure, [number])
        else:
            work.loaded.update(enumerate(items, number))
