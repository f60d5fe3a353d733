"""Choose the fetcher that the options call for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..fetching.fetcher import Fetcher, Host
from ..options import Options
from .map_fetcher import RecoveringMapFetcher
from .stream_fetcher import RecoveringStreamFetcher


def make_fetcher(
    dataset: Any,
    stream: Iterator[Any] | None,
    collate_fn: Callable[[Any], Any],
    batched: bool,
    drop_last: bool,
    options: Options,
    host: Host,
) -> Fetcher:
    cls = Fetcher if not options.recovers else RecoveringMapFetcher if stream is None else RecoveringStreamFetcher
    return cls(dataset, stream, collate_fn, batched, drop_last, options, host)
