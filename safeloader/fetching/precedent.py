"""Earlier batches outvote this one: where most of a batch is wrong, or half, they show which part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..evidence.misfit import Misfit
from ..evidence.shrink import Trials

_ENOUGH_AGREEMENTS = 8


class Precedent:
    """Remembers two samples that collated, by index: the first and the latest."""

    def __init__(self) -> None:
        self._first: Any = None
        self._latest: Any = None
        self._agreements = 0

    def note(self, keys: Sequence[Any]) -> None:
        if keys:
            self._latest = keys[-1]
            if not self._agreements:
                self._first = keys[0]
            self._agreements += len(keys) - 1

    @property
    def keys(self) -> list[Any]:
        return [self._first, self._latest] if self._agreements >= _ENOUGH_AGREEMENTS else []


def judged_by(models: Sequence[Any], misfit: Misfit, samples: Sequence[Any], trials: Trials) -> Misfit:
    """`models` must fit each other, or else sizes change from batch to batch, as with bucketing."""
    if not trials.passes(models):
        return misfit
    fitting = [group for group in misfit.groups if trials.passes([*models, samples[group.positions[0]]])]
    if len(fitting) != 1:
        return misfit
    odd = sorted(position for group in misfit.groups if group not in fitting for position in group.positions)
    return misfit._replace(minority=tuple(odd), against_precedent=True)
