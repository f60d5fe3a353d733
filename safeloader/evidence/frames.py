"""The innermost frames of a failure, with the values that matter in each."""

from __future__ import annotations

import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ..report.sanitize import clean
from .secrets import Secrets
from .structure import attributes_of
from .user_code import is_own_file, is_user_class, is_user_file, place
from .values import ARRAYS, Value, describe

LiveFrame = tuple[FrameType, int]
MISSING = object()

_MOST_FRAMES = 3
_MOST_VALUES = 6
_STEP_PATTERN = r"""\.([^\W\d]\w*)|\['([^']*)'\]|\["([^"]*)"\]|\[(-?\w+)\]"""
_STEP = re.compile(_STEP_PATTERN)
_DOTTED_NAME = re.compile(rf"(?<![\w.'\"])[^\W\d]\w*(?:{_STEP_PATTERN})*")


class Frame(NamedTuple):
    function: str
    place: str
    source: str
    values: tuple[tuple[str, Value], ...]


def live_frames(error: BaseException) -> list[LiveFrame]:
    """Outermost first, without safeloader's own. Those of a wrapped error follow those of its wrapper."""
    frames = list(traceback.walk_tb(error.__traceback__))
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and cause.__traceback__ and any(cause.__traceback__.tb_frame is frame for frame, _ in frames):
        frames += list(traceback.walk_tb(cause.__traceback__))[1:]
    return [(frame, line) for frame, line in frames if not is_own_file(frame.f_code.co_filename)]


def telling_frames(frames: list[LiveFrame]) -> list[LiveFrame]:
    """The user's frames; where all the code is a library's, the frames of the outermost library."""
    if users := [entry for entry in frames if is_user_file(entry[0].f_code.co_filename)]:
        return users
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]
    library = next(
        (package for package in packages if package != "torch" and package not in sys.stdlib_module_names), None
    )
    return [entry for entry, package in zip(frames, packages, strict=True) if package == library]


def describe_frames(frames: list[LiveFrame], secrets: Secrets) -> tuple[Frame, ...]:
    """Innermost first. A comprehension and the function around it count as one frame."""
    lines: dict[str, list[LiveFrame]] = {}
    for frame, line in reversed(frames):
        key = place(frame.f_code.co_filename, line)
        if key not in lines and len(lines) == _MOST_FRAMES:
            break
        lines.setdefault(key, []).append((frame, line))
    return tuple(_describe_line(key, entries[:3], secrets) for key, entries in lines.items())


def instance_in(frame: FrameType) -> Any:
    """The object whose method this is, or None."""
    code = frame.f_code
    is_a_method = code.co_argcount and (code.co_varnames[0] == "self" or code.co_name.startswith("__"))
    return frame.f_locals.get(code.co_varnames[0]) if is_a_method else None


def function_name(frame: FrameType) -> str:
    instance, name = instance_in(frame), frame.f_code.co_name
    return name if instance is None else f"{type(instance).__name__}.{name}"


def source_line(frame: FrameType, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line or 0, frame.f_globals).strip()


def look_up(expression: str, namespace: dict[str, Any]) -> tuple[str, Any]:
    """The longest start of `a.b[i]['c']` that is stored data, and its value. Runs none of the user's code."""
    reached = re.split(r"[.\[]", expression)[0]
    value = namespace.get(reached, MISSING)
    for step in _STEP.finditer(expression):
        if step[1] is not None:
            inner = _attribute(value, step[1])
        elif step[4] is None:
            inner = _item(value, step[2] or step[3] or "")
        else:
            inner = _item(value, int(step[4]) if step[4].lstrip("-").isdecimal() else namespace.get(step[4], MISSING))
        if inner is MISSING or callable(inner):
            break
        reached, value = expression[: step.end()], inner
    return reached, value


def _attribute(value: Any, name: str) -> Any:
    found = attributes_of(value).get(name, MISSING)
    if found is MISSING and is_user_class(type(value)):
        return next((vars(cls)[name] for cls in type(value).__mro__ if name in vars(cls)), MISSING)
    return found


def _item(value: Any, key: Any) -> Any:
    if issubclass(type(value), dict) and type(key) in (str, int):
        return dict.get(value, key, MISSING)
    if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
        return value[key]
    return MISSING


def _describe_line(where: str, entries: list[LiveFrame], secrets: Secrets) -> Frame:
    frame, line = entries[-1]
    source = source_line(frame, line)
    local_values = {name: value for entry, _ in reversed(entries) for name, value in entry.f_locals.items()}
    values: dict[str, Value] = {}
    for name, value in _candidates(source, local_values, frame.f_globals):
        if name not in values:
            values[name] = describe(secrets.hide(value[:20_000]) if type(value) is str else value, name)
            if (
                type(value) in (tuple, list)
                and 0 < len(value) <= 4
                and all(type(item) is int and abs(item) < 1e9 for item in value)
            ):
                values[name] = values[name]._replace(text=str(value))
    telling = [(name, value) for name, value in values.items() if _is_telling(value)]
    on_the_line = {name for name, _ in _on_the_line(source, local_values, frame.f_globals)}
    telling.sort(key=lambda item: (item[0] not in on_the_line, not _stands_out(item[1])))
    return Frame(
        clean(function_name(frame)), clean(where), clean(secrets.hide(source), 100), (*telling[:_MOST_VALUES],)
    )


def _on_the_line(source: str, local_values: dict[str, Any], module: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for expression in _expressions_in(source[:500]):
        name = re.split(r"[.\[]", expression)[0]
        reached, value = look_up(expression, local_values if name in local_values else module)
        is_library_constant = isinstance(module.get(name), ModuleType) and reached.rpartition(".")[2].isupper()
        if value is not MISSING and not is_library_constant and name != "_":
            yield clean(reached, 60), value


def _expressions_in(source: str) -> Iterator[str]:
    for match in _DOTTED_NAME.finditer(source):
        yield match[0]
        yield from (step[4] for step in _STEP.finditer(match[0]) if step[4])


def _candidates(source: str, local_values: dict[str, Any], module: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from _on_the_line(source, local_values, module)
    for name, value in list(local_values.items())[:100]:
        if name.isidentifier() and not name.startswith("__") and name not in ("self", "_", "args", "kwargs"):
            yield name, value


def _is_telling(value: Value) -> bool:
    return value.family not in ("other", "record") or value.length is not None


def _stands_out(value: Value) -> bool:
    return value.empty or value.family in (*ARRAYS, "none", "path")
