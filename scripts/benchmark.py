"""SafeLoader beside DataLoader, in turn in one run. Prints the median of the ratios, and their range."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import workloads
from environment import ROOT
from torch.utils.data import DataLoader

sys.path.insert(0, str(ROOT))
import safeloader

Measure = Callable[[], float]


def seconds(action: Callable[[], Any]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def epoch(cls: Any, dataset: Any, **options: Any) -> float:
    def run() -> None:
        for _ in cls(dataset, **options):
            pass

    return seconds(run)


def ratio(top: Measure, bottom: Measure) -> Measure:
    """Which goes first alternates, so that neither always finds the caches warm."""
    order = [top, bottom]

    def measure() -> float:
        order.reverse()
        results = {side: side() for side in order}
        return results[top] / results[bottom]

    return measure


def speed(dataset: Any, **options: Any) -> Measure:
    return ratio(
        lambda: epoch(DataLoader, dataset, **options), lambda: epoch(safeloader.SafeLoader, dataset, **options)
    )


def cases(folder: Path) -> dict[str, tuple[str, Callable[[], Measure]]]:
    two = {"num_workers": 2, "shuffle": True}
    jpegs = functools.partial(workloads.Jpegs, 1600, folder)
    safe = functools.partial(epoch, safeloader.SafeLoader)
    return {
        "tabular": (
            "speed: tabular, batch 64, 2 workers",
            lambda: speed(workloads.Tabular(128_000), batch_size=64, **two),
        ),
        "tokens": (
            "speed: token dicts of 128, batch 32, 2 workers",
            lambda: speed(workloads.Tokens(48_000), batch_size=32, **two),
        ),
        "detection": (
            "speed: detection, batch 8, 2 workers",
            lambda: speed(workloads.Detection(2400), batch_size=8, collate_fn=workloads.stack_images, **two),
        ),
        "jpeg": ("speed: JPEG decoding, batch 32, 2 workers", lambda: speed(jpegs(), batch_size=32, **two)),
        "no-workers": (
            "speed: tabular, batch 64, no workers",
            lambda: speed(workloads.Tabular(128_000), batch_size=64, shuffle=True),
        ),
        "spawn": (
            "speed: 4 spawned workers, 200,000 paths, short epoch",
            lambda: speed(
                workloads.Paths(200_000),
                batch_size=32,
                sampler=range(512),
                num_workers=4,
                multiprocessing_context="spawn",
            ),
        ),
        "recovery": (
            "time: JPEG epoch with 1% raising / clean epoch",
            lambda: ratio(
                functools.partial(safe, jpegs(with_a_bad_file=True), batch_size=32, on_error="replace", **two),
                functools.partial(safe, jpegs(), batch_size=32, **two),
            ),
        ),
    }


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        known = cases(Path(folder))
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(known)}")
        parser.add_argument("--rounds", type=int, default=5)
        options = parser.parse_args()
        if unknown := set(options.names) - set(known):
            parser.error(f"unknown: {', '.join(sorted(unknown))}")
        print(
            f"torch {torch.__version__}, Python {sys.version.split()[0]}, "
            f"{psutil.cpu_count()} cores, {options.rounds} rounds"
        )
        for name in options.names or known:
            title, prepare = known[name]
            measure = prepare()
            results = [measure() for _ in range(options.rounds)]
            print(
                f"{title:<66}{statistics.median(results):7.2f}  ({min(results):.2f} to {max(results):.2f})", flush=True
            )


if __name__ == "__main__":
    main()
