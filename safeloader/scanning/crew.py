"""A scan's workers: SafeLoader's own, with the surveyor as their fetcher."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import iterate
from .._torch.loaders import restart, shut_down
from ..delivery.history import History
from ..errors import SafeLoaderError, report_of
from ..job import Job
from ..report import Report
from .surveyor import Surveyor


class _Orders:
    def __init__(self) -> None:
        self.orders: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.orders)


class Crew:
    """The workers stay from round to round."""

    def __init__(self, job: Job, num_workers: int, stream_batch: int) -> None:
        self._sampler = _Orders()
        arguments: dict[str, Any] = {"batch_size": stream_batch} if job.is_stream else {"batch_sampler": self._sampler}
        if num_workers:
            context = job.context if job.context is not torch.multiprocessing else None
            arguments.update(multiprocessing_context=context, persistent_workers=True, prefetch_factor=4)
        self._loader = DataLoader(
            job.dataset,
            num_workers=num_workers,
            collate_fn=job.collate_fn,
            worker_init_fn=job.worker_init_fn,
            generator=torch.Generator().manual_seed(0),
            **arguments,
        )
        self.job = Job.of(self._loader, job.options)._replace(fetcher=Surveyor)
        self._iterator: Any = None

    def work(self, orders: Iterable[Any] = ()) -> Iterator[Any]:
        """A result for each order, in order. Where the worker died or hung, it is the report of that."""
        self._sampler.orders = orders
        if self._iterator is None or not self.job.num_workers:
            self._iterator = iterate.make_iterator(self._loader, self.job, History())
        else:
            restart(self._iterator, self._loader)
        while True:
            try:
                result = next(self._iterator)
            except StopIteration:
                return
            except SafeLoaderError as error:
                result = report_of(error)
                if not _is_a_death_at_work(result):
                    raise
            yield result

    def close(self) -> None:
        if self._iterator is not None and self.job.num_workers:
            shut_down(self._iterator)
        self._iterator = None


def _is_a_death_at_work(report: Report | None) -> bool:
    return report is not None and report.kind in ("crash", "stall") and report.where.stage != "worker_init_fn"
