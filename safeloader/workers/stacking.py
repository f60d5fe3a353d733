"""A quicker way for a worker's default_collate to stack tensors. torch's own stacks into newly mapped shared memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch import tensors
from .codec import INLINE_LIMIT, memory_of

_BYTES_AT_ONCE = 1 << 20  # stays in the processor's cache


def stack(note_large: Callable[[int], None], stock: Callable[..., Any], batch: Sequence[Any], **options: Any) -> Any:
    """Anything unusual is left to `stock`, which also raises what DataLoader would."""
    first = batch[0]
    if not tensors.is_ordinary(first):
        return stock(batch, **options)
    size = first.nbytes * len(batch)
    if size <= INLINE_LIMIT:  # shared memory would be wasted on it
        try:
            # `out` keeps a worker's rule that the first sample sets the dtype.
            return torch.stack(tuple(batch), 0, out=first.new_empty((len(batch), *first.shape)))
        except TypeError:
            if all(isinstance(item, torch.Tensor) for item in batch):
                raise
            return stock(batch, **options)
    note_large(size)
    are_alike = all(
        tensors.is_ordinary(item) and (item.shape, item.dtype) == (first.shape, first.dtype) for item in batch
    )
    if are_alike and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        return _written_to_shared_memory(batch)
    return stock(batch, **options)


def _written_to_shared_memory(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    """Writing to the file costs half as much as taking a fault on each page of its mapping."""
    first = batch[0]
    storage = tensors.new_shared_storage(first.nbytes * len(batch))
    descriptor, step = tensors.share_by_descriptor(storage), max(_BYTES_AT_ONCE // first.nbytes, 1)
    buffer = first.new_empty((min(step, len(batch)), *first.shape))
    for start in range(0, len(batch), step):
        some = tuple(batch[start : start + step])
        torch.stack(some, 0, out=buffer[: len(some)])
        _write(descriptor, memory_of(buffer.untyped_storage())[: len(some) * first.nbytes], start * first.nbytes)
    return first.new_empty(0).set_(storage).resize_(len(batch), *first.shape)


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    except OSError as error:
        raise RuntimeError(f"unable to write to shared memory: {error.strerror}") from None  # torch's type for this
