"""Tell whether an exception has ended a generator that a stream depends on."""

from __future__ import annotations

import gc
import inspect
import traceback
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from ..evidence.frames import live_frames

_DEEPEST = 6
_MOST_OBJECTS = 2000


def has_killed_a_generator(iterator: Any, error: BaseException) -> bool:
    """An iterator object around a dead generator would end in silence, or skip to its next part."""
    unwound = {
        frame.f_code
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_flags & inspect.CO_GENERATOR
    }
    frames = live_frames(error)
    if isinstance(iterator, GeneratorType) or (frames and frames[0][0].f_code in unwound and _wraps_one(iterator)):
        return True
    level = [iterator] if unwound else []
    for _ in range(_DEEPEST):
        level = [
            part
            for part in gc.get_referents(*level)
            if not isinstance(part, type | ModuleType | FunctionType | str | int)
        ]
        level = level[:_MOST_OBJECTS]
        if any(type(part) is GeneratorType and part.gi_frame is None and part.gi_code in unwound for part in level):
            return True
    return False


def _wraps_one(iterator: Any) -> bool:
    """islice and the like let go of their source when it raises."""
    return type(iterator).__module__ == "itertools"
