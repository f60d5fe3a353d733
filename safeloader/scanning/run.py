"""Run a scan: read everything, retry around deaths, gather the ranks, and look again at what was odd."""

from __future__ import annotations

import contextlib
import datetime
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, tee
from typing import Any, NamedTuple

import torch

from .. import iterate, machine
from ..delivery.announcer import current_rank
from ..diagnosis.case import Case
from ..diagnosis.failures import diagnose
from ..errors import SafeLoaderError
from ..evidence.misfit import SETTLED
from ..evidence.random_state import RandomStreams
from ..job import Job
from ..recovery.tally import cause_of
from ..report import Report, Where
from ..report.indices import plain_index
from ..subjects import job_for
from .crew import Crew
from .itinerary import Itinerary
from .summaries import Chunk, CloseUp, Portrait, Summary
from .survey import Cause, Survey
from .verdicts import Verdicts

_DEFAULT_TIMEOUT = 120.0
_MOST_WORKERS = 8
_STREAM_BATCH = 16
_ROOM_IN_A_STREAM = 20_000
_DEATHS_IN_A_ROW = 100
_STRIKES_FOR_A_KILL = 3
_INTERRUPTED = "it was interrupted"


class Settings(NamedTuple):
    num_workers: int | None
    limit: int | None
    seed: int
    repeats: int
    sample_timeout: float | None
    validate: Callable[[Any], Any] | None
    progress: bool | None

    def check(self) -> None:
        for name, least in (("num_workers", 0), ("limit", 1), ("repeats", 1), ("seed", None)):
            value = getattr(self, name)
            if value is None and name in ("num_workers", "limit"):
                continue
            if not hasattr(value, "__index__") or isinstance(value, bool):
                raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
            if least is not None and value < least:
                raise ValueError(f"{name} must be {least} or more, not {value}")


