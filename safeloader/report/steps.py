"""Line up two samples' traces, which differ where a random transform ran for only one."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Protocol


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def align(left: Sequence[_Named], right: Sequence[_Named]) -> list[tuple[int | None, int | None]]:
    """Pairs of positions in order, with None where a side did not run that step."""
    matcher = SequenceMatcher(None, [step.name for step in left], [step.name for step in right], autojunk=False)
    pairs: list[tuple[int | None, int | None]] = []
    for tag, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        lefts, rights = range(left_start, left_end), range(right_start, right_end)
        if tag == "equal":
            pairs += zip(lefts, rights, strict=True)
        else:
            pairs += [(None, position) for position in rights] + [(position, None) for position in lefts]
    return pairs
