"""What recovering is for both kinds of dataset: drop the samples that the evidence blames, and try again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..evidence.copies import copy_sample
from ..evidence.deadline import Overdue, deadline, time_for_a_second_run
from ..evidence.failure import Failure
from ..evidence.misfit import Record
from ..fetching.examiner import Attempt
from ..fetching.fetcher import Fetcher
from ..fetching.messages import Batch, Failed, Plan, Setback
from ..fetching.position import IDLE, PICKLE, STAGE, UNPICKLE
from ..fetching.sources import MapSource, keys_of

LONGEST_RUN_OF_FAILURES = 1000
_COPIES_IN_A_REHEARSAL = 8  # a collate_fn that mixes samples may hang or crash on a batch of one


class Unrecoverable(Exception):
    def __init__(self, failure: Failure, candidates: Sequence[int] | None) -> None:
        self.failure, self.candidates = failure, None if candidates is None else tuple(candidates)


class Work:
    """One batch in the making. Samples go by candidate number: see Plan."""

    def __init__(self, plan: Plan, keys: Sequence[Any], size: int, noted: Any = None) -> None:
        self.plan, self.keys, self.size, self.noted = plan, keys, size, noted
        self.loaded: dict[int, Any] = {}
        self.bad, self.record = set(plan.bad), plan.record
        self.setbacks: list[Setback] = []
        self.slow: tuple[tuple[float, int], ...] = ()
        self.stream_start: int | None = None


class RecoveringFetcher(Fetcher):
    def fetch(self, index: Any, plan: Plan | None = None) -> Any:
        assert plan is not None
        work = self._begin(keys_of(index, self.steps.batched), plan)
        try:
            outcome = self._first_try(work)
            while outcome is None:
                outcome = self._try_to_finish(work)
        except Unrecoverable as stop:
            outcome = self.give_up(Failed(stop.failure, stop.candidates, tuple(work.setbacks)))
        self.position[STAGE] = IDLE
        return outcome

    def _take_the_slowest(self, work: Work) -> None:
        slowest = self.source.slowest.take()
        # With `__getitems__` only the samples of a failed batch are timed, which is no fair comparison.
        if not (isinstance(self.source, MapSource) and self.source.reads_in_bulk):
            work.slow += slowest

    def _first_try(self, work: Work) -> Any:
        return None

    def _begin(self, keys: list[Any], plan: Plan) -> Work:
        raise NotImplementedError

    def _try_to_finish(self, work: Work) -> Any:
        """The outcome, or None when samples have been dropped and another try is due."""
        raise NotImplementedError

    def _collate(self, work: Work, members: list[int], samples: Callable[[Attempt], Any]) -> Any:
        attempt = Attempt(work.noted if members == list(range(work.size)) else None)
        attempt.keys, attempt.stream_start = [work.keys[member] for member in members], work.stream_start
        try:
            attempt.data = self.steps.collate(samples(attempt))
            changed = None if members == list(range(work.size)) else tuple(members)
            self._take_the_slowest(work)
            outcome = self.send(
                Batch(attempt.data, len(members), work.slow, work.stream_start or 0, changed, tuple(work.setbacks))
            )
        except Exception as error:
            failure = self.examiner.examine(error, attempt, forewarn=self.forewarn)
            return self._after_failing_together(work, error, failure, members)
        self.examiner.precedent.note(attempt.keys)
        return outcome

    def _after_failing_together(self, work: Work, error: Exception, failure: Failure, members: list[int]) -> Any:
        """None, for another try without the samples to blame."""
        if any(misfit.alone and len(misfit.minority) < len(members) for misfit in failure.misfits):
            work.record = max(work.record, Record(1, 1))  # the others show that a sample can pass
        if not all(misfit.culprits(work.record) for misfit in failure.misfits):
            # The batch cannot be saved, so what was dropped to make it fit was dropped in vain.
            work.setbacks = [setback for setback in work.setbacks if setback.failure.stage != failure.stage]
            raise Unrecoverable(failure, members)
        self._drop(work, error, failure, members)
        return None

    def _drop(self, work: Work, error: Exception, failure: Failure, members: Sequence[int] | None = None) -> None:
        """Leave out the samples that the evidence blames. `members` are the candidates at its positions."""
        culprits = failure.culprits(work.record)
        if not culprits or not self.may_recover_from(error):
            raise Unrecoverable(failure, members)
        failure.live = failure.random_state = None
        work.setbacks.append(Setback(failure, None if members is None else tuple(members), culprits))
        for position in culprits:
            candidate = position if members is None else members[position]
            work.bad.add(candidate)
            work.loaded.pop(candidate, None)

    def _rehearse(self, work: Work, number: int) -> None:
        """Take one sample through the later stages, so that a crash there is seen to be its own."""
        copies = [copy_sample(work.loaded[number]) for _ in range(min(work.size, _COPIES_IN_A_REHEARSAL))]
        try:
            with deadline(time_for_a_second_run(0)):
                batch = self.steps.collate(copies, number)
            self.position[STAGE] = PICKLE
            pickled = self.codec.dumps(batch)
        except Overdue:
            work.plan = work.plan._replace(careful=False)
            return
        except Exception:
            return  # the whole batch will show whether this matters
        self.position[STAGE] = UNPICKLE
        self.codec.loads(pickled)
