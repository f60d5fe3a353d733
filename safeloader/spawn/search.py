"""After pickling has failed: where in the user's objects the trouble is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from itertools import islice
from multiprocessing import synchronize
from typing import Any, NamedTuple

from ..evidence.unpicklable import Unpicklable, find_unpicklable
from . import by_value, payload
from .main_module import why_a_worker_lacks

_MOST_TRIED = 2000


class Faults(NamedTuple):
    found: list[Unpicklable]
    cloudpickle_would_do: bool


def faults_in(roots: dict[str, Any], pickler: str) -> Faults:
    definitions = []  # those that pickle names, of which cloudpickle would send the script's own by value

    def refuse(definition: Any) -> str | None:
        definitions.append(definition)
        return why_a_worker_lacks(definition) if pickler == "pickle" else None

    found = _search_with_objects(roots, pickler, payload.is_set_aside, refuse)
    # The search has shown that everything else pickles, and a large dataset is slow to pickle again.
    objects = [list(islice(objects.values(), _MOST_TRIED)) for _, objects in found]
    would_do = pickler == "pickle" and bool(found) and cloudpickle_takes([objects, definitions])
    return Faults([fault for fault, _ in found], would_do)


def holders_of(roots: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[Unpicklable]:
    """Where a class, an instance of it or a function sits, given a test for the class or function."""
    found = _search(
        roots, "pickle", payload.is_set_aside, lambda definition: "wanted" if is_wanted(definition) else None
    )
    return [fault for fault in found if fault.kind == "wanted"]


def fork_only_locks(roots: dict[str, Any]) -> list[Unpicklable]:
    found = _search(
        roots, "pickle", lambda value: payload.is_set_aside(value) and not is_fork_only(value), lambda _: None
    )
    return [fault._replace(kind="fork-lock") for fault in found]


def is_fork_only(value: Any) -> bool:
    return os.name == "posix" and issubclass(type(value), synchronize.SemLock) and value._semlock.name is None


def cloudpickle_takes(value: Any) -> bool:
    with contextlib.suppress(Exception, payload.NeedsARealProcess):
        payload.pack(value, "cloudpickle")
        return True
    return False


def _search(roots: dict[str, Any], *rules: Any) -> list[Unpicklable]:
    return [fault for fault, _ in _search_with_objects(roots, *rules)]


def _search_with_objects(
    roots: dict[str, Any], pickler: str, is_exempt: Callable[[Any], bool], refuse: Callable[[Any], str | None]
) -> list[tuple[Unpicklable, dict[int, Any]]]:
    contents_of = by_value.contents_of if pickler == "cloudpickle" else None
    with contextlib.suppress(payload.NeedsARealProcess), payload.as_if_starting(), payload.collector_paused():
        return find_unpicklable(roots, payload.reducers_for(pickler), is_exempt, refuse, contents_of)
    return []
