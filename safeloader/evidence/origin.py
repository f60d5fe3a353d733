"""Follow an index through Subset and ConcatDataset to the dataset that really holds the sample."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from ..report.indices import plain_index, show_index
from ..report.sanitize import clean

_DEEPEST = 50


class Origin(NamedTuple):
    dataset: Any
    index: Any
    expression: str  # reaches `dataset` from the loader's own
    wrappers: tuple[str, ...]

    @property
    def text(self) -> str | None:
        inner = f"{type(self.dataset).__name__}[{show_index(self.index)}]"
        return clean(" -> ".join([*self.wrappers, inner])) if self.wrappers else None


def locate(dataset: Any, index: Any) -> Origin:
    origin = Origin(dataset, plain_index(index), "dataset", ())
    for _ in range(_DEEPEST):
        try:
            inner = _unwrap(origin)
        except Exception:
            inner = None  # the wrapper itself refuses this index
        if inner is None:
            break
        origin = inner
    return origin


def _unwrap(origin: Origin) -> Origin | None:
    """A subclass with its own `__getitem__` may map indices in any way, so it is not seen through."""
    dataset, index = origin.dataset, origin.index
    name = type(dataset).__name__
    read = getattr(type(dataset), "__getitem__", None)
    if read is Subset.__getitem__:
        inner = [dataset.indices[item] for item in index] if isinstance(index, list) else dataset.indices[index]
        return Origin(dataset.dataset, plain_index(inner), f"{origin.expression}.dataset", (*origin.wrappers, name))
    if read is ConcatDataset.__getitem__:
        ends = dataset.cumulative_sizes
        index += ends[-1] if index < 0 else 0
        part = bisect.bisect_right(ends, index)
        inner = index - (ends[part - 1] if part else 0)
        expression = f"{origin.expression}.datasets[{part}]"
        return Origin(dataset.datasets[part], inner, expression, (*origin.wrappers, f"{name} part {part}"))
    return None


def rows_of(dataset: Any, indices: list[Any]) -> set[Any]:
    """The inner indices, which are the rows of the datasets' own tables."""
    inner = (locate(dataset, index).index for index in indices)
    return {row for row in inner if type(row) in (int, str)}
