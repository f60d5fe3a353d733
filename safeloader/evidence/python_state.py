"""Note the `random` module's state cheaply, as `numpy_state` does NumPy's: `getstate()` builds 625 ints."""

from __future__ import annotations

import ctypes
import functools
import random
import struct
from typing import Any

_LAYOUT = struct.Struct("i624I")  # the position, and then the words
_Twister = ctypes.c_char * _LAYOUT.size
_OFFSET = object.__basicsize__


def note() -> Any:
    generator: Any = getattr(random.getstate, "__self__", None)
    return _copy_memory(generator) if type(generator) is random.Random and _layout_is_known() else random.getstate()


def settle(noted: Any) -> Any:
    """What `setstate` takes."""
    if not isinstance(noted[0], bytes):
        return noted
    position, *words = _LAYOUT.unpack(noted[0])
    return random.Random.VERSION, (*words, position), noted[1]


def _copy_memory(generator: Any) -> tuple[bytes, float | None]:
    return _Twister.from_address(id(generator) + _OFFSET).raw, generator.gauss_next


@functools.cache
def _layout_is_known() -> bool:
    probe = random.Random(1)
    probe.gauss(0, 1)
    fits = random.Random.__basicsize__ >= _OFFSET + _LAYOUT.size
    return fits and bool(settle(_copy_memory(probe)) == probe.getstate())
