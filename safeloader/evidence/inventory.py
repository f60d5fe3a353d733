"""A quick, bounded look through a dataset for the objects that it holds."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from .structure import ATOMS, attribute_step, attributes_of, key_step

_MOST_OBJECTS = 600
_DEEPEST = 8
_LONGEST_CONTAINER = 32  # a longer one is data, of which the first items stand for the rest
_OPAQUE = (type, ModuleType, FunctionType, torch.Tensor, np.ndarray)


def inventory(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Objects with the expressions that reach them, nearest first. Runs none of the user's code."""
    pending = deque((path, value, 0) for path, value in roots.items())
    seen = {id(value) for value in roots.values()}
    while pending:
        path, value, depth = pending.popleft()
        yield path, value
        if depth < _DEEPEST:
            for step, part in _parts(value):
                if id(part) not in seen and len(seen) < _MOST_OBJECTS:
                    seen.add(id(part))
                    pending.append((path + step, part, depth + 1))


def _parts(value: Any) -> list[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        items = islice(dict.items(value), _LONGEST_CONTAINER if dict.__len__(value) <= _LONGEST_CONTAINER else 2)
        return [(key_step(key), part) for key, part in items if type(part) not in ATOMS]
    if cls in (list, tuple):
        parts = value if len(value) <= _LONGEST_CONTAINER else value[:2]
        return [(f"[{position}]", part) for position, part in enumerate(parts) if type(part) not in ATOMS]
    if cls is MethodType:
        return [(".__self__", value.__self__)]
    if cls is functools.partial:
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if issubclass(cls, _OPAQUE) or cls.__module__.partition(".")[0] in ("logging", "multiprocessing", "threading"):
        return []
    attributes = islice(attributes_of(value).items(), 200)
    return [
        (attribute_step(str(name)), part)
        for name, part in attributes
        if type(part) not in ATOMS and not (isinstance(part, dict | set) and not part)
    ]
