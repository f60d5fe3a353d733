"""Everything that was seen at one failure. It is gathered where the failure happens, and travels."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..report import Error, File, Sample
from ..report.indices import plain_index
from . import exceptions
from .deadline import Overdue
from .files import files_among
from .frames import Frame, describe_frames, live_frames, telling_frames
from .global_values import Global, globals_read
from .misfit import Misfit, Record
from .origin import locate
from .overrun import Overrun
from .random_state import RandomState
from .secrets import Secrets
from .shortage import Shortage, shortage_behind
from .shrink import Shrunk
from .site import Site, site_of
from .tables import files_in_tables
from .unpicklable import Unpicklable
from .values import Value, fields_of

LOADING = ("__getitem__", "__getitems__", "__iter__", "validate")
NOT_LOADED = object()


@dataclass
class Failure:
    stage: str
    site: Site
    error: Error
    live: BaseException | None  # in the process that raised it
    packed: exceptions.PackedException | None = None  # in any other
    may_be_flaky: bool = False  # an error from storage or the network
    frames: tuple[Frame, ...] = ()
    globals: tuple[Global, ...] = ()
    files: tuple[File, ...] = ()
    shortage: Shortage | None = None
    random_state: RandomState | None = None  # at the start of the batch
    seconds: float = 0.0  # from the start of the batch
    stream_start: int | None = None  # the stream position of the batch's first sample
    # Positions are those in the batch.
    raised: tuple[int, ...] = ()
    loaded: int = 0
    samples: dict[int, Sample] = field(default_factory=dict)
    misfits: tuple[Misfit, ...] = ()
    shrunk: Shrunk | None = None
    unpicklable: tuple[Unpicklable, ...] = ()
    part: tuple[str, Value] | None = None  # the field of the batch that cannot be pinned
    overrun: Overrun | None = None
    shared_files: tuple[str, ...] = ()  # without other workers on these, the batch loads
    stream_fate: str | None = None  # why a stream cannot go on: dead or endless
    mishap: str | None = None  # a fault in gathering all this
    is_safe_to_repeat: bool = True  # False once a second run has hung or crashed

    @classmethod
    def of(cls, error: BaseException, stage: str, forewarn: Callable[[Failure], None] | None = None) -> Failure:
        """What any exception shows by itself. `forewarn` gets the bare error, before any value or file is looked at."""
        secrets = Secrets()
        failure = cls(stage, Site(type(error).__name__), Error(type(error).__name__, "", ""), error)
        failure.may_be_flaky = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        with failure.gathering():
            frames = telling_frames(live_frames(error))
            for frame, _ in frames[-10:]:
                secrets.learn_from(frame)
            failure.site = site_of(error)
            if forewarn is not None:
                forewarn(replace(failure, error=exceptions.record(error, secrets)))
            failure.shortage = shortage_behind(error)
            failure.frames = describe_frames(frames, secrets)
            failure.globals = globals_read(frames)
            variables = (item for frame, _ in reversed(frames[-10:]) for item in list(frame.f_locals.items()))
            failure.files = files_among(variables, error)
        failure.error = exceptions.record(error, secrets)
        return failure

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Evidence is read from the user's objects, which can raise anything. That must not hide the error."""
        try:
            yield
        except Overdue as mishap:
            self.mishap, self.is_safe_to_repeat = str(mishap), False
        except (Exception, SystemExit) as mishap:
            self.mishap = "".join(traceback.format_exception(mishap, limit=-2, chain=False))

    @property
    def used_cuda_after_fork(self) -> bool:
        return "re-initialize CUDA in forked" in self.error.message or (
            "CUDA error: initialization error" in self.error.message
        )

    def culprits(self, record: Record) -> tuple[int, ...]:
        """The positions that the evidence singles out."""
        if self.shortage or self.overrun or self.shared_files or self.used_cuda_after_fork:
            return ()
        found = {*self.raised, *(position for misfit in self.misfits for position in misfit.culprits(record))}
        return tuple(sorted(found))


def describe_sample(
    dataset: Any, index: Any, sample: Any = NOT_LOADED, files: tuple[File, ...] = (), error: BaseException | None = None
) -> Sample:
    origin = locate(dataset, index)
    return Sample(
        index=plain_index(index),
        inner_index=origin.index,
        origin=origin.text,
        files=files or files_in_tables(origin, error),
        fields=() if sample is NOT_LOADED else fields_of(sample),
    )
