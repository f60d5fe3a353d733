"""Note a NumPy RandomState cheaply enough to do it before every batch.

`get_state()` takes 40 us, a seventh of a small batch, and copying the generator's memory takes 2.
The layout of that memory is found by experiment, and `get_state()` serves where it is not as expected.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

import numpy as np

_WORDS = 624
_SPARE_NORMAL = struct.Struct("id")  # normal deviates come in pairs: a flag, and the one held back
_Twister, _Spare = ctypes.c_char * (4 * (_WORDS + 1)), ctypes.c_char * _SPARE_NORMAL.size


def note(generator: np.random.RandomState) -> Any:
    if (views := _memory_of(generator, generator._bit_generator)) is None:
        return generator.get_state(legacy=False)
    return views[0].raw + views[1].raw


def settle(noted: Any) -> Any:
    """What `set_state` takes."""
    if not isinstance(noted, bytes):
        return noted
    words = np.frombuffer(noted, np.uint32, _WORDS + 1)
    return "MT19937", words[:_WORDS], int(words[_WORDS]), *_SPARE_NORMAL.unpack_from(noted, words.nbytes)


@functools.lru_cache(maxsize=32)  # which also keeps that memory alive
def _memory_of(generator: np.random.RandomState, bits: Any) -> tuple[Any, Any] | None:
    offset = _offset_of_spare_normal()
    return None if offset is None or type(bits) is not np.random.MT19937 else _views(generator, offset)


def _views(generator: np.random.RandomState, offset: int) -> tuple[Any, Any]:
    twister = _Twister.from_address(generator._bit_generator.ctypes.state_address)
    return twister, _Spare.from_address(id(generator) + offset)


@functools.cache
def _offset_of_spare_normal() -> int | None:
    probe = np.random.RandomState(1)
    probe.standard_normal()
    expected: Any = probe.get_state()
    found = ctypes.string_at(id(probe), type(probe).__basicsize__).find(struct.pack("d", expected[4]))
    offset = found - (_SPARE_NORMAL.size - 8)
    if offset < 0 or not hasattr(probe, "_bit_generator"):
        return None
    copied = settle(b"".join(view.raw for view in _views(probe, offset)))
    return offset if np.array_equal(copied[1], expected[1]) and copied[2:] == expected[2:] else None
