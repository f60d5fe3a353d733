"""What in a batch is known to upset models."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..delivery.in_hand import Held
from ..evidence.batches import BatchField
from ..evidence.ranges import Range, flaw_in, range_of, show_range, spanning
from ..evidence.values import Value, describe
from ..job import Job
from ..report import Finding
from ..report.indices import show_indices

_FAR = 8
_IGNORE_INDEX = -100  # cross_entropy's own


class Reading(NamedTuple):
    field: BatchField
    values: list[Value]  # of the whole, or of each sample's own
    extents: list[Range | None]  # for each sample, or for the whole where it does not divide

    @classmethod
    def of(cls, field: BatchField, avoids_the_gpu: bool) -> Reading:
        own = [field.whole] if field.whole is not None else list(field.shares or ())
        values = list(map(describe, own))
        if avoids_the_gpu and any(value.device not in (None, "cpu") for value in values):
            return cls(field, values, [])
        return cls(field, values, [_range(share) for share in (own if field.shares is None else field.shares)])

    @property
    def extent(self) -> Range | None:
        finite = [extent for extent in self.extents if extent and not flaw_in(extent)]
        return spanning(finite) if finite else None


def _range(value: Any) -> Range | None:
    with contextlib.suppress(Exception):
        return range_of(value)
    return None


def suspects_in(held: Held, readings: Sequence[Reading], job: Job, error_message: str) -> Iterator[Finding]:
    for reading in readings:
        flaws = {p: flaw for p, extent in enumerate(reading.extents) if extent and (flaw := flaw_in(extent))}
        if broken := list(flaws):
            advice = "validate=safeloader.require_finite catches such samples as they load"
            yield _suspect("not-finite", f"holds {flaws[broken[0]]}", reading, broken, held, advice)
        if empty := [p for p, value in enumerate(reading.values) if value.empty and value.family != "text"]:
            advice = "drop samples without annotations, or let the model handle them"
            yield _suspect(
                "empty-field", "is empty", reading, empty if reading.field.whole is None else [], held, advice
            )
        yield from _far_labels(reading, held, error_message)
        dtypes = {value.dtype for value in reading.values if value.family in ("tensor", "array")}
        if "int32" in dtypes:
            advice = "losses and embeddings want int64, and NumPy 1 on Windows makes int32 by default; call .long()"
            yield _suspect("int32-labels", "is int32", reading, [], held, advice)
        if "float64" in dtypes and (len(reading.values[0].shape or ()) > 1 or "double" in error_message.lower()):
            advice = "a model's weights are float32 by default; call .float()"
            yield _suspect("float64-input", "is float64", reading, [], held, advice)
    if held.size == 1 and (getattr(job.sampler, "batch_size", None) or 1) > 1 and job.batched:
        advice = "BatchNorm and squeeze() fail on a batch of one; pass drop_last=True"
        yield Finding("batch-of-one", "warning", "this is a last batch of one sample", help=advice)


def _far_labels(reading: Reading, held: Held, error_message: str) -> Iterator[Finding]:
    whole = {p: e for p, e in enumerate(reading.extents) if e and type(e[0]) is int and e[1] != _IGNORE_INDEX}
    if len(whole) < 2 or any(value.dtype == "uint8" and len(value.shape or ()) > 3 for value in reading.values):
        return
    highs = sorted(high for _, high in whole.values())
    few = max(len(highs) // 4, 1)
    gaps = (n for n in range(1, few + 1) if len(highs) > 2 and highs[-n] > _FAR * max(highs[-n - 1], 1) + _FAR)
    rest = next((highs[-n - 1] for n in gaps), None)
    far = [p for p, (_, high) in whole.items() if rest is not None and high > rest]
    negative = [p for p, (low, _) in whole.items() if _IGNORE_INDEX != low < 0]
    if len(negative) <= few and statistics.median(low for low, _ in whole.values()) >= 0:
        far += negative
    if refused := re.search(r"Target (-?\d+) is out of bounds", error_message):  # the loss has said which
        far = [p for p, extent in whole.items() if int(refused[1]) in extent]
    if far and (others := [extent for p, extent in whole.items() if p not in far]):
        usual = show_range(spanning(others))
        says = f"is {show_range(whole[far[0]])}, far outside the rest ({usual}),"
        yield _suspect("label-outlier", says, reading, sorted(set(far)), held, "check it against the number of classes")


def _suspect(code: str, says: str, reading: Reading, positions: list[int], held: Held, advice: str) -> Finding:
    positions = positions if reading.field.shares is not None else []
    field = reading.field.path_for(positions[0] if positions else 0)
    indices = [held.indices[position] for position in positions] if held.indices else []
    who = f" in sample{'s' * (len(indices) > 1)} {show_indices(indices)}" if indices else ""
    return Finding(code, "warning", f"{field} {says}{who}".rstrip(","), field, tuple(indices), advice)
