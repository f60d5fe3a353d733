"""A ready `validate`."""

from __future__ import annotations

import cmath
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..evidence.structure import attribute_step, attributes_of, container_family, key_step

_NEVER_NAN = frozenset({int, str, bytes, bool, type(None)})


def require_finite(sample: Any) -> None:
    """Raise ValueError, naming the field, if any number in the sample is NaN or infinite."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(sample, ())]
    seen = set()
    while pending:
        value, path = pending.pop()
        if (family := container_family(value)) is None:
            if (fault := _fault_in(value)) is not None:
                raise ValueError(f"{_spell(path)} holds {fault}")
        elif id(value) not in seen:
            seen.add(id(value))
            parts = (
                value.items()
                if isinstance(value, Mapping)
                else attributes_of(value).items()
                if family == "record"
                else enumerate(value)
            )
            pending += reversed([(part, (path, value, key)) for key, part in parts if type(part) not in _NEVER_NAN])


def _fault_in(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        if not (value.is_floating_point() or value.is_complex()):
            return None
        if value.is_nested or value.layout != torch.strided:
            value = value.coalesce().values() if value.is_sparse else value.values()
        if value.element_size() == 1:
            value = value.float()  # float8 has few kernels
        return None if value.isfinite().all() else "NaN" if value.isnan().any() else "infinity"
    if isinstance(value, float | complex):
        return None if cmath.isfinite(value) else "NaN" if cmath.isnan(value) else "infinity"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return None if np.isfinite(value).all() else "NaN" if np.isnan(value).any() else "infinity"
    return None


def _spell(path: tuple[Any, ...]) -> str:
    steps = []
    while path:
        path, holder, key = path
        if container_family(holder) == "record":
            steps.append(attribute_step(key))
        else:
            steps.append(
                attribute_step(holder._fields[key])
                if isinstance(holder, tuple) and hasattr(holder, "_fields")
                else key_step(key)
            )
    return "sample" + "".join(reversed(steps))
