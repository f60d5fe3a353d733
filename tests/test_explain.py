"""Errors in the training step."""

import math
import traceback
import weakref

import numpy as np
import pytest
import torch
from support import Items, codes, finding, read_log, workers

from safeloader import SafeLoader, report_of


def pair(index):
    return {"x": torch.full((2, 3), 0.5), "y": index % 3}


def explained(loader, at=0, error=None):
    with pytest.raises(KeyError if error is None else type(error)) as caught, loader.explain():
        for number, _ in enumerate(loader):
            if number == at:
                raise error or KeyError("in the model")
    report = report_of(caught.value)
    assert "".join(traceback.format_exception(caught.value)).rstrip().endswith(str(report))
    assert (report.kind, report.indices) == ("step", ())
    return report


def test_a_normal_batch_takes_two_lines(mode, tmp_path):
    report = explained(SafeLoader(Items(12, pair), 4, log=tmp_path / "log", **mode), at=1)
    assert str(report).splitlines() == [
        "safeloader: batch 1 looks normal, so this KeyError may be the model's own",
        "  batch   samples 4, 5, 6, 7: batch['x'] float32[4, 2, 3] 0.5; batch['y'] int64[4] 0..2",
    ]
    assert report.batch_indices == (4, 5, 6, 7) and read_log(tmp_path / "log") == [report.to_dict()]


@pytest.mark.parametrize("collate_fn", [None, list])
@pytest.mark.parametrize(
    ("code", "field", "change"),
    [("not-finite", "x", torch.full((2, 3), math.nan)), ("label-outlier", "y", 255), ("label-outlier", "y", -1)],
)
def test_a_suspect_sample(code, field, change, collate_fn):
    loader = SafeLoader(Items(16, pair, odd={13: pair(13) | {field: change}}), 8, collate_fn=collate_fn)
    found = finding(explained(loader, at=1), code)
    assert (found.severity, found.indices) == ("warning", (13,))
    assert found.field == (f"batch[5]['{field}']" if collate_fn else f"batch['{field}']")


def test_an_empty_annotation():
    samples = [(torch.ones(3, 4, 4), {"boxes": torch.ones(index % 4, 4)}) for index in range(1, 5)]
    loader = SafeLoader(samples, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    found = finding(explained(loader), "empty-field")
    assert (found.indices, found.field) == ((3,), "batch[1][3]['boxes']")


def test_suspects_in_the_whole_batch():
    report = explained(SafeLoader([(np.ones(3), np.int32(1))] * 5, 4), at=1)
    assert codes(report) == ["batch", "float64-input", "int32-labels", "batch-of-one"]


class Untouchable(torch.Tensor):
    device = "cuda:0"

    def __iter__(self):
        pytest.exit("a GPU tensor was read")


def test_after_a_cuda_error_no_gpu_tensor_is_read():
    loader = SafeLoader([0, 1], 2, collate_fn=lambda _: torch.full((2, 2), math.nan).as_subclass(Untouchable))
    report = explained(loader, error=RuntimeError("CUDA error: device-side assert triggered"))
    assert codes(report) == ["batch", "cuda-error-is-late"] and "earlier batch" in str(report)
    assert "doctor" in str(explained(loader, error=RuntimeError("CUDA error: no kernel image is available")))


def test_around_the_step_alone():
    loader = SafeLoader(Items(4, pair), 2)
    for _ in loader:
        with pytest.raises(ValueError) as caught, loader.explain():
            raise ValueError
        assert list(report_of(caught.value).batch_indices) == loader.last_indices


def test_what_it_leaves_alone():
    loader = SafeLoader(Items(4, odd={3: OSError()}), 2)
    with pytest.raises(OSError) as own, loader.explain():
        list(loader)
    healthy = SafeLoader(Items(4))
    with pytest.raises(ValueError) as afterwards, healthy.explain():
        list(healthy)
        raise ValueError
    assert report_of(own.value).kind == "sample" and report_of(afterwards.value) is None


def test_a_batch_is_let_go_when_the_next_is_asked_for():
    iterator = iter(SafeLoader(Items(4)))
    first = weakref.ref(next(iterator))
    next(iterator)
    assert first() is None


def large_with_nan(index):
    return {"x": torch.full((100_000,), math.nan)}


def test_a_batch_that_outlives_its_iterator():
    loader = SafeLoader(Items(4, large_with_nan), 2, **workers(1))
    batch = next(iter(loader))
    with pytest.raises(AssertionError) as caught, loader.explain():
        assert batch["x"].isfinite().all()
    assert finding(report_of(caught.value), "not-finite").indices == (0, 1)


def test_a_pair_of_fields_is_not_taken_for_a_batch_of_two():
    samples = [(torch.ones(3), {"boxes": torch.ones(index, 4)}) for index in range(2)]
    loader = SafeLoader(samples, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    assert finding(explained(loader), "empty-field").indices == (0,)


def test_the_label_that_the_loss_refuses_is_found():
    report = explained(SafeLoader([9, 10, 3, 10], 4), error=IndexError("Target 10 is out of bounds."))
    assert finding(report, "label-outlier").indices == (1, 3)