class Scan:
    def __init__(self, subject: Any, settings: Settings) -> None:
        settings.check()
        job = job_for(subject)
        if not iterate.is_supported():
            raise SafeLoaderError(f"scan does not support torch {torch.__version__}")
        self._settings = settings
        self._is_a_loader = isinstance(subject, torch.utils.data.DataLoader)
        self._collates = self._is_a_loader and job.batched
        workers = settings.num_workers
        self._workers = job.num_workers or min(max(machine.cores(), 2), _MOST_WORKERS) if workers is None else workers
        timeout = settings.sample_timeout
        if timeout is None and self._workers:
            timeout = job.options.sample_timeout or _DEFAULT_TIMEOUT
        validate = job.options.validate if settings.validate is None else settings.validate
        options = job.options._replace(replay=False, log=False, on_error="raise", stall_warning=None)
        options = options._replace(sample_timeout=timeout, validate=validate).checked(self._workers)
        self._itinerary = None if job.is_stream else Itinerary(job, settings.limit, settings.seed)
        stream_batch = job.sampler.batch_size if self._collates and job.is_stream else _STREAM_BATCH
        job = job._replace(options=options, collate_fn=job.collate_fn if self._collates else list)
        self._crew = Crew(job, self._workers, min(stream_batch, settings.limit or stream_batch))
        self._job: Job = self._crew.job
        self._is_split = self._itinerary is not None and _world_size() > 1
        total = len(self._itinerary.keys) * settings.repeats if self._itinerary else None
        # A field in a list counts once for each item, so it needs more room than a tenth of the samples.
        self._survey = Survey(_ROOM_IN_A_STREAM if total is None else max(total // 10, min(total, 2000)))

    def run(self) -> Report:
        job = self._job
        with contextlib.closing(self._crew), RandomStreams.of(job.dataset, job.collate_fn).rewound():
            with self._progress_bar() as self._bar:
                try:
                    self._read_the_stream() if self._itinerary is None else self._read_everything(self._itinerary)
                except KeyboardInterrupt:
                    self._survey.cut_short = _INTERRUPTED
            if self._is_split and self._survey.cut_short != _INTERRUPTED:
                self._survey = _gathered(self._survey)
            verdicts = Verdicts(self._survey, self._itinerary, self._workers, self._is_a_loader)
            return verdicts.report(self._look_again(verdicts.worth_a_second_look()))

    def _progress_bar(self) -> Any:
        from tqdm.auto import tqdm

        shown = self._settings.progress
        if shown is None:
            is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
            shown = is_watched and not (self._is_split and torch.distributed.get_rank())
        total = len(self._itinerary.keys) // (_world_size() if self._is_split else 1) if self._itinerary else None
        quiet = type("Bar", (tqdm,), {"monitor_interval": 0})  # its thread would be there when workers fork
        return quiet(total=total or self._settings.limit, desc="scan", unit=" samples", disable=not shown, leave=False)

    def _read_everything(self, itinerary: Itinerary) -> None:
        """A chunk whose worker dies is read again sample by sample, until each death has been seen twice."""
        share = (torch.distributed.get_rank(), None, _world_size()) if self._is_split else (None,)
        groups: Iterable[list[range]] = islice(itinerary.chunks(self._collates), *share)
        strikes: Counter[int] = Counter()
        deaths_in_a_row = 0
        while groups:
            to_send, to_match = tee(groups)
            again: list[list[range]] = []
            groups = again
            for result, group in zip(self._crew.work(map(self._chunk, to_send)), to_match, strict=True):
                ordinals = range(group[0].start, group[-1].stop)
                deaths_in_a_row = deaths_in_a_row + 1 if isinstance(result, Report) else 0
                if isinstance(result, Summary):
                    self._take(result, ordinals, [itinerary.keys[ordinal] for ordinal in ordinals])
                else:
                    again += self._after_a_death(result, ordinals, itinerary, strikes)
                if deaths_in_a_row >= _DEATHS_IN_A_ROW:
                    self._note_death(result, [])
                    self._survey.cut_short = f"workers died {deaths_in_a_row} times in a row"
                    return

    def _after_a_death(
        self, report: Report, ordinals: range, itinerary: Itinerary, strikes: Counter[int]
    ) -> list[list[range]]:
        """What must be read again."""
        in_hand = report.findings[0].indices
        held = [n for n in ordinals if len(ordinals) == 1 or plain_index(itinerary.keys[n]) in in_hand]
        strikes.update(held)
        needed = (
            1 if report.kind == "stall" else _STRIKES_FOR_A_KILL if report.findings[0].code == "worker-killed" else 2
        )
        guilty = [ordinal for ordinal in held if strikes[ordinal] >= needed]
        if guilty or (report.where.stage == "collate_fn" and len(ordinals) > 1):
            self._note_death(report, guilty)
        self._survey.read += len(guilty)
        self._bar.update(len(guilty))
        return [[range(ordinal, ordinal + 1)] for ordinal in ordinals if ordinal not in guilty]

    def _note_death(self, report: Report, ordinals: list[int]) -> None:
        samples = dict(zip(ordinals, report.samples, strict=False))
        cause = Cause(set(ordinals), (min(ordinals, default=sys.maxsize), report), samples)
        self._survey.note_cause(("death", cause_of(report)), cause)

    def _chunk(self, group: list[range]) -> Chunk:
        assert self._itinerary is not None
        keys, settings = self._itinerary.keys, self._settings
        batches = [[keys[ordinal] for ordinal in batch] for batch in group]
        seed = (settings.seed * len(keys) + group[0].start) * settings.repeats
        return Chunk(batches, seed, settings.repeats, self._collates)

    def _read_the_stream(self) -> None:
        limit, lanes = self._settings.limit, max(self._workers, 1)
        for _ in range(self._settings.repeats):
            self._survey.read = 0  # each pass reads the same items
            for result in self._crew.work():
                if isinstance(result, Report):
                    self._note_death(
                        result, [(s.position or 0) * lanes + (result.where.worker or 0) for s in result.samples]
                    )
                    continue
                if limit is not None:
                    result.keep_first(limit - self._survey.read)
                positions = range(result.stream_start, result.stream_start + result.size)
                self._take(result, [position * lanes + result.worker for position in positions], list(positions))
                if limit is not None and self._survey.read >= limit:
                    break
        if not self._survey.read and not self._survey.causes:
            raise ValueError("there is nothing to scan: the stream is empty")

    def _take(self, summary: Summary, ordinals: Sequence[int], keys: list[Any]) -> None:
        self._survey.add(summary, ordinals)
        for key, positions, failure, members in summary.faults:
            cause = Cause({ordinals[position] for position in positions})
            if failure is not None:
                members = members or range(len(keys))
                worker = summary.worker if self._job.is_stream and self._workers else None
                case = Case(self._job, [keys[m] for m in members], [], Where(failure.stage, worker=worker), SETTLED)
                cause.example = min(cause.ordinals, default=ordinals[members[0]]), diagnose(failure, case).report
                described = {ordinals[members[position]]: sample for position, sample in failure.samples.items()}
                cause.samples = {ordinal: described[ordinal] for ordinal in cause.ordinals & described.keys()}
            self._survey.note_cause(key, cause)
        self._bar.update(summary.size)

    def _look_again(self, orders: dict[int, CloseUp]) -> dict[int, Portrait]:
        portraits = {}
        if orders and not self._survey.cut_short:
            with contextlib.suppress(KeyboardInterrupt):
                for result, ordinal in zip(self._crew.work(orders.values()), orders, strict=True):
                    if isinstance(result, Portrait):
                        portraits[ordinal] = result
        return portraits


def _world_size() -> int:
    return torch.distributed.get_world_size() if current_rank() is not None else 1


def _gathered(survey: Survey) -> Survey:
    """Over gloo, whatever the training backend, and with patience for a rank that has the slow files."""
    group = torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
    surveys: list[Any] = [None] * _world_size()
    torch.distributed.all_gather_object(surveys, survey, group)
    torch.distributed.destroy_process_group(group)
    whole: Survey = surveys[0]
    for other in surveys[1:]:
        whole.merge(other)
    return whole
