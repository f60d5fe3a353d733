"""Measurements that the benchmark makes in a fresh process. Prints one number."""

from __future__ import annotations

import gc
import importlib
import math
import sys
import time
import warnings
from typing import Any

import psutil
import torch
import workloads
from environment import ROOT

sys.path.insert(0, str(ROOT))


def memory_with_workers() -> int:
    """Shared pages count once where the system can tell."""
    main = psutil.Process()
    figures = [process.memory_full_info() for process in [main, *main.children()]]
    return sum(getattr(figure, "pss", figure.rss) for figure in figures)


def peak(name: str, dataset: Any, **options: Any) -> float:
    cls = getattr(importlib.import_module("safeloader") if name == "SafeLoader" else torch.utils.data, name)
    loader = cls(dataset, num_workers=2, persistent_workers=True, **options)
    return max(memory_with_workers() for number, _ in enumerate(loader) if number % 25 == 0)


def resident() -> int:
    gc.collect()
    return int(psutil.Process().memory_info().rss)


def measure(what: str, argument: str = "") -> float:
    if what == "peak":
        return peak(argument, workloads.Detection(2400), batch_size=8, collate_fn=workloads.stack_images)
    if what == "large":
        return peak(argument, workloads.Tabular(640_000), batch_size=640)
    began = time.perf_counter()
    safeloader = importlib.import_module("safeloader")
    if what == "import":
        return 1000 * (time.perf_counter() - began)
    if what == "growth":
        loader = safeloader.SafeLoader(workloads.Tabular(3200), 64, num_workers=2)
        sizes = [resident() for epoch in range(101) if list(loader) and epoch in (5, 100)]
        return sizes[1] / sizes[0]
    if what == "scan":
        safeloader.scan(workloads.Counting(int(argument)))
    else:
        options = {"on_error": "skip", "max_failures": math.inf, "num_workers": 2}
        for _ in safeloader.SafeLoader(workloads.HalfBad(2 * int(argument)), 64, **options):
            pass
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(measure(*sys.argv[1:]))
