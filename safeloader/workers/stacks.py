"""Read the stacks and last words that a worker leaves in its black box."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
from typing import Any

from ..evidence.worker_state import LastWords, StackLine
from ..spawn.early import LAST_WORDS

_THREAD = re.compile(r"(?m)^(Current thread|Thread|Stack) .*\(most recent call first\):\s*$")
_LINE = re.compile(r'(?m)^  File "(.*)", line (\d+) in (.*?)\s*$')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def read_last_words(text: str) -> LastWords | None:
    for line in reversed(text.splitlines()):
        if line.startswith(LAST_WORDS):
            with contextlib.suppress(ValueError):
                words: dict[str, Any] = json.loads(line.removeprefix(LAST_WORDS))
                stack = tuple(_line(*entry) for entry in reversed(words.pop("stack")))
                return LastWords(stack=stack, **words)
    return None


def read_fatal_error(text: str) -> str | None:
    found = re.findall(r"(?m)^(?:Fatal Python error|Windows fatal exception): (.*?)\s*$", text)
    return found[-1] if found else None


def read_stack(text: str, crashed: bool) -> tuple[StackLine, ...]:
    """The latest stack of the thread that crashed, or else of the one that fetches. Innermost first."""
    if crashed:
        # Windows also notes exceptions that were handled, so only the last entry counts.
        text = re.split(r"Fatal Python error|Windows fatal exception", text)[-1] if "atal " in text else ""
    _, *parts = _THREAD.split(text)
    threads = [(kind, _LINE.findall(body)) for kind, body in zip(parts[::2], parts[1::2], strict=True)]
    current = [lines for kind, lines in threads if crashed and kind != "Thread" and lines]
    main = [lines for _, lines in threads if lines and not lines[-1][0].endswith("threading.py")]
    lines = (current or main or [[]])[-1]
    return tuple(_line(_unescaped(file), int(number), _unescaped(name)) for file, number, name in lines)


def _line(file: str, number: int, function: str) -> StackLine:
    return StackLine(file, number, function, linecache.getline(file, number).strip())


def _unescaped(text: str) -> str:
    """faulthandler writes ASCII only."""
    return text if os.path.exists(text) else _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
