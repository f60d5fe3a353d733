"""What cloudpickle takes along with a class or function that a worker cannot import, and where it needs correcting."""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any


def reducers() -> dict[type, Any]:
    import cloudpickle

    table = dict(cloudpickle.Pickler.dispatch_table)
    del table[io.TextIOWrapper]  # it would turn an open file into a StringIO without a word
    return table | {
        types.CodeType: _reduce_code,
        functools.cached_property: _reduce_cached_property,
        type(functools.cache(abs)): _reduce_cached_function,
    }


def _reduce_code(code: types.CodeType) -> Any:
    """cloudpickle drops the file's name, which reports need."""
    return marshal.loads, (marshal.dumps(code),)


def _reduce_cached_property(value: functools.cached_property[Any]) -> Any:
    """Without the lock that it holds before Python 3.12."""
    return type(value), (value.func,), {name: part for name, part in vars(value).items() if name != "lock"}


def _reduce_cached_function(function: Any) -> Any:
    """By name, a script's own would use other globals and classes than the code that came by value."""
    if getattr(function, "__module__", None) != "__main__":
        with contextlib.suppress(Exception):
            pickle.dumps(function)
            return function.__qualname__
    own = {name: part for name, part in vars(function).items() if name != "cache_parameters" and name[:2] != "__"}
    return _cached, (function.__wrapped__, function.cache_parameters()), own


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def contents_of(definition: Any) -> list[tuple[str, Any]]:
    if isinstance(definition, type):
        if any(definition is known for known in vars(types).values()):
            return []  # Python's own, which cloudpickle sends by name
        return [
            (f".{name}", part)
            for name, part in vars(definition).items()
            if name not in ("__dict__", "__weakref__", "_abc_impl")
        ]
    if not isinstance(definition, types.FunctionType):
        return []
    module = definition.__globals__
    parts = [(f".__globals__[{name!r}]", module[name]) for name in definition.__code__.co_names if name in module]
    for number, cell in enumerate(definition.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            parts.append((f".__closure__[{number}].cell_contents", cell.cell_contents))
    return [*parts, (".__defaults__", definition.__defaults__)]
