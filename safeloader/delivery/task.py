"""The main process's own record of a batch that it has asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..evidence.worker_state import Death
from ..fetching.messages import Plan

if TYPE_CHECKING:
    from .epoch import Epoch


class Task:
    """`key` is torch's name for it: a batch number, or its message that a new epoch begins."""

    worker: int | None = None
    serial = 0
    plan: Plan | None = None
    mishaps: Mishaps | None = None
    benched: Sequence[int] = ()  # positions of samples that crashed workers in an earlier epoch

    def __init__(self, key: Any, epoch: Epoch, index: Any = None, keys: list[Any] | None = None) -> None:
        self.key, self.epoch, self.index = key, epoch, index
        self.is_new_epoch = keys is None
        self.keys = keys or []

    @property
    def candidates(self) -> list[Any]:
        return self.keys if self.plan is None else [*self.keys, *self.plan.spares]


class Mishaps:
    """The deaths that one batch has met with."""

    def __init__(self) -> None:
        self.strikes: Counter[int | None] = Counter()
        self.deaths: list[tuple[Death, bool]] = []  # with whether the worker was working on this batch
        self.convicted: dict[int, Death] = {}
