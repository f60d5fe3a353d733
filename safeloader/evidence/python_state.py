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
    if (found := _memory_behind(random.getstate)) is None:
        return random.getstate()
    view, generator = found
    return view.raw, generator.gauss_next


def settle(noted: Any) -> Any:
    """What `setstate` takes."""
    if not isinstance(noted[0], bytes):
        return noted
    position, *words = _LAYOUT.unpack(noted[0])
    return random.Random.VERSION, (*words, position), noted[1]


@functools.lru_cache(maxsize=1)
def _memory_behind(getstate: Any) -> tuple[Any, Any] | None:
    generator = getattr(getstate, "__self__", None)
    return (_view(generator), generator) if type(generator) is random.Random and _layout_is_known() else None


def _view(generator: random.Random) -> Any:
    return _Twister.from_address(id(generator) + _OFFSET)


def _layout_is_known() -> bool:
    probe: Any = random.Random(1)
    probe.gauss(0, 1)
    fits = random.Random.__basicsize__ >= _OFFSET + _LAYOUT.size
    return fits and bool(settle((_view(probe).raw, probe.gauss_next)) == probe.getstate())
