"""Take a collated batch apart into its fields, and each field into its samples' shares."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..introspect.containers import container_family, parts_of
from ..introspect.values import ARRAYS, Range, Value, describe, flaw_in, range_of, spanning

_DEEPEST_FIELD = 5
_MOST_PARTS, _MOST_COLUMNS = 40, 500


class BatchField(NamedTuple):
    path: str  # with "{}" for the sample's position, where each has a value of its own
    whole: Any  # None in that case
    shares: Iterable[object] | None  # one for each sample, where it divides that way

    def path_for(self, position: int | str) -> str:
        return self.path if self.whole is not None else self.path.replace("{}", str(position), 1)

    @property
    def own(self) -> list[object]:
        return [self.whole] if self.whole is not None else list(self.shares or ())

    def columns(self) -> Iterator[BatchField]:
        """Of a table with a row for each sample."""
        shape = describe(self.whole).shape or ()
        for number in (
            range(shape[1]) if len(shape) == 2 and self.shares is not None and shape[1] <= _MOST_COLUMNS else ()
        ):
            yield BatchField(f"{self.path}[:, {number}]", column := self.whole[:, number], column)

    @property
    def name(self) -> str:
        """Its last key or attribute, if it has one."""
        return "".join(re.findall(r"[.']([^\W\d][^.'\[]*)", self.path)[-1:])


def fields_in(value: Any, size: int, is_default: bool, path: str = "batch", depth: int = 0) -> Iterator[BatchField]:
    """`is_default`: default_collate made it, whose lists hold fields rather than samples."""
    family, described = container_family(value), describe(value)
    if family == "sequence" and len(value) == size and _holds_samples(value, is_default, depth):
        yield from _across_samples(list(value), f"{path}[{{}}]", depth)
    elif family is not None and depth < _DEEPEST_FIELD and (parts := parts_of(value, _MOST_PARTS)):
        for step in filter(_is_public, parts):
            yield from fields_in(parts[step], size, is_default, path + step, depth + 1)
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


def _across_samples(values: list[object], path: str, depth: int) -> Iterator[BatchField]:
    first = values[0]
    is_a_record = container_family(first) in ("mapping", "record") or (
        type(first) is not list and isinstance(first, tuple)
    )
    parts = [parts_of(value, _MOST_PARTS) for value in values] if is_a_record and depth < _DEEPEST_FIELD else []
    if not parts or not parts[0]:
        yield BatchField(path, None, values)
        return
    for step in filter(_is_public, parts[0]):
        yield from _across_samples([own.get(step) for own in parts], path + step, depth + 1)


def _is_public(step: str) -> bool:
    return not step.startswith(("._", "['_"))


class Reading(NamedTuple):
    field: BatchField
    values: list[Value]  # of the whole, or of each sample's own
    extents: list[Range | None]  # for each sample, or for the whole where it does not divide

    @classmethod
    def of(cls, field: BatchField, avoids_the_gpu: bool) -> Reading:
        values = list(map(describe, field.own))
        if avoids_the_gpu and any(value.device not in (None, "cpu") for value in values):
            return cls(field, values, [])
        return cls(field, values, [extent_of(share) for share in (field.own if field.shares is None else field.shares)])

    @property
    def extent(self) -> Range | None:
        finite = [extent for extent in self.extents if extent and not flaw_in(extent)]
        return spanning(finite) if finite else None

    @property
    def flaws(self) -> dict[int, str]:
        return {p: flaw for p, extent in enumerate(self.extents) if extent and (flaw := flaw_in(extent))}

    @property
    def is_read(self) -> bool:
        return any(self.extents) or all(it.empty or it.family in ("text", "path", "none") for it in self.values)

    def numbers(self) -> list[torch.Tensor]:
        """Flat, in the order of `extents`. There are none unless all are on the CPU."""
        with contextlib.suppress(Exception):
            return [numbers_of(it) for it in (self.field.own if self.field.shares is None else self.field.shares)]
        return []


def numbers_of(value: Any) -> torch.Tensor:
    """Raises for anything but numbers on the CPU."""
    if describe(value).device not in (None, "cpu"):
        raise TypeError("not on the CPU")
    tensor = value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    return tensor.detach().reshape(-1)


def extent_of(value: object) -> Range | None:
    with contextlib.suppress(Exception):
        return range_of(np.array(value) if type(value) in (list, tuple) and _is_numeric(value) else value)
    return None


def _is_numeric(sequence: Any) -> bool:
    return all(type(it) in (int, float) or (type(it) in (list, tuple) and _is_numeric(it)) for it in sequence)


def extent_without(numbers: torch.Tensor, ignored: int | None) -> Range | None:
    return extent_of(numbers if ignored is None else numbers[numbers.double() != ignored])
