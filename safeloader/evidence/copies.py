"""Copies of samples to experiment on."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict
from typing import Any

import numpy as np
import torch

from .structure import ATOMS, attributes_of, container_family, is_graph

_DEEPEST = 30


def copy_sample(value: Any, memo: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """Unlike `deepcopy`, it never fails, and it copies a view without the whole array behind it."""
    cls = type(value)
    memo = {} if memo is None else memo
    if cls in ATOMS or depth > _DEEPEST:
        return value
    if id(value) not in memo:
        memo[id(value)] = value  # ends a cycle
        with contextlib.suppress(Exception):
            memo[id(value)] = _copy_parts(value, memo, depth + 1)
    return memo[id(value)]


def _copy_parts(value: Any, memo: dict[int, Any], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_() if value.is_leaf and value.requires_grad else value.clone()
    if isinstance(value, np.ndarray):
        backwards = tuple(axis for axis, stride in enumerate(value.strides) if stride < 0)
        return np.flip(np.flip(value, backwards).copy("K"), backwards) if backwards else value.copy("K")
    if isinstance(value, tuple):
        return rebuilt_tuple(value, [copy_sample(item, memo, depth) for item in value])
    if isinstance(value, dict | UserDict | list):
        twin = copy.copy(value)
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            twin[key] = copy_sample(item, memo, depth)
        return twin
    if container_family(value) == "record" and not hasattr(type(value), "__del__"):
        return with_attributes(value, {k: copy_sample(v, memo, depth) for k, v in attributes_of(value).items()})
    return value


def rebuilt_tuple(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def with_attributes(original: Any, attributes: dict[str, Any]) -> Any:
    """A twin made without `__init__`, `__getstate__` or `__setattr__`, any of which may do more than copy."""
    if is_graph(original):
        graph = copy.copy(original)
        for name in attributes_of(original).keys() | attributes.keys():
            graph[name] = attributes.get(name)  # None removes it
        return graph
    twin = object.__new__(type(original)) if type(original).__module__ != "types" else copy.copy(original)
    fill(twin, attributes)
    return twin


def fill(twin: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if hasattr(type(twin), "__slots__") and hasattr(type(twin), str(name)):
            with contextlib.suppress(AttributeError):
                object.__setattr__(twin, name, value)
                continue
        object.__getattribute__(twin, "__dict__")[name] = value
