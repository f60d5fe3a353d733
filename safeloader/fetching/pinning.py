"""Evidence for a batch that could not be pinned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..evidence.failure import Failure
from ..evidence.structure import parts_of
from ..evidence.values import describe
from .messages import Batch, Failed

_DEEPEST, _WIDEST = 8, 256


def pinning_failure(error: Exception, batch: Batch, pin: Callable[[Any], Any]) -> Failed:
    failure = Failure.of(error, "pin_memory")
    failure.loaded = batch.size
    with failure.gathering():
        path, value = narrowest_failing_part("batch", batch.data, pin)
        failure.part = path, describe(value)
    return Failed(failure, batch.members, batch.setbacks)


def narrowest_failing_part(path: str, value: Any, action: Callable[[Any], Any]) -> tuple[str, Any]:
    for _ in range(_DEEPEST):
        for step, part in parts_of(value, _WIDEST).items():
            try:
                action(part)
            except Exception:
                path, value = path + step, part
                break
        else:
            break
    return path, value
