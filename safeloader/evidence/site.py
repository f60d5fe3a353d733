"""When two exceptions count as the same failure."""

from __future__ import annotations

from typing import NamedTuple

from .frames import live_frames, telling_frames


class Site(NamedTuple):
    """An exception's type and the user's line that raised it. Messages vary with addresses and times."""

    type: str
    function: str = ""  # not its file, whose name cloudpickle may drop
    line: int = 0


def site_of(error: BaseException) -> Site:
    frames = telling_frames(live_frames(error))
    if not frames:
        return Site(type(error).__name__)
    frame, line = frames[-1]
    return Site(type(error).__name__, frame.f_code.co_name, line)
