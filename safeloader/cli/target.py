"""Find the dataset or loader that FILE.py:NAME or module:NAME names."""

from __future__ import annotations

import importlib
import multiprocessing.spawn
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..subjects import is_dataset
from .usage import UsageError, one_line

HELP = "FILE.py:NAME or module:NAME: a dataset, a loader, or a function that returns one"


def load(target: str) -> Any:
    source, _, name = target.rpartition(":")  # a Windows path has a colon of its own
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected FILE.py:NAME or module:NAME, not {target}")
    value: Any = _import(source)
    for part in name.split("."):
        try:
            value = getattr(value, part)
        except AttributeError:
            raise UsageError(f"{source} has no {name} at its top level; its __main__ block is not run") from None
    if callable(value) and not _is_usable(value):
        try:
            value = value()
        except (Exception, SystemExit) as error:
            raise UsageError(f"calling {name}() failed: {one_line(error)}") from error
    if not _is_usable(value):
        raise UsageError(f"{name} gives {type(value).__name__}, which is no dataset or DataLoader")
    _refuse_if_empty(name, value.dataset if isinstance(value, DataLoader) else value)
    return value


def _is_usable(value: Any) -> bool:
    return isinstance(value, DataLoader) or is_dataset(value)


def _refuse_if_empty(name: str, dataset: Any) -> None:
    if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"):
        try:
            length = len(dataset)
        except Exception as error:
            raise UsageError(f"len({name}) failed: {one_line(error)}") from error
        if not length:
            raise UsageError(f"{name} is empty")


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py") or "/" in source or os.sep in source
    if is_file and not os.path.isfile(source):
        raise UsageError(f"there is no file {source}")
    sys.argv = [source]  # the script may parse its arguments
    sys.path.insert(0, os.getcwd())
    try:
        return _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {source} failed: {one_line(error)}") from error


def _import_file(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    sys.path.insert(0, str(root))
    if root != path.parent and path.stem.isidentifier():
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    sys.path.insert(0, str(path.parent))
    # As a spawned worker runs a script: without its guarded block, and so that workers find its classes.
    multiprocessing.spawn.import_main_path(str(path))
    return sys.modules["__main__"]
