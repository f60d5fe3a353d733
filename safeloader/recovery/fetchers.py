"""Choose the fetcher that the options call for."""

from __future__ import annotations

from ..fetching.fetcher import Fetcher
from ..options import Options
from .map_fetcher import RecoveringMapFetcher
from .stream_fetcher import RecoveringStreamFetcher


def fetcher_for(options: Options, is_stream: bool) -> type[Fetcher]:
    if not options.recovers:
        return Fetcher
    return RecoveringStreamFetcher if is_stream else RecoveringMapFetcher
