"""Kill workers at random moments. Fails on a hang, a leak, or a sample that is not accounted for."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import math
import os
import random
import sys
import threading
import time
import warnings
from collections import Counter
from typing import Any

import psutil
import torch
from environment import ROOT
from torch.utils.data import Dataset

sys.path.insert(0, str(ROOT))
from safeloader import SafeLoader, SafeLoaderError, report_of

SECONDS_FOR_AN_EPOCH = 300


class Numbers(Dataset[Any]):
    """Batches with an inline part and a shared-memory part, so that kills land in every stage."""

    def __len__(self) -> int:
        return 1200

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.0003)
        return index, torch.full((7000,), float(index)), torch.full((12_000,), float(index))


class Killer(threading.Thread):
    def __init__(self, iterator: Any, chance: random.Random, pause: float) -> None:
        super().__init__()
        self._workers, self._chance, self._pause = iterator._workers, chance, pause
        self.done = threading.Event()
        self.killed: set[int] = set()

    def run(self) -> None:
        while not self.done.wait(self._chance.uniform(0, self._pause)):
            worker = self._chance.choice(self._workers)
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(worker.pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    self.killed.add(worker.pid)


def one_epoch(mode: str, start_method: str | None, chance: random.Random, pause: float) -> int:
    """Returns the number of kills."""
    options: dict[str, Any] = {"on_error": mode, "persistent_workers": chance.random() < 0.5}
    loader = SafeLoader(
        Numbers(), 8, num_workers=2, multiprocessing_context=start_method, max_failures=math.inf, **options
    )
    iterator = iter(loader)
    killer = Killer(iterator, chance, pause)
    killer.start()
    delivered: list[int] = []
    lost: list[int] = []
    try:
        while len(delivered) + len(lost) < len(Numbers()) or mode != "raise":
            try:
                indices, small, large = next(iterator)
            except SafeLoaderError as error:
                report = report_of(error)
                check(mode == "raise" and report is not None and not report.indices, f"unexpected: {report}")
                done = len(delivered) + len(lost)
                lost += range(done, done + 8)
            except StopIteration:
                break
            else:
                check(
                    bool((small == indices[:, None]).all() and (large == indices[:, None]).all()), "a batch is corrupt"
                )
                delivered += indices.tolist()
    finally:
        killer.done.set()
        killer.join()
    lost += [index for report in loader.failures for index in report.indices]
    check(delivered == sorted(delivered), "out of order")
    check(Counter(delivered + lost) == Counter(range(len(Numbers()))), "a sample was lost or repeated")
    return len(killer.killed)


def check(holds: bool, complaint: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {complaint}")


def holdings() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    helpers = ("resource_tracker", "forkserver")
    children = [child for child in process.children() if not any(name in " ".join(child.cmdline()) for name in helpers)]
    count_descriptors = getattr(process, "num_fds", None) or getattr(process, "num_handles")  # noqa: B009
    return {
        "processes": len(children),
        "threads": threading.active_count(),
        "descriptors": count_descriptors(),
        "shared memory files": len(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500, help="for each of on_error='raise' and 'skip'")
    parser.add_argument("--start-method")
    parser.add_argument("--pause", type=float, default=0.15, help="the most seconds between kills")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chance = random.Random(options.seed)
    one_epoch("skip", options.start_method, chance, 1000.0)  # what is set up once is no leak
    before = holdings()
    for mode in ("raise", "skip"):
        kills = epochs = 0
        while kills < options.kills:
            faulthandler.dump_traceback_later(SECONDS_FOR_AN_EPOCH, exit=True)
            kills += one_epoch(mode, options.start_method, chance, options.pause)
            epochs += 1
        faulthandler.cancel_dump_traceback_later()
        after = holdings()
        check(all(after[name] <= before[name] for name in before), f"a leak: {before} became {after}")
        print(f"on_error={mode!r}: {kills} kills in {epochs} epochs; every sample accounted for, nothing left behind")


if __name__ == "__main__":
    main()
