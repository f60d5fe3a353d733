"""Storages and shared memory, as torch's own multiprocessing handles them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions
from torch.utils.data import _utils


class _Received(NamedTuple):
    descriptor: int

    def detach(self) -> int:
        return self.descriptor


def is_storage(value: Any) -> bool:
    return issubclass(type(value), torch.UntypedStorage | torch.TypedStorage)


def identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def share_by_descriptor(storage: torch.UntypedStorage) -> int:
    """Moves the storage to shared memory. The descriptor stays the storage's own."""
    return int(storage._share_fd_cpu_()[0])


def storage_from_descriptor(descriptor: int, size: int) -> Any:
    """Closes the descriptor."""
    return reductions.rebuild_storage_fd(torch.UntypedStorage, _Received(descriptor), size)


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    return reductions.reduce_storage(storage)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    return reductions.reduce_tensor(tensor)


def is_ordinary(value: Any) -> bool:
    """A dense CPU tensor that is no more than its storage, dtype, shape and strides."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.is_quantized)
    )


def pin(batch: Any, device: str | None) -> Any:
    return _utils.pin_memory.pin_memory(batch, device)


def collate_small_batches_privately(limit: int, note_large: Callable[[int], None]) -> None:
    """In a worker, default_collate stacks into new shared memory, which is wasted on what travels inline."""
    handlers, stock = _utils.collate.default_collate_fn_map, _utils.collate.collate_tensor_fn

    def collate_tensors(batch: Any, **options: Any) -> Any:
        first = batch[0]
        size = first.nbytes * len(batch) if is_ordinary(first) else None
        if size is not None and size > limit:
            note_large(size)
        elif size is not None:
            try:
                # `out` keeps a worker's rule that the first sample sets the dtype.
                return torch.stack(batch, 0, out=first.new_empty((len(batch), *first.shape)))
            except TypeError:
                if all(isinstance(item, torch.Tensor) for item in batch):
                    raise  # otherwise torch's own function raises the type that DataLoader would
        return stock(batch, **options)

    if handlers.get(torch.Tensor) is stock:
        handlers[torch.Tensor] = collate_tensors
