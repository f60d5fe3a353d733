"""Count failures by cause, in bounded memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..report import Report, words
from ..report.indices import LISTED_IN_FULL, show_indices

_MOST_CAUSES = 100
_OTHER = "fail for other causes"


def cause_of(report: Report) -> str:
    """The same for failures that have one cause. It follows "3 samples"."""
    main = report.findings[0] if report.findings else None
    places = (finding.message.partition(" in ")[0] for finding in report.findings if finding.code in ("frame", "stack"))
    place = next((f" at {place}" for place in places), "")
    if main is None:
        return _OTHER
    if main.field is not None and report.kind != "sample":
        return f"fail with {main.code} in {main.field}"
    what = report.error.type if report.error and report.kind == "sample" else main.code
    return f"fail {'validation ' * (report.where.stage == 'validate')}with {what}{place}"


@dataclass
class Cause:
    example: str
    count: int = 0
    first: list[Any] = field(default_factory=list)


class Tally:
    def __init__(self, remembered: float) -> None:
        """Past `remembered` distinct samples, one that fails twice counts twice."""
        self.causes: dict[str, Cause] = {}
        self.count = 0
        self.bad: set[Hashable] = set()
        self._remembered = remembered

    def add(self, report: Report, samples: Iterable[tuple[Hashable, Any]]) -> None:
        """`samples` pairs each one's identity with its index, or its position in a stream."""
        name = cause_of(report)
        if name not in self.causes and len(self.causes) >= _MOST_CAUSES:
            name = _OTHER
        for identity, index in samples:
            if identity not in self.bad:
                if len(self.bad) < self._remembered:
                    self.bad.add(identity)
                cause = self.causes.setdefault(name, Cause(report.summary))
                self.count += 1
                cause.count += 1
                if len(cause.first) <= LISTED_IN_FULL:
                    cause.first.append(index)

    def lines(self, limit: int = 6) -> list[str]:
        ranked = sorted(self.causes.items(), key=lambda item: -item[1].count)
        lines = [f"{counted(cause.count, name)} ({show_indices(cause.first)})" for name, cause in ranked[:limit]]
        return lines + ([f"and {words.count(len(ranked) - limit, 'other cause')}"] if len(ranked) > limit else [])


def counted(count: int, cause: str) -> str:
    return f"{words.count(count, 'sample')} {cause.replace('fail', 'fails', 1) if count == 1 else cause}"
