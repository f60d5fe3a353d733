"""The private parts of a DataLoader and its iterator that are used from outside them."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


def restart(iterator: Any, loader: DataLoader[Any]) -> None:
    """Begin another epoch on persistent workers."""
    iterator._reset(loader)


def shut_down(iterator: Any) -> None:
    iterator._shutdown_workers()


def drop_persistent_workers(loader: DataLoader[Any]) -> None:
    loader._iterator = None
