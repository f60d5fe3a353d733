"""Take a collated batch apart again into fields, and each field into the samples' shares of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .structure import container_family, parts_of
from .values import ARRAYS, describe

_DEEPEST = 5
_MOST_PARTS = 24


class BatchField(NamedTuple):
    path: str  # with "{}" for the sample's position, where each has a value of its own
    whole: Any  # None in that case
    shares: Iterable[Any] | None  # one for each sample, where it divides that way

    def path_for(self, position: int | str) -> str:
        return self.path if self.whole is not None else self.path.replace("{}", str(position), 1)


def fields_in(value: Any, size: int, is_default: bool, path: str = "batch", depth: int = 0) -> Iterator[BatchField]:
    """`is_default`: default_collate made it, whose lists hold fields rather than samples."""
    family, described = container_family(value), describe(value)
    if family == "sequence" and len(value) == size and _holds_samples(value, is_default, depth):
        yield from _across_samples(list(value), f"{path}[{{}}]", depth)
    elif family is not None and depth < _DEEPEST and (parts := parts_of(value, _MOST_PARTS)):
        for step, part in parts.items():
            yield from fields_in(part, size, is_default, path + step, depth + 1)
    elif value is not None:
        divides = described.family in ARRAYS and (described.shape or ())[:1] == (size,) and described.quirk != "sparse"
        may_be_time_major = not is_default and (described.shape or ())[:2] == (size, size)
        yield BatchField(path, value, value if divides and not may_be_time_major else None)


def _holds_samples(sequence: Any, is_default: bool, depth: int) -> bool:
    kinds = {(value.family, value.dtype) for value in map(describe, sequence) if not value.empty}
    if is_default:
        return all(family == "text" for family, _ in kinds)
    # In a batch of two, a pair such as (images, targets) is as long as a list of samples.
    are_batched = all(
        describe(item).shape and item.shape[0] == len(sequence) for item in sequence if hasattr(item, "shape")
    )
    is_of_fields = isinstance(sequence, tuple) or (all(hasattr(item, "shape") for item in sequence) and are_batched)
    return depth > 0 or (len(kinds) <= 1 and not is_of_fields)


def _across_samples(values: list[Any], path: str, depth: int) -> Iterator[BatchField]:
    first = values[0]
    is_a_record = container_family(first) in ("mapping", "record") or (
        type(first) is not list and isinstance(first, tuple)
    )
    parts = [parts_of(value, _MOST_PARTS) for value in values] if is_a_record and depth < _DEEPEST else []
    if not parts or not parts[0]:
        yield BatchField(path, None, values)
        return
    for step in parts[0]:
        yield from _across_samples([own.get(step) for own in parts], path + step, depth + 1)
