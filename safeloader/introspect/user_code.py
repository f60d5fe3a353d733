"""Tell the user's own code from Python's, a library's and safeloader's."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from types import BuiltinFunctionType, FrameType, MethodDescriptorType, WrapperDescriptorType
from typing import Generic

_OWN_FOLDER = os.path.normcase(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_STANDARD_LIBRARY = os.path.normcase(os.path.dirname(os.path.abspath(os.__file__))) + os.sep
_HEAP_TYPE = 1 << 9
_NATIVE_METHODS = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


@functools.lru_cache(maxsize=4096)
def is_own_file(filename: str) -> bool:
    return os.path.normcase(os.path.abspath(filename)).startswith(_OWN_FOLDER)


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<__array_function__"))
    if filename.endswith((".pyx", ".pxd", ".pxi")):
        return False
    if os.path.dirname(filename) and not (os.path.isabs(filename) or os.path.exists(filename)):
        return False  # Cython names its sources by their place in the package
    path = os.path.normcase(os.path.abspath(filename))
    installed = "site-packages" in path or "dist-packages" in path
    return not (installed or path.startswith((_OWN_FOLDER, _STANDARD_LIBRARY)) or _was_installed_elsewhere(path))


def _was_installed_elsewhere(path: str) -> bool:
    """As by `pip install --target`."""
    roots = (os.path.normcase(os.path.abspath(it)) + os.sep for it in sys.path if type(it) is str)
    return any(path.startswith(it) and path[len(it) :].partition(os.sep)[0] in _installed_in(it) for it in roots)


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names.update(
                it.replace(",", "/").partition("/")[0] for it in record.read_text("utf-8", "replace").splitlines()
            )
    return set(map(os.path.normcase, names))


def is_in_torch_or_python(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return (package == "torch" or package in sys.stdlib_module_names) and not is_user_file(frame.f_code.co_filename)


def is_user_class(cls: type) -> bool:
    if cls.__module__ in ("__main__", "__mp_main__"):
        return True
    filename = getattr(sys.modules.get(str(cls.__module__)), "__file__", None)
    return isinstance(filename, str) and filename.endswith(".py") and is_user_file(filename)


def name_of_class(value: object) -> str:
    """Asks neither the value nor its metaclass."""
    return str(vars(type)["__name__"].__get__(type(value)))


def place(filename: str, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}"


def is_written_in_python(cls: type) -> bool:
    """A C extension's class, or one built on it, holds state that neither its attributes nor the collector show."""
    return all(
        base.__flags__ & _HEAP_TYPE
        and not any(issubclass(type(member), _NATIVE_METHODS) for member in vars(base).values())
        and ("__slots__" in vars(base) or base.__dictoffset__)
        for base in cls.__mro__
        if base not in (object, Generic, tuple) and "_fields" not in vars(base)
    )
