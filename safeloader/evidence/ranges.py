"""The least and greatest value in an array, an image or a number."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

Range = tuple[float, float]  # both NaN if any value is


def range_of(value: Any) -> Range | None:
    """Reading a lazily opened image decodes it, which may raise."""
    if isinstance(value, torch.Tensor):
        return _tensor_range(value)
    if isinstance(value, np.ndarray | np.generic):
        has_one = value.dtype.kind in "biuf" and value.size
        return (np.asarray(value).min().item(), np.asarray(value).max().item()) if has_one else None
    if isinstance(value, int | float):
        return value, value
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return range_of(np.asarray(value.getextrema() or ()))
    return None


def _tensor_range(tensor: torch.Tensor) -> Range | None:
    if (
        tensor.is_nested
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.layout != torch.strided
        or not tensor.numel()
    ):
        return None
    if tensor.is_complex():
        tensor = tensor.abs()
    if tensor.numel() == 1:
        return tensor.item(), tensor.item()
    if tensor.ndim > 1 and not tensor.is_contiguous():  # a permuted image would be copied first
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    try:
        low, high = torch.aminmax(tensor.detach())
    except RuntimeError:  # a dtype with few kernels
        low, high = torch.aminmax(tensor.detach().double())
    return low.item(), high.item()


def flaw_in(extent: Range) -> str | None:
    if -math.inf < extent[0] <= extent[1] < math.inf:
        return None
    return "NaN" if extent[0] != extent[0] else "infinity"


def spanning(extents: Collection[Range]) -> Range:
    return min(low for low, _ in extents), max(high for _, high in extents)


def show_range(extent: Range) -> str:
    low, high = (f"{end:.4g}" if isinstance(end, float) else f"{end:d}"[:20] for end in extent)
    return low if low == high else f"{low}..{high}"
