"""Faults that show only when workers are compared with each other."""

from __future__ import annotations

from collections.abc import Iterator

from ..report import Finding
from .survey import Survey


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
    """A stream of one constant item is the same in any share."""
    shared = min(len(ours), len(theirs))
    return ours[:shared] == theirs[:shared] and len(set(ours[:shared])) > 1
