"""Cover every DataLoader in this process."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from .. import iterate
from .._torch.patches import Patches, watch_stock_iterators
from ..delivery.announcer import warn
from ..options import Options
from . import uncaught
from .protection import warn_that_it_is_not_covered

_patches = Patches()


def install(**options: Any) -> None:
    """Give every DataLoader SafeLoader's behaviour, and explain uncaught errors that come from a training loop.

    Calling it again only changes the options. A SafeLoader, or a protected loader, keeps its own.
    """
    chosen, is_first = Options().amended(options).checked(), iterate.installed_options is None
    if not iterate.is_supported():
        return
    iterate.installed_options = chosen
    if is_first:
        _patches.wrap(DataLoader, "_get_iterator", _get_iterator)
        watch_stock_iterators(_patches, _on_a_stock_iterator)
        uncaught.begin(_patches)


def uninstall() -> None:
    """Undo `install`. Iterators that are running, persistent workers among them, carry on."""
    iterate.installed_options = None
    uncaught.end()
    _patches.undo()


def _get_iterator(stock: Any, loader: DataLoader[Any]) -> Any:
    options = iterate.installed_options
    if options is None:
        return stock(loader)
    if options.sample_timeout is not None and not loader.num_workers:
        warn("safeloader: sample_timeout needs workers, so it has no effect on a loader with num_workers=0")
        options = options._replace(sample_timeout=None)
    return iterate.iterator_for(loader, options)


def _on_a_stock_iterator(loader: Any) -> None:
    if iterate.installed_options is not None:
        warn_that_it_is_not_covered(loader)
