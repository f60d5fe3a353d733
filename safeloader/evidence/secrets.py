"""Credentials known by the name of their variable, so that they can be hidden wherever else they turn up."""

from __future__ import annotations

import re
from itertools import islice
from types import FrameType
from typing import Any

from ..report.sanitize import MASK, is_secret
from .structure import attributes_of
from .user_code import is_user_class

_SHORTEST = 6  # hiding shorter text would riddle the report with masks
_LONGEST = 10_000
_MOST_ENTRIES = 60
_SETTINGS = re.compile("Namespace|Config|Settings|Credentials")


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
            if type(value) in (str, bytes):
                if _SHORTEST <= len(value) <= _LONGEST and type(name) is str:
                    text = value if type(value) is str else value.decode("latin-1")
                    self._values.update([text] if is_secret(name, text) else [])
            elif depth and type(value) is dict:
                self._learn(value, depth - 1)
            elif depth and (name == "self" or _SETTINGS.search(type(value).__name__) or is_user_class(type(value))):
                self._learn(attributes_of(value), depth - 1)
