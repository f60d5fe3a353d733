"""What the main process knows about the batch that failed, and the words for its samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..evidence.failure import describe_sample
from ..evidence.misfit import Record
from ..evidence.worker_state import Sighting
from ..job import Job
from ..report import Finding, Sample, Where
from ..report.indices import LISTED_IN_FULL, show_indices


class Case(NamedTuple):
    job: Job
    keys: list[Any]  # for each position in the evidence: the dataset index, or the position in the stream
    batch: list[Any]  # as the sampler gave it
    where: Where
    record: Record = Record()
    known_good: Sequence[Any] = ()  # from an earlier batch
    pin: Callable[[Any], Any] | None = None
    codec: Any = None

    def indices(self, positions: Iterable[int]) -> tuple[Any, ...]:
        return () if self.job.is_stream else tuple(self.keys[position] for position in positions)

    def listing(self, positions: Iterable[int], limit: int = LISTED_IN_FULL) -> str:
        return show_indices([self.keys[position] for position in positions], limit)

    def name(self, positions: Sequence[int]) -> str:
        if not self.job.is_stream:
            if len(positions) > LISTED_IN_FULL:
                return f"{len(positions)} samples ({self.listing(positions)})"
            return f"sample{'s' * (len(positions) > 1)} {self.listing(positions)}"
        stream = "the stream" if self.where.worker is None else f"worker {self.where.worker}'s stream"
        plural = "s" * (len(positions) > 1)
        return f"the item{plural} at position{plural} {self.listing(positions)} of {stream}"

    def holding(self, seen: Sighting) -> tuple[Case, list[int]]:
        """The case with the position of the sample that a worker has in hand, if it has one."""
        if seen.sample is None or seen.is_between_batches:
            return self, []
        if self.job.is_stream:
            return self._replace(keys=[seen.stream_start + seen.sample]), [0]
        return self, [seen.sample] if seen.sample < len(self.keys) else []

    def describe(self, position: int) -> Sample:
        key = self.keys[position]
        return Sample(None, position=key) if self.job.is_stream else describe_sample(self.job.dataset, key)


class Verdict(NamedTuple):
    """What a rule concludes."""

    kind: str
    summary: str
    findings: Sequence[Finding]
    blamed: Sequence[int] = ()  # positions

    @classmethod
    def single(cls, kind: str, finding: Finding, blamed: Sequence[int] = ()) -> Verdict:
        return cls(kind, finding.message.partition("\n")[0], [finding], blamed)


def verb(positions: Sequence[int], one: str, many: str) -> str:
    return one if len(positions) == 1 else many
