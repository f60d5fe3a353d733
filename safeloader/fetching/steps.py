"""The steps that follow loading, shared by fetching, recovering and replaying."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .position import COLLATE, NO_SAMPLE, SAMPLE, STAGE, VALIDATE, Position, unshared


class Steps:
    def __init__(
        self, collate_fn: Callable[[Any], Any], validate: Callable[[Any], Any] | None, batched: bool, position: Position
    ) -> None:
        self.collate_fn = collate_fn
        self.validate = validate
        self.batched = batched
        self.position = position
        self.collates_by_default = collate_fn is torch.utils.data.default_collate

    def unrecorded(self) -> Steps:
        """For experiments, which must not move the position record."""
        return Steps(self.collate_fn, self.validate, self.batched, unshared())

    def check(self, samples: Sequence[Any], first: int = 0) -> None:
        if self.validate is None:
            return
        position = self.position
        position[SAMPLE] = NO_SAMPLE
        position[STAGE] = VALIDATE
        for position[SAMPLE], sample in enumerate(samples, first):
            verdict = self.validate(sample)
            if verdict is not None and verdict is not True and _is_false(verdict):
                name = getattr(self.validate, "__name__", type(self.validate).__name__)
                raise ValueError(f"validate={name} returned False")

    def collate(self, samples: Any, number: int = NO_SAMPLE) -> Any:
        self.position[SAMPLE] = number
        self.position[STAGE] = COLLATE
        return self.collate_quietly(samples)

    def collate_quietly(self, samples: Any) -> Any:
        return self.collate_fn(samples if self.batched else samples[0])


def _is_false(verdict: Any) -> bool:
    """Only a boolean counts, so that a function which hands the sample back rejects no zero."""
    if isinstance(verdict, torch.Tensor):
        return verdict.dtype is torch.bool and not verdict.all()
    if isinstance(verdict, np.bool_ | np.ndarray):
        return verdict.dtype == bool and not verdict.all()
    return verdict is False
