"""What makes a dataset heavy to send."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import torch
from torch.utils.data import Dataset

from ..evidence.structure import attribute_step
from . import payload

_MOST_LISTED = 5
_DEEPEST = 6


def size_of(value: Any, pickler: str) -> tuple[int, int]:
    """The bytes of its pickle, and of its tensors."""
    try:
        packed = payload.pack(value, pickler)
    except (Exception, payload.NeedsARealProcess):
        return 0, 0
    return len(packed.pickled), sum(item.nbytes() for item in packed.shared if isinstance(item, torch.UntypedStorage))


def largest_attributes(dataset: Any, pickler: str) -> list[tuple[str, int]]:
    sizes = [(field, sum(size_of(value, pickler))) for field, value in _parts("dataset", dataset, _DEEPEST)]
    return sorted(sizes, key=lambda entry: -entry[1])[:_MOST_LISTED]


def _parts(path: str, value: Any, depth: int) -> list[tuple[str, Any]]:
    """The attributes that are really sent, seen through datasets that wrap others."""
    if depth and type(value) is list and 0 < len(value) <= 100 and all(isinstance(item, Dataset) for item in value):
        return [part for number, item in enumerate(value) for part in _parts(f"{path}[{number}]", item, depth - 1)]
    if depth and (path == "dataset" or isinstance(value, Dataset)):
        with contextlib.suppress(Exception), payload.as_if_starting():
            state = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[2]
            return [
                part for name, item in state.items() for part in _parts(path + attribute_step(name), item, depth - 1)
            ]
    return [(path, value)]
