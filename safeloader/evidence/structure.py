"""The parts of samples and of other objects, with the Python expressions that reach them."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import keyword
import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..report.sanitize import clean
from .user_code import is_user_class

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_NO_RECORD = (torch.Tensor, np.ndarray, enum.Enum, int, float)


def attribute_step(name: str) -> str:
    return f".{name}" if name.isidentifier() and not keyword.iskeyword(name) else f".__dict__{key_step(name)}"


def key_step(key: Any) -> str:
    try:
        return f"[{clean(repr(key), 80)}]"
    except Exception:
        return f"[<{type(key).__name__}>]"


def is_graph(value: Any) -> bool:
    """torch_geometric's Data, which is no Mapping and keeps its fields in a store."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and issubclass(type(value), getattr(module, "Data", ())) and "_store" in vars(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """What an instance stores, read without running its properties or `__getattr__`."""
    if is_graph(value):
        return dict(value.to_dict())
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        found.update(object.__getattribute__(value, "__dict__"))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[name] = member.__get__(value)
    return found


def container_family(value: Any) -> str | None:
    """The family of a value that has fields: mapping, sequence or record."""
    cls = type(value)
    if issubclass(cls, Mapping):
        return "mapping"
    if issubclass(cls, str | bytes | bytearray | memoryview):
        return None
    if issubclass(cls, Sequence):
        return "sequence"
    is_a_record = dataclasses.is_dataclass(cls) or cls is SimpleNamespace or is_graph(value)
    return "record" if is_a_record or (is_user_class(cls) and not issubclass(cls, _NO_RECORD)) else None


def parts_of(value: Any, limit: int) -> dict[str, Any]:
    """A container's first parts, each under the step that reaches it: `[0]`, `['boxes']` or `.label`."""
    family = container_family(value)
    try:
        if family == "mapping":
            return {key_step(key): item for key, item in islice(value.items(), limit)}
        if family == "sequence" and isinstance(value, tuple) and hasattr(value, "_fields"):
            return dict(zip(map(attribute_step, value._fields[:limit]), value, strict=False))
        if family == "sequence":
            return {f"[{position}]": item for position, item in enumerate(islice(value, limit))}
        if family == "record":
            return {attribute_step(name): item for name, item in islice(attributes_of(value).items(), limit)}
    except Exception:
        pass  # a container that cannot be read has no parts to show
    return {}
