"""Find the files behind a sample: in the frames that loaded it, or else in the dataset's own tables."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..report import File
from ..report.sanitize import clean, is_secret_name
from .origin import Origin
from .structure import attributes_of

Named = tuple[str, Any]

_MOST_FILES = 3
_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.[A-Za-z][A-Za-z0-9]{0,6}")
_REORDERS = re.compile(r"ind(ex|ices)|idx|order|perm|shuffle|split|(^|_)ids$")


def files_among(variables: Iterable[Named], error: BaseException | None = None) -> tuple[File, ...]:
    """The files that these variables name. A name that only fails to be a file is not called missing."""
    existing: dict[str, File] = {}
    missing: dict[str, File] = {}
    if isinstance(error, OSError) and (path := _path_in(error.filename)):
        if file := _existing(path):
            existing[os.path.abspath(path)] = file
        elif isinstance(error, FileNotFoundError) and not os.path.lexists(path):
            missing[os.path.abspath(path)] = File(clean(path), None)
    guesses = []
    for name, value in islice(variables, 300):
        if not is_secret_name(name) and (path := _path_in(value)):
            if file := _existing(path):
                existing.setdefault(os.path.abspath(path), file)
            elif _is_surely_meant_as_a_file(name, value, path):
                guesses.append(path)
    for path in sorted(guesses, key=len, reverse=True):
        # A relative name is often joined to a root later, and the whole path is the one that counts.
        if not any(os.path.basename(known) == os.path.basename(path) for known in (*existing, *missing)):
            missing[os.path.abspath(path)] = File(clean(path), None)
    return (*missing.values(), *existing.values())[:_MOST_FILES]


def files_in_tables(origin: Origin) -> tuple[File, ...]:
    """Files that the dataset lists at the sample's index, as ImageFolder does in `samples`."""
    try:
        return files_among(_table_entries(origin.dataset, origin.index))
    except Exception:
        return ()


def _table_entries(dataset: Any, index: Any) -> Iterator[Named]:
    attributes = attributes_of(dataset)
    tables = (
        {
            name: table
            for name, table in attributes.items()
            if isinstance(table, list | tuple | np.ndarray) and np.ndim(table[:1]) and len(table) == len(dataset)
        }
        if isinstance(index, int)
        else {}
    )
    if any(_REORDERS.search(name) and isinstance(table[index], int | np.integer) for name, table in tables.items()):
        return  # the index may pass through that table first, and the wrong file is worse than none
    roots = [root for root in map(_path_in, attributes.values()) if root and os.path.isdir(root)]
    for entry in [index, *(table[index] for table in tables.values())]:
        cells = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list | tuple) else [entry]
        for path in filter(None, map(_path_in, islice(cells, 10))):
            joined = [os.path.join(root, path) for root in roots]
            yield from (("", full) for full in [path, *joined] if os.path.isfile(full))
            if not any(map(os.path.isfile, joined)):
                yield "", path


def _path_in(value: Any) -> str | None:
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
