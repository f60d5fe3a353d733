"""A spawned worker imports this module afresh, so it lacks what a test sets here, as it would under a guard."""

import os
import time

import pytest
from support import codes, failure_of, workers
from torch.utils.data import get_worker_info

from safeloader import SafeLoader

SCALE, CLASSES, FOLDER, CONFIG = None, 2, "absent", {"crop": {"size": None}}
READS, CACHE, STARTED = 0, {}, time.time()


def in_a_worker(error):
    if get_worker_info() is not None:
        raise error


class Cases:
    """Each sample is the name of a method, so that one worker serves for all."""

    factor = None

    def __getitem__(self, name):
        return getattr(self, name)()

    def unset(self):
        return 2 * SCALE

    def too_small(self):
        return range(CLASSES)[5]

    def folder(self):
        return os.listdir(FOLDER)

    def item(self):
        return 2 * CONFIG["crop"]["size"]

    def key(self):
        return CONFIG["seed"]

    def class_attribute(self):
        return 2 * self.factor

    def counter(self):
        global READS
        READS += 1
        in_a_worker(ValueError("once"))

    def cache(self):
        CACHE["key"] = 1
        in_a_worker(ValueError("once"))

    def flaky_storage(self):
        in_a_worker(OSError(5, f"after {STARTED < 0} and {CLASSES}"))


@pytest.fixture(autouse=True)
def set_in_this_process_alone(monkeypatch, tmp_path):
    config = {"crop": {"size": 4}, "seed": 1}
    for name, value in {"SCALE": 3, "CLASSES": 10, "FOLDER": str(tmp_path), "CONFIG": config}.items():
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setattr(Cases, "factor", 5)


def reports_on(names, **options):
    iterator = iter(SafeLoader(Cases(), sampler=names, collate_fn=list, **workers(1, "spawn"), **options))
    return {name: failure_of(iterator)[1] for name in names}


def test_a_global_is_blamed_only_where_it_can_explain_the_failure():
    fields = {
        "unset": "SCALE",
        "too_small": "CLASSES",
        "folder": "FOLDER",
        "item": "CONFIG['crop']['size']",
        "key": "CONFIG['seed']",
        "class_attribute": "Cases.factor",
    }
    reports = reports_on([*fields, "counter", "cache", "flaky_storage"])
    assert "CONFIG['seed'] is undefined in the worker, but 1" in reports["key"].summary
    for name, report in reports.items():
        assert f"{name}' raised" in report.summary
        if name in fields:
            first = report.findings[0]
            assert (report.indices, first.code, first.field) == ((), "global-not-in-worker", fields[name])
        else:
            assert report.indices == (name,) and "global-not-in-worker" not in codes(report), str(report)


def test_without_a_replay_only_a_missing_value_is_blamed():
    reports = reports_on(["unset", "too_small"], replay=False)
    assert "SCALE is None in the worker, but 3" in reports["unset"].summary
    assert reports["too_small"].indices == ("too_small",)
