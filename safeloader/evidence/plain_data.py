"""Show quickly that a long run of rows is plain data, so that the search for unpicklable objects can skip it.

It goes level by level, leaving the work on single objects to C.
"""

from __future__ import annotations

import datetime
import gc
import pathlib
from collections.abc import Callable, Container, KeysView, Sequence
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, SimpleNamespace, WrapperDescriptorType
from typing import Any, Generic

import numpy as np
import torch

from .structure import ATOMS

_DEEPEST = 8
_MOST_PARTS_OF_A_ROW = 500
_HEAP_TYPE = 1 << 9
_CUSTOMISERS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
_CONTAINERS = (dict, list, tuple, set, frozenset, SimpleNamespace)
_NATIVE_METHODS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_LEAVES = (pathlib.PurePath, datetime.date, np.number, np.bool_, np.str_, complex)


class PlainData:
    def __init__(self, can_be_sent: Callable[[Any], bool], reducers: Container[type]) -> None:
        """`can_be_sent` judges a class or a function."""
        self._can_be_sent, self._reducers = can_be_sent, reducers

    def is_all(self, rows: Sequence[Any], known: KeysView[int]) -> bool:
        """False also where it cannot tell. Objects with `known` ids are looked at elsewhere."""
        level = rows
        for _ in range(_DEEPEST):
            types = list(map(type, level))
            kinds = set(types) - ATOMS
            holders = {cls for cls in kinds if self._pickles_its_parts(cls)}
            if others := kinds - holders:
                leaves = list(compress(level, map(others.__contains__, types)))
                distinct = dict(zip(map(id, leaves), leaves, strict=True))
                if not all(identity in known or self._is_sound(value) for identity, value in distinct.items()):
                    return False
            level = list(compress(level, map(holders.__contains__, types))) if holders else []
            if not known.isdisjoint(map(id, level)):
                level = [value for value in level if id(value) not in known]
            level = gc.get_referents(*level)
            if len(level) > _MOST_PARTS_OF_A_ROW * len(rows) or not level:
                break
        return not level

    def _pickles_its_parts(self, cls: type) -> bool:
        """Whether pickle takes an instance as just its class and what it refers to."""
        if cls in _CONTAINERS:
            return True
        own = [base for base in cls.__mro__ if base not in (object, Generic, tuple) and "_fields" not in vars(base)]
        is_customised = cls in self._reducers or any(name in vars(base) for base in own for name in _CUSTOMISERS)
        # A C extension's class holds state that the collector does not see.
        is_written_in_python = all(base.__flags__ & _HEAP_TYPE and _is_from_python_source(base) for base in own)
        return is_written_in_python and not is_customised and self._can_be_sent(cls)

    def _is_sound(self, value: Any) -> bool:
        cls = type(value)
        if cls is np.ndarray:
            return not value.dtype.hasobject
        if cls is torch.Tensor:
            return bool(value.is_leaf)
        if cls is FunctionType or issubclass(cls, type):
            return self._can_be_sent(value)
        return issubclass(cls, _LEAVES) and self._can_be_sent(cls)


def _is_from_python_source(cls: type) -> bool:
    has_native_methods = any(isinstance(member, _NATIVE_METHODS) for member in vars(cls).values())
    return not has_native_methods and ("__slots__" in vars(cls) or bool(cls.__dictoffset__))
