"""Faults that show only when workers are compared with each other."""

from __future__ import annotations

from collections.abc import Iterator

from ..report import Finding
from .survey import Survey

_ENOUGH = 16


def worker_findings(survey: Survey, workers: int) -> Iterator[Finding]:
    openings = [items for items in survey.openings.values() if items]
    if len(openings) > 1 and all(_are_the_same_items(openings[0], other) for other in openings[1:]):
        message = f"every worker repeats the same stream, so {workers} workers give each item {workers} times an epoch"
        advice = "in __iter__, use torch.utils.data.get_worker_info() to give each worker its own share"
        yield Finding("stream-repeated", "warning", message, "dataset", help=advice)
    for field, states in sorted(survey.generators.items()):
        if len(states) > 1 and len(set(states.values())) == 1:
            message = f"{field} gives every worker the same random stream, and the same again in each epoch"
            advice = "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed"
            yield Finding("same-random-stream", "warning", message, field, help=advice)


def _are_the_same_items(ours: list[tuple[int, ...]], theirs: list[tuple[int, ...]]) -> bool:
    """The same run; or, for a stream that shuffles or augments, distinct items that mostly recur."""
    shared = min(len(ours), len(theirs))
    if ours[:shared] == theirs[:shared]:
        return len(set(ours[:shared])) > 1  # a stream of one constant item is the same in any share
    for kind in range(len(ours[0])):
        one, other = ({item[kind] for item in items[:shared]} for items in (ours, theirs))
        if len(one) == len(other) == shared >= _ENOUGH and 2 * len(one & other) >= shared:
            return True
    return False
