"""Changes to torch that `install` makes, and `uninstall` undoes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` is called with the original function first."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        self._made.append((owner, name, original, wrapper))

    def is_outermost(self, owner: Any, name: str) -> bool:
        return any(getattr(owner, name) is wrapper for *_, wrapper in self._made)

    def undo(self) -> None:
        """One that someone else has since wrapped stays in their chain, where it does nothing."""
        while self._made:
            owner, name, original, wrapper = self._made.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)


def watch_stock_iterators(patches: Patches, notice: Callable[[Any], None]) -> None:
    """Calls `notice(loader)` when a loader builds an iterator that is not safeloader's."""

    def initialize(original: Any, iterator: Any, loader: Any) -> None:
        if not type(iterator).__module__.startswith("safeloader."):
            notice(loader)
        original(iterator, loader)

    patches.wrap(dataloader._BaseDataLoaderIter, "__init__", initialize)


def wrap_spawned_functions(patches: Patches, around: Callable[..., Any]) -> None:
    """`mp.spawn` catches its function's error itself, so `sys.excepthook` never sees it."""
    module = importlib.import_module("torch.multiprocessing.spawn")
    if hasattr(module, "_wrap"):
        patches.wrap(module, "_wrap", lambda original, fn, *args: original(functools.partial(around, fn), *args))
