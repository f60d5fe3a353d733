"""Credentials known by the name of their variable, so that they can be hidden wherever else they turn up."""

from __future__ import annotations

from itertools import islice
from types import FrameType
from typing import Any

from ..report.sanitize import MASK, is_secret_name
from .structure import attributes_of

_SHORTEST = 6  # hiding shorter text would riddle the report with masks
_MOST_ENTRIES = 60


class Secrets:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def learn_from(self, frame: FrameType) -> None:
        used = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        self._learn(used, depth=1)
        self._learn(dict(frame.f_locals), depth=2)

    def hide(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, MASK)
        return text

    def _learn(self, named: dict[Any, Any], depth: int) -> None:
        for name, value in islice(named.items(), _MOST_ENTRIES):
            if type(value) is str:
                if len(value) >= _SHORTEST and type(name) is str and is_secret_name(name):
                    self._values.add(value)
            elif depth and (type(value) is dict or name == "self"):
                self._learn(value if type(value) is dict else attributes_of(value), depth - 1)
