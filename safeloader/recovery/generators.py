"""Tell whether an exception has ended a generator that a stream depends on."""

from __future__ import annotations

import gc
from itertools import islice
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from ..evidence.frames import live_frames

_DEEPEST = 6
_MOST_OBJECTS = 2000
_NO_ITERATOR = (type, ModuleType, FunctionType, str, int)


def has_killed_a_generator(iterator: Any, error: BaseException) -> bool:
    """An iterator around a dead generator would end in silence, or skip to its next part."""
    unwound = {frame.f_code for frame, _ in live_frames(error)}
    level = [iterator]
    for _ in range(_DEEPEST):
        if any(_is_dead(part, unwound) for part in level):
            return True
        level = _parts_of(level)[:_MOST_OBJECTS]
    return False


def _parts_of(objects: list[Any]) -> list[Any]:
    return [part for part in gc.get_referents(*objects) if not isinstance(part, _NO_ITERATOR)]


def _is_dead(value: Any, unwound: set[CodeType]) -> bool:
    if type(value) is islice:  # it lets go of its source when that raises
        return not _parts_of([value])
    return type(value) is GeneratorType and value.gi_frame is None and value.gi_code in unwound
