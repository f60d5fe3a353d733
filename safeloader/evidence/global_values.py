"""The globals and class attributes that failing code reads, which a spawned worker has its own of."""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .frames import MISSING, LiveFrame, instance_in, look_up
from .structure import attributes_of
from .user_code import is_user_class
from .values import Value, describe

_MOST_FRAMES = 6
_MOST_GLOBALS = 60


class Global(NamedTuple):
    module: str
    expression: str
    field: str  # the start of the expression that is stored data
    value: Value | None  # None if it does not exist
    is_assigned: bool = False  # by the failing code itself

    @property
    def name(self) -> str:
        return re.split(r"[.\[]", self.expression)[0]

    def in_this_process(self) -> Global:
        return _read(self.module, self.expression, _namespace_of(self.module))


def globals_read(frames: list[LiveFrame]) -> tuple[Global, ...]:
    found = {}
    assigned: set[str] = set()
    for frame, _ in frames[-_MOST_FRAMES:]:
        expressions, stored = _uses_of_globals(frame.f_code)
        assigned.update(stored)
        read = [_read(str(frame.f_globals.get("__name__")), expression, frame.f_globals) for expression in expressions]
        for seen in (*read, *_class_attributes(frame)):
            if seen.name not in frame.f_builtins:
                found[seen.module, seen.expression] = seen
    return tuple(seen._replace(is_assigned=seen.name in assigned) for seen in found.values())[:_MOST_GLOBALS]


def _read(module: str, expression: str, namespace: dict[str, Any]) -> Global:
    module, (field, value) = module.replace("__mp_main__", "__main__"), look_up(expression, namespace)
    if isinstance(value, ModuleType) or callable(value):  # code and modules are all alike
        return Global(module, expression, field, Value("other", "", "defined"))
    return Global(module, expression, field, None if value is MISSING else describe(value, field))


def _class_attributes(frame: FrameType) -> Iterator[Global]:
    """Those read through `self`. Pickle sends only what the instance holds."""
    instance = instance_in(frame)
    names = set(frame.f_code.co_names) - attributes_of(instance).keys()
    for cls in filter(is_user_class, type(instance).__mro__):
        for name in sorted(names & vars(cls).keys()):
            names.remove(name)
            if cls.__qualname__ == cls.__name__ and not callable(vars(cls)[name]):
                yield _read(cls.__module__, f"{cls.__name__}.{name}", {cls.__name__: cls})


def _namespace_of(module: str) -> dict[str, Any]:
    """In a script that multiprocessing has imported, the functions use one namespace and the module is a copy."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    for value in list(namespace.values()) if namespace.get("__name__") == "__mp_main__" else ():
        for member in vars(value).values() if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType and member.__globals__.get("__name__") == "__mp_main__":
                return member.__globals__
    return namespace


@functools.lru_cache(maxsize=256)
def _uses_of_globals(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The expressions that it reads, and the names that it assigns."""
    import dis

    expressions, stored, following = [], [], False
    pairs = itertools.pairwise(dis.get_instructions(code))
    for instruction, after in pairs:
        if instruction.opname == "LOAD_GLOBAL":
            expressions.append(instruction.argval)
            following = True
        elif following and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            expressions[-1] += f".{instruction.argval}"
        elif following and instruction.opname == "LOAD_CONST" and _is_subscript(after):
            expressions[-1] += f"[{instruction.argval!r}]"
            next(pairs, None)
        else:
            following = False
            if instruction.opname == "STORE_GLOBAL":
                stored.append(instruction.argval)
    return tuple(dict.fromkeys(expressions)), tuple(stored)


def _is_subscript(instruction: Any) -> bool:
    return bool(
        instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")
    )
