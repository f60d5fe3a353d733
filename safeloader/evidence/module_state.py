"""The state that a dataset's code keeps outside the dataset: in its class, or at the top of its module."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from .inventory import inventory
from .user_code import is_user_class

_LONGEST_CONTAINER = 10_000
_UNSET = object()


def user_classes(objects: Iterable[tuple[str, Any]]) -> list[type]:
    return list(dict.fromkeys(cls for _, value in objects for cls in type(value).__mro__ if is_user_class(cls)))


def globals_of(cls: type) -> dict[str, Any]:
    methods = (member for member in vars(cls).values() if type(member) is FunctionType)
    return next((method.__globals__ for method in methods), vars(sys.modules[cls.__module__]))


def names_used_while_loading(cls: type) -> set[str]:
    """The globals and attributes that its methods name, and that the functions they call do."""
    module = globals_of(cls)
    methods = [getattr(member, "__func__", member) for name, member in vars(cls).items() if name != "__init__"]
    names = {name for method in methods if type(method) is FunctionType for name in method.__code__.co_names}
    helpers = [module[name] for name in names if type(module.get(name)) is FunctionType]
    return names.union(*(helper.__code__.co_names for helper in helpers))


def objects_used_by(roots: dict[str, Any]) -> tuple[list[tuple[str, Any]], set[str]]:
    """What the roots hold and what their code reads from its classes and modules; and the names that it uses."""
    objects, used = list(inventory(roots)), set()
    for cls in user_classes(objects):
        module, names = globals_of(cls), names_used_while_loading(cls)
        used |= names
        objects += [(f"{cls.__name__}.{name}", vars(cls)[name]) for name in sorted(names & vars(cls).keys())]
        objects += [(name, module[name]) for name in sorted(names & module.keys())]
    return objects, used


@contextlib.contextmanager
def module_state_restored(roots: list[Any]) -> Iterator[None]:
    """A handle that a replay left open there would be inherited, and shared, by the next epoch's workers."""
    with contextlib.ExitStack() as afterwards:
        for cls in user_classes(inventory({str(number): root for number, root in enumerate(roots)})):
            module, names = globals_of(cls), names_used_while_loading(cls)
            for name in names:
                afterwards.callback(_rebind_global, module, name, module.get(name, _UNSET))
                afterwards.callback(_rebind_attribute, cls, name, vars(cls).get(name, _UNSET))
                for value in (module.get(name), vars(cls).get(name)):
                    if type(value) in (dict, list, set) and len(value) <= _LONGEST_CONTAINER:  # type: ignore[arg-type]
                        afterwards.callback(_refill, value, value.copy())  # type: ignore[union-attr]
                    elif (cache := _empty_cache(value)) is not None:
                        afterwards.callback(cache.cache_clear)
        yield


def _empty_cache(value: Any) -> Any:
    return value if type(value).__name__ == "_lru_cache_wrapper" and not value.cache_info().currsize else None


def _rebind_global(module: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNSET:
        module.pop(name, None)
    else:
        module[name] = value


def _rebind_attribute(cls: type, name: str, value: Any) -> None:
    if vars(cls).get(name, _UNSET) is not value:
        delattr(cls, name) if value is _UNSET else setattr(cls, name, value)


def _refill(container: Any, saved: Any) -> None:
    if len(container) != len(saved) or (
        type(saved) is dict and any(container.get(k) is not v for k, v in saved.items())
    ):
        container.clear()
        container.extend(saved) if type(saved) is list else container.update(saved)
