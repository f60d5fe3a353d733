"""Why any collate_fn failed, found by experiment: which samples it takes, and which field of theirs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .contrast import explain_difference
from .copies import copy_sample
from .deadline import Overdue, deadline
from .misfit import Misfit
from .site import Site, site_of
from .values import leaves_of

_SECONDS = 4.0
_SECONDS_FOR_A_FEW = 1.5
_MOST_MODELS = 5


class Shrunk(NamedTuple):
    smallest: tuple[int, ...]  # positions that fail together, none of which can be left out
    misfits: tuple[Misfit, ...] = ()
    any_sample_fails: bool = False
    depends_on_chance: bool = False  # the same samples pass with other random numbers


class OutOfTime(Exception):
    pass


class Trials:
    """Runs collate_fn on fresh copies, and from the same random state, each time."""

    def __init__(self, collate: Callable[[list[Any]], Any], rewind: Callable[[], None], failure: Site) -> None:
        self._collate, self._rewind, self._failure = collate, rewind, failure
        self._deadline = time.monotonic() + _SECONDS

    def passes(self, samples: Sequence[Any], rewind: bool = True) -> bool:
        return self._run([copy_sample(sample) for sample in samples], rewind) is None

    def fails_alike(self, samples: Sequence[Any]) -> bool:
        return self._run([copy_sample(sample) for sample in samples]) == self._failure

    def ends(self, samples: Sequence[Any]) -> bool:
        """A collate_fn that draws a partner for each sample may look for ever in a batch of one."""
        began = time.monotonic()
        try:
            with deadline(_SECONDS_FOR_A_FEW):
                self.passes(samples)
        except Overdue:
            self._deadline += time.monotonic() - began
            return False
        return True

    def edits_inner_parts(self, samples: Sequence[Any]) -> bool:
        """Whether collate_fn changes more of a sample than its outermost dict or list."""
        for sample in samples:
            twin = copy_sample(sample)
            self._run([twin.copy() if type(twin) in (dict, list) else twin])
            if leaves_of(twin) != leaves_of(sample):
                return True
        return False

    def _run(self, samples: list[Any], rewind: bool = True) -> Site | None:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        if rewind:
            self._rewind()
        try:
            self._collate(samples)
        except (Exception, SystemExit) as error:
            return site_of(error)
        return None


def shrink(samples: Sequence[Any], trials: Trials) -> Shrunk | None:
    """None when the samples do not fail again, or the search takes too long."""
    with contextlib.suppress(OutOfTime):
        if trials.fails_alike(samples):
            return _Search(samples, trials).run()
    return None


class _Search:
    def __init__(self, samples: Sequence[Any], trials: Trials) -> None:
        self._samples, self._trials = samples, trials
        self._least = 1  # the fewest samples that this collate_fn can take

    def run(self) -> Shrunk:
        everyone = list(range(len(self._samples)))
        sound = self._sound_alone(everyone)
        if not sound:
            return self._everyone_fails()
        misfits: list[Misfit] = []
        smallest: list[int] = []
        # A collate_fn that filters samples out fails on a batch of nothing else, but they do no harm.
        alone = sorted(set(everyone) - set(sound))
        if unsound := [p for p in alone if not (self._passes([sound[0], p]) and self._passes([p, sound[0]]))]:
            smallest = [next((p for p in unsound if self._trials.fails_alike(self._batch([p]))), unsound[0])]
            if self._passes([sound[0]] * len(everyone)):
                misfits += explain_difference(self._samples, unsound, sound, self._cures_alone, alone=True)
        if not self._passes(sound):
            clash = self._minimize(sound)
            smallest = smallest or clash
            misfits += self._explain_clash(clash, sound)
        return Shrunk(tuple(smallest), tuple(misfits))

    def _batch(self, positions: Sequence[int]) -> list[Any]:
        return self._filled([self._samples[position] for position in positions])

    def _filled(self, samples: list[Any]) -> list[Any]:
        return samples + samples[-1:] * (self._least - len(samples))

    def _passes(self, positions: Sequence[int]) -> bool:
        return self._trials.passes(self._batch(positions))

    def _sound_alone(self, positions: list[int]) -> list[int]:
        """A collate_fn that squeezes or mixes samples takes no batch of one, so it is given copies."""
        for self._least in dict.fromkeys([1, min(2, len(positions)), len(positions)]):
            tried = positions if self._least <= 2 else positions[:_MOST_MODELS]
            is_safe = self._least == len(positions) or self._trials.ends(self._batch(positions[:1]))
            if is_safe and any(self._passes([position]) for position in tried):
                return [position for position in positions if self._passes([position])]
        return []

    def _everyone_fails(self) -> Shrunk:
        if any(self._trials.passes(self._samples, rewind=False) for _ in range(8)):
            return Shrunk((0,), depends_on_chance=True)
        lone = len(self._samples) == 1
        misfits = explain_difference(self._samples, [0], [], self._cures_alone, alone=True) if lone else ()
        return Shrunk((0,), misfits, any_sample_fails=True)

    def _minimize(self, positions: list[int]) -> list[int]:
        """Drop ever smaller runs of samples for as long as the rest still fails."""
        run = len(positions) // 2
        while run:
            start = 0
            while start < len(positions):
                rest = positions[:start] + positions[start + run :]
                if rest and not self._passes(rest):
                    positions = rest
                else:
                    start += run
            run //= 2
        return positions

    def _explain_clash(self, clash: list[int], positions: list[int]) -> tuple[Misfit, ...]:
        # Where copies of one sample fail too, the number of samples is at fault, or a random draw.
        if len(clash) != 2 or not all(self._passes([position] * len(positions)) for position in clash):
            return ()
        largest: list[int] = []
        for model in list(dict.fromkeys(clash + positions))[:_MOST_MODELS]:
            fitting = [p for p in positions if p == model or self._passes(sorted([p, model]))]
            if len(fitting) > len(largest) and self._passes(fitting):
                largest = fitting
        if not largest:
            return ()
        odd = sorted(set(positions) - set(largest))
        return explain_difference(self._samples, odd, largest, self._cures_pair, alone=False)

    def _cures_alone(self, mended: Any, model: Any) -> bool:
        return self._trials.passes(self._filled([mended]))

    def _cures_pair(self, mended: Any, model: Any) -> bool:
        return all(self._trials.passes(self._filled(pair)) for pair in ([mended, model], [model, mended]))
