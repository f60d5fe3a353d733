"""An error in the training step. It may be the model's own, so the batch is described and nothing is blamed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from torch.utils.data import default_collate

from ..delivery.announcer import current_rank
from ..delivery.in_hand import Held, InHand
from ..evidence.batches import BatchField, fields_in
from ..evidence.failure import Failure, describe_sample
from ..evidence.ranges import show_range
from ..evidence.values import describe
from ..report import Finding, Report, Where, words
from ..report.indices import show_indices
from ..report.text import table
from .gpus import gpu_findings
from .suspects import Reading, suspects_in

_GPU_ERROR = re.compile(
    r"CUDA error|device-side assert|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error|HIP error|no kernel image"
)
_MOST_FIELDS = 40
_MOST_ROWS = 10
_MOST_DESCRIBED = 64


def diagnose(error: BaseException, in_hand: InHand) -> Report:
    job = in_hand.job
    assert job is not None
    record = Failure.of(error, "step").error
    is_gpu_error = bool(_GPU_ERROR.search(record.message))
    suspects: dict[tuple[str, str | None, tuple[str, ...]], Finding] = {}
    chief: tuple[Held, list[Reading]] | None = None
    for held in in_hand.current():
        fields = fields_in(held.data, held.size if job.batched else -1, job.collate_fn is default_collate)
        readings = [Reading.of(field, is_gpu_error) for field, _ in zip(fields, range(_MOST_FIELDS), strict=False)]
        found = list(suspects_in(held, readings, job, record.message))
        if chief is None or (
            any(finding.indices for finding in found) and not any(f.indices for f in suspects.values())
        ):
            chief = held, readings
        for finding in found:
            suspects.setdefault((finding.code, finding.field, tuple(map(repr, finding.indices))), finding)
    assert chief is not None
    held, readings = chief
    indices = [index for batch in in_hand.batches for index in batch.indices or ()]
    findings = [_contents(held, readings, indices), *suspects.values(), *_caveats(is_gpu_error, record.message)]
    named = [index for finding in suspects.values() for index in finding.indices]
    return Report(
        kind="step",
        summary=_summary(record.type, in_hand, len(suspects)),
        batch_indices=tuple(indices),
        error=record,
        where=Where("step", in_hand.epoch, held.number, rank=current_rank()),
        samples=tuple(describe_sample(job.dataset, index) for index in _distinct(named + indices)[:_MOST_DESCRIBED]),
        findings=tuple(findings),
    )


def _distinct(indices: list[object]) -> list[object]:
    return list({repr(index): index for index in indices}.values())


def _summary(error_type: str, in_hand: InHand, suspects: int) -> str:
    first, last = in_hand.batches[0].number, in_hand.batches[-1].number
    subject = f"batch {last}" if first == last else f"batches {first} to {last}, which {in_hand.reader} has read ahead,"
    if suspects:
        return (
            f"{error_type} in the training step; {subject} "
            f"{'has' if first == last else 'have'} {words.count(suspects, 'suspect')}"
        )
    return f"{subject} {'looks' if first == last else 'look'} normal, so this {error_type} may be the model's own"


def _contents(held: Held, readings: list[Reading], indices: list[object]) -> Finding:
    rows = [
        [reading.field.path_for("i"), _outline(reading.field), show_range(reading.extent) if reading.extent else ""]
        for reading in readings
    ]
    who = f"samples {show_indices(indices)}" if indices else words.count(held.size, "item")
    more = [f"  and {words.count(len(rows) - _MOST_ROWS, 'field')} more"] if len(rows) > _MOST_ROWS else []
    return Finding("batch", "note", "\n".join([who, *table(rows[:_MOST_ROWS]), *more]))


def _outline(field: BatchField) -> str:
    values = [field.whole] if field.whole is not None else list(field.shares or ())
    outlines = list(dict.fromkeys(describe(value).outline for value in values))
    return " or ".join(outlines[:2]) + (" and others" if len(outlines) > 2 else "")


def _caveats(is_gpu_error: bool, message: str) -> Iterator[Finding]:
    if "no kernel image" in message:
        with contextlib.suppress(Exception):
            yield from gpu_findings()
        advice = "`safeloader doctor` compares each GPU with this torch build; an extension may also need rebuilding"
        yield Finding(
            "no-kernel-image",
            "note",
            "this error means that torch or an extension has no code for this GPU",
            help=advice,
        )
    elif is_gpu_error:
        says = "a CUDA error surfaces late, so it can come from an earlier batch; no GPU tensor was read"
        yield Finding(
            "cuda-error-is-late", "note", says, help="run with CUDA_LAUNCH_BLOCKING=1 to make it surface at once"
        )
