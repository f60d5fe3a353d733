"""The files that a dataset lists for a sample, as ImageFolder does in `samples`."""

from __future__ import annotations

import dis
import functools
import os
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from types import CodeType
from typing import Any

import numpy as np

from ..report import File
from .files import Named, files_among, path_in
from .origin import Origin
from .structure import attributes_of

_LABELS = re.compile(r"label|target|class|^_?ys?$")


def files_in_tables(origin: Origin, error: BaseException | None = None) -> tuple[File, ...]:
    try:
        return files_among(_entries(origin.dataset, origin.index), error)
    except Exception:
        return ()


def _entries(dataset: Any, index: Any) -> Iterator[Named]:
    attributes = attributes_of(dataset)
    roots = [root for root in map(path_in, attributes.values()) if root and os.path.isdir(root)]
    rows = [table[index] for table in _tables_in_step_with_the_index(dataset)] if isinstance(index, int) else [index]
    for row in rows:
        cells = row.values() if isinstance(row, dict) else row if isinstance(row, list | tuple) else [row]
        for path in filter(None, map(path_in, islice(cells, 10))):
            joined = [full for full in (os.path.join(root, path) for root in roots) if os.path.isfile(full)]
            yield from (("", full) for full in joined or [path])


def _tables_in_step_with_the_index(dataset: Any) -> list[Any]:
    """`__getitem__` may map its index to another first, and the wrong file is worse than none."""
    tables = {
        name: table
        for name, table in attributes_of(dataset).items()
        if isinstance(table, list | tuple | np.ndarray)
        and getattr(table, "shape", None) != ()
        and len(table) == len(dataset)
    }
    code = type(dataset).__getitem__.__code__
    direct = _read_at_the_index(code)
    maps_it = any(
        isinstance(table[0], int | np.integer) and not _LABELS.search(name.lower()) for name, table in tables.items()
    )
    may_guess = direct is not None and not maps_it
    return [
        table for name, table in tables.items() if name in (direct or ()) or (may_guess and name not in code.co_names)
    ]


@functools.lru_cache(maxsize=64)
def _read_at_the_index(code: CodeType) -> frozenset[str] | None:
    """The attributes read as `self.name[index]`. None if the function gives its index a new value."""
    index, instructions = code.co_varnames[1], list(dis.get_instructions(code))

    def names_it(instruction: dis.Instruction) -> bool:
        value = instruction.argval
        return bool(value == index or (isinstance(value, tuple) and value[:1] == (index,)))

    if any(step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and names_it(step) for step in instructions):
        return None
    return frozenset(
        table.argval
        for (table, key), (_, after) in pairwise(pairwise(instructions))
        if table.opname == "LOAD_ATTR" and names_it(key) and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]")
    )
