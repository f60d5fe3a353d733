"""Notice an IndexError that comes from the index itself running past one of the dataset's tables."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .frames import MISSING, LiveFrame, look_up, source_line
from .origin import Origin

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Overrun(NamedTuple):
    dataset: str  # the expression that reaches the dataset
    claimed: int  # its len()
    index: int  # type: ignore[assignment]
    table: str | None = None  # None: the index is past the end of the dataset itself
    length: int = 0
    key: int = 0


def find_overrun(error: BaseException, frames: list[LiveFrame], origin: Origin) -> Overrun | None:
    index = origin.index
    if not isinstance(error, LookupError) or type(index) is not int or not hasattr(type(origin.dataset), "__len__"):
        return None
    claimed = len(origin.dataset)
    if index >= claimed:
        return Overrun(origin.expression, claimed, index) if isinstance(error, IndexError) else None
    for frame, line in frames[-1:]:
        namespace = {**frame.f_globals, **frame.f_locals}
        for table, subscript in _subscripts(source_line(frame, line)):
            reached, container = look_up(table, namespace)
            key = _evaluate(subscript, namespace)
            names = [node.id for node in ast.walk(subscript) if isinstance(node, ast.Name)]
            follows_index = any(_integer(namespace.get(name)) == index for name in names)
            # A local list belongs to one sample, and a dict's keys need not be dense.
            is_a_table = reached == table and (table.startswith("self.") or table not in frame.f_locals)
            if is_a_table and follows_index and key is not None and isinstance(error, IndexError):
                length = len(container) if hasattr(type(container), "__len__") else None
                if length is not None and key >= length:
                    field = origin.expression + table.removeprefix("self") if table.startswith("self.") else table
                    return Overrun(origin.expression, claimed, index, field, length, key)
    return None


@functools.lru_cache(maxsize=256)
def _subscripts(source: str) -> tuple[tuple[str, ast.expr], ...]:
    """`table[key]` pairs in a line, which may be the head of a block or one item of a longer expression."""
    for attempt in (source, f"{source} pass", f"{{{source}}}", f"f({source})", f"{source})"):
        try:
            nodes = [node for node in ast.walk(ast.parse(attempt)) if isinstance(node, ast.Subscript)]
        except (SyntaxError, ValueError):
            continue
        return tuple(
            (
                ast.unparse(node.value).removesuffix(".iloc"),
                node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice,
            )
            for node in nodes
        )
    return ()


def _evaluate(node: ast.expr, namespace: dict[str, Any]) -> int | None:
    if isinstance(node, ast.Constant):
        return _integer(node.value)
    if isinstance(node, ast.Name | ast.Attribute):
        reached, value = look_up(ast.unparse(node), namespace)
        return _integer(value if reached == ast.unparse(node) else MISSING)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        left, right = _evaluate(node.left, namespace), _evaluate(node.right, namespace)
        if left is not None and right is not None and (right or not isinstance(node.op, ast.FloorDiv)):
            return _ARITHMETIC[type(node.op)](left, right)
    return None


def _integer(value: Any) -> int | None:
    return int(value) if isinstance(value, int | np.integer) else None
