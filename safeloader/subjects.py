"""What the checking tools accept: a loader, or a bare dataset."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from . import iterate
from .job import Job
from .options import Options
from .report.sanitize import clean


def is_dataset(value: Any) -> bool:
    if isinstance(value, str | bytes | type):
        return False
    return isinstance(value, IterableDataset) or (
        hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    )


def job_for(dataset_or_loader: Any) -> Job:
    """A bare dataset's samples are not collated: nothing says that they should fit together."""
    if isinstance(dataset_or_loader, DataLoader):
        loader = vars(dataset_or_loader).get("base_dataloader", dataset_or_loader)  # Accelerate's wrappers
        return Job.of(loader, iterate.options_of(loader, iterate.installed_options))
    if not is_dataset(dataset_or_loader):
        raise TypeError(f"expected a dataset or a DataLoader, not {clean(type(dataset_or_loader).__name__)}")
    return Job.of(DataLoader(dataset_or_loader, collate_fn=list), Options())
