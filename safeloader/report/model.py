"""A diagnosis as frozen, picklable data, and its JSON form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from . import text
from .indices import json_index, plain_index
from .sanitize import clean, clean_lines

FORMAT = 1


class Where(NamedTuple):
    """Epochs and batches count from 0. `worker` is None in the main process."""

    stage: str | None = None
    epoch: int | None = None
    batch: int | None = None
    worker: int | None = None
    rank: int | None = None


class Error(NamedTuple):
    type: str
    message: str
    traceback: str


class File(NamedTuple):
    path: str
    size: int | None  # None: the file is missing


class Field(NamedTuple):
    field: str
    type: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


class Sample(NamedTuple):
    index: Any  # None in a stream, which has a position instead
    inner_index: Any = None
    origin: str | None = None
    position: int | None = None
    files: tuple[File, ...] = ()
    fields: tuple[Field, ...] = ()
    thumbnail: str | None = None  # from a scan: a PNG in base64


class Profile(NamedTuple):
    """One field, over all the samples of a scan."""

    field: str
    count: int  # type: ignore[assignment]
    types: tuple[tuple[str, int], ...]  # with their counts, the commonest first
    dtypes: tuple[tuple[str, int], ...]
    shape: tuple[tuple[int, int], ...]  # each dimension's least and greatest size; equal where it is fixed
    sizes: tuple[tuple[tuple[int, int], ...], ...]  # a histogram for each dimension
    range: str | None
    empty: float  # the share
    labels: tuple[tuple[int, int], ...]


class Step(NamedTuple):
    name: str
    place: str | None  # file and line, for the user's own code
    output: str
    first_difference: bool = False


class Trace(NamedTuple):
    index: Any
    healthy: bool
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Finding:
    """One thing that was seen. The message's first line stands alone; further lines give detail."""

    code: str
    severity: str
    message: str
    field: str | None = None
    indices: tuple[Any, ...] = ()
    help: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", clean_lines(self.message))
        object.__setattr__(self, "indices", tuple(map(plain_index, self.indices)))
        for name in ("field", "help"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, clean(value, 1000))

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "indices": [json_index(index) for index in self.indices]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Finding:
        return cls(**{field.name: data[field.name] for field in fields(cls)})


@dataclass(frozen=True, repr=False)
class Report:
    """What failed and why. `str(report)` is the text that users see; `indices` are the samples to blame."""

    kind: str
    summary: str
    indices: tuple[Any, ...] = ()
    batch_indices: tuple[Any, ...] = ()
    replay: str = "not-run"
    error: Error | None = None
    where: Where = Where()  # noqa: RUF009
    samples: tuple[Sample, ...] = ()
    trace: tuple[Trace, ...] = ()
    findings: tuple[Finding, ...] = ()
    profile: tuple[Profile, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "summary", clean(self.summary, 400))
        for name in ("indices", "batch_indices"):
            object.__setattr__(self, name, tuple(map(plain_index, getattr(self, name))))
        for name in ("samples", "trace", "findings"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report {self.kind}: {self.summary}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from . import html

        return html.fragment(self)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: one line of the log."""
        return {
            "format": FORMAT,
            "kind": self.kind,
            "summary": self.summary,
            "ok": self.ok,
            "indices": [json_index(index) for index in self.indices],
            "batch_indices": [json_index(index) for index in self.batch_indices],
            "replay": self.replay,
            "error": _to_json(self.error),
            "where": _to_json(self.where),
            "samples": _to_json(self.samples),
            "trace": _to_json(self.trace),
            "findings": [finding.to_dict() for finding in self.findings],
            **({"profile": _to_json(self.profile)} if self.kind == "scan" else {}),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read back what `to_dict` gave. Raises ValueError for anything else."""
        if not isinstance(data, Mapping) or "format" not in data:
            raise ValueError("not a safeloader report: it has no 'format'")
        if data["format"] != FORMAT:
            found = clean(repr(data["format"]), 40)
            raise ValueError(f"report format {found} is unknown to this safeloader, which reads format {FORMAT}")
        try:
            return cls(
                **{name: data[name] for name in ("kind", "summary", "indices", "batch_indices", "replay")},
                error=data["error"] and Error(**data["error"]),
                where=Where(**data["where"]),
                samples=tuple(map(_sample_from_json, data["samples"])),
                trace=tuple(map(_trace_from_json, data["trace"])),
                findings=tuple(map(Finding.from_dict, data["findings"])),
                profile=tuple(Profile(**{k: _tuples(v) for k, v in row.items()}) for row in data.get("profile", ())),
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"not a safeloader report: {clean(repr(error))}") from error


def _to_json(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {
            name: json_index(item) if name.endswith("index") else _to_json(item)
            for name, item in value._asdict().items()
        }
    return [_to_json(item) for item in value] if isinstance(value, tuple) else value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _sample_from_json(data: Mapping[str, Any]) -> Sample:
    files = tuple(File(**file) for file in data["files"])
    described = [Field(**field) for field in data["fields"]]
    shaped = tuple(field if field.shape is None else field._replace(shape=tuple(field.shape)) for field in described)
    return Sample(**data)._replace(files=files, fields=shaped)


def _trace_from_json(data: Mapping[str, Any]) -> Trace:
    return Trace(**data)._replace(steps=tuple(Step(**step) for step in data["steps"]))
