"""safeloader's own exception and warning, and how a report rides on the user's exception."""

from __future__ import annotations

import copyreg
import functools
import operator
import sys
from typing import Any

from .evidence.exceptions import copy_as, message_of
from .report import Report

_REPORT = "_safeloader_report"


class SafeLoaderError(RuntimeError):
    """A crash, a timeout, a worker that cannot start, or a spent failure budget."""

    __module__ = "safeloader"


class SafeLoaderWarning(UserWarning):
    """Something went wrong, or soon will, and loading goes on."""

    __module__ = "safeloader"


def report_of(exception: BaseException) -> Report | None:
    """The report on an exception that a SafeLoader raised, or on one that was raised `from` it."""
    seen: set[int] = set()
    link: BaseException | None = exception
    while isinstance(link, BaseException) and id(link) not in seen:
        if isinstance(report := vars(link).get(_REPORT), Report):
            return report
        seen.add(id(link))
        link = link.__cause__
    return None


def with_report(error: BaseException, report: Report) -> BaseException:
    """The exception to raise so that its traceback ends with the report.

    A note leaves the type, args and message alone. Where notes are not displayed, a subclass of
    the same name adds the report to the message instead.
    """
    attributes = vars(error)  # works on frozen exceptions too
    earlier = attributes.get(_REPORT)
    attributes[_REPORT] = report
    if _notes_are_displayed():
        notes = [note for note in attributes.get("__notes__", ()) if note != f"\n{earlier}"]
        attributes["__notes__"] = [*notes, f"\n{report}"]
    elif isinstance(error, SyntaxError):
        error.msg = f"{error.msg}\n\n{report}"
    elif earlier is None:
        return _as_reporting_subclass(error)
    return error


def _notes_are_displayed() -> bool:
    ipython = sys.modules.get("IPython")
    in_old_ipython = ipython is not None and ipython.version_info < (8, 14) and ipython.get_ipython() is not None
    return sys.version_info >= (3, 11) and not in_old_ipython


@functools.cache
def _pickling_as_the_base(metaclass: Any) -> Any:
    """The subclass is in no module, and torch's ExceptionWrapper pickles the class of what it has caught."""
    derived: Any = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(derived, lambda cls: (operator.getitem, (cls.__bases__, 0)))
    return derived


def _as_reporting_subclass(error: BaseException) -> BaseException:
    base = type(error)
    metaclass: Any = type(base)

    def with_text(self: BaseException) -> str:
        message, report = message_of(self, base.__str__), vars(self).get(_REPORT)
        return message if report is None else f"{message}\n\n{report}"

    def reduce_as_base(self: BaseException, protocol: int) -> Any:
        return _as_reporting_subclass, (copy_as(base, self),)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    try:
        subclass = _pickling_as_the_base(metaclass)(
            base.__name__, (base,), {**names, "__str__": with_text, "__reduce_ex__": reduce_as_base}
        )
        return copy_as(subclass, error)
    except Exception:
        print(vars(error)[_REPORT], file=sys.stderr)  # a class that refuses subclasses
        return error
