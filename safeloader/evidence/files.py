"""Find the files behind a sample: among the variables of the frames that loaded it."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterable
from itertools import islice
from typing import Any

from ..report import File
from ..report.sanitize import clean, is_secret_name
from .exceptions import message_of

Named = tuple[str, Any]

_MOST_FILES = 3
_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.[A-Za-z][A-Za-z0-9]{0,6}")
# Also what follows when cv2.imread, or the like, answers a missing file with None.
_NOT_THERE = re.compile(
    r"FileNotFound|AssertionError|NoneType|empty\(\)|not exist|not found|no such"
    r"|(to|error|not|n't) (open|read|load|find)",
    re.I,
)


def files_among(variables: Iterable[Named], error: BaseException | None = None) -> tuple[File, ...]:
    """The files that these variables name. One is called missing only where the error bears that out."""
    existing: dict[str, File] = {}
    missing: dict[str, File] = {}
    if isinstance(error, OSError) and (path := path_in(error.filename)):
        if file := _existing(path):
            existing[os.path.abspath(path)] = file
        elif isinstance(error, FileNotFoundError) and not os.path.lexists(path):
            missing[os.path.abspath(path)] = File(clean(path), None)
    guesses = []
    for name, value in islice(variables, 300):
        if not is_secret_name(name) and (path := path_in(value)):
            if file := _existing(path):
                existing.setdefault(os.path.abspath(path), file)
            elif _is_surely_meant_as_a_file(name, value, path):
                guesses.append(path)
    is_supported = error is not None and _NOT_THERE.search(f"{type(error).__name__} {message_of(error)[:500]}")
    for path in sorted(guesses if is_supported and not missing else [], key=len, reverse=True):
        # A relative name is often joined to a root later, and the whole path is the one that counts.
        if not any(os.path.basename(known) == os.path.basename(path) for known in (*existing, *missing)):
            missing[os.path.abspath(path)] = File(clean(path), None)
    return (*missing.values(), *existing.values())[:_MOST_FILES]


def path_in(value: Any) -> str | None:
    cls = type(value)
    with contextlib.suppress(Exception):
        if issubclass(cls, io.IOBase):
            value = value.name
        elif cls.__module__.startswith("PIL."):
            value = value.filename
        if isinstance(value, str | os.PathLike):
            path = str(os.fsdecode(value))
            return path if 0 < len(path) < 4096 and "://" not in path else None
    return None


def _existing(path: str) -> File | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return File(clean(path), status.st_size) if stat.S_ISREG(status.st_mode) else None


def _is_surely_meant_as_a_file(name: str, value: Any, path: str) -> bool:
    if not _FILE_NAME.fullmatch(path) or os.path.lexists(path) or re.search(r"[{}*]|%\d*[ds]", path):
        return False
    folder = os.path.dirname(path)
    return "path" in name.lower() or isinstance(value, os.PathLike) or (bool(folder) and os.path.isdir(folder))
