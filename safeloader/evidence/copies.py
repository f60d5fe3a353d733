"""Copies to experiment on, so that diagnosing changes neither the user's dataset nor their samples."""

from __future__ import annotations

import contextlib
import copy
import enum
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .structure import attributes_of, container_family
from .user_code import is_user_class

_DEEPEST = 30
_MOST_OBJECTS = 5000
_LONGEST_CONTAINER = 64
_MAPPINGS = (dict, OrderedDict, defaultdict)
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_never_finalized: list[Any] = []


class _Inert:
    """What a finished copy becomes, so that its `__del__` cannot close what the original still uses."""


def copy_sample(value: Any, memo: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """Unlike `deepcopy`, it never fails, and it copies a view without the whole array behind it."""
    cls = type(value)
    memo = {} if memo is None else memo
    if cls in _ATOMS or depth > _DEEPEST:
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
    twin = object.__new__(type(original)) if type(original).__module__ != "types" else copy.copy(original)
    _fill(twin, attributes)
    return twin


def _fill(twin: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if hasattr(type(twin), "__slots__") and hasattr(type(twin), str(name)):
            with contextlib.suppress(AttributeError):
                object.__setattr__(twin, name, value)
                continue
        object.__getattribute__(twin, "__dict__")[name] = value


@contextlib.contextmanager
def isolated(roots: list[Any], rows: Collection[Any]) -> Iterator[list[Any]]:
    """Shallow copies of a dataset and its helpers, through their wrappers and containers.

    What a replay opens or caches lands on the copies. Arrays and library objects stay shared. Of a
    long table only the entries at `rows` are copied, since `__getitem__` may edit them in place.
    """
    copier = _DatasetCopier(rows)
    try:
        yield [copier.copy(root, 0, is_dataset=not position) for position, root in enumerate(roots)]
    finally:
        for twin in copier.with_finalizer:
            try:
                twin.__class__ = _Inert
            except (TypeError, AttributeError):
                _never_finalized.append(twin)


class _DatasetCopier:
    def __init__(self, rows: Collection[Any]) -> None:
        self._rows = rows
        self._memo: dict[int, Any] = {}
        self.with_finalizer: list[Any] = []

    def copy(self, value: Any, depth: int, is_dataset: bool = False) -> Any:
        if type(value) in _ATOMS or depth > _DEEPEST or len(self._memo) > _MOST_OBJECTS:
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value
            with contextlib.suppress(Exception):
                self._memo[id(value)] = self._copy(value, depth + 1, is_dataset)
        return self._memo[id(value)]

    def _copy(self, value: Any, depth: int, is_dataset: bool) -> Any:
        cls = type(value)
        if cls is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if cls is set:
            return value.copy()
        if cls is tuple and len(value) <= _LONGEST_CONTAINER:
            return tuple(self.copy(item, depth) for item in value)
        if cls is list or cls in _MAPPINGS:
            return self._copy_table(value, depth)
        attributes = attributes_of(value)
        is_helper = is_user_class(cls) and bool(attributes) and not issubclass(cls, enum.Enum | type)
        if not (is_dataset or is_helper or issubclass(cls, Dataset)):
            return value
        twin = self._memo[id(value)] = object.__new__(cls)
        if hasattr(cls, "__del__"):
            self.with_finalizer.append(twin)
        _fill(twin, {name: self.copy(item, depth) for name, item in attributes.items()})
        return twin

    def _copy_table(self, table: Any, depth: int) -> Any:
        twin = self._memo[id(table)] = table.copy()
        keys = range(len(table)) if type(table) is list else table.keys()
        holds_datasets = type(table) is list and bool(table) and isinstance(table[0], Dataset)
        if len(table) <= _LONGEST_CONTAINER or holds_datasets:
            for key in keys:
                twin[key] = self.copy(table[key], depth)
        for row in self._rows:
            if row in keys and not holds_datasets and _is_plain_data(table[row]):
                twin[row] = copy_sample(table[row])
        return twin


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes < 50_000_000 and not isinstance(value, np.memmap)
    return type(value) in (dict, list, tuple) and len(value) <= _LONGEST_CONTAINER
