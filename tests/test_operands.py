"""What the failing expression shows: a failed check, a number below 0, an index past the end; also in collate_fn."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import Items, report_for
from test_leads import loads, told
from torch.utils.data import IterableDataset

SHORTEST = 8


def checked(test, make=lambda index: np.zeros(4 if index == 5 else 10)):
    return Items(12, lambda index: test(make(index)))


def too_short(wave):
    if len(wave) < SHORTEST:
        raise ValueError


def within(wave):
    if not 6 <= wave.shape[0] <= 20:
        raise ValueError


def both(wave):
    if wave.ndim != 1 or SHORTEST > len(wave):  # noqa: SIM300
        raise ValueError


def grey(image):
    if image.mode != "L":
        raise ValueError


def known(kind):
    if kind == "cat":
        return 0
    if kind in ("dog", "wolf"):
        return 1
    raise NotImplementedError


def chained(kind):
    if kind == "cat":
        label = 0
    elif kind == "dog":
        label = 1
    else:
        raise NotImplementedError
    return label


def alike(pair):
    image, mask = pair
    if image.shape[:2] != mask.shape:
        raise ValueError


def in_range(values):
    if (values > 1).any():
        raise ValueError


@pytest.mark.parametrize(
    ("dataset", "says"),
    [
        (checked(too_short), "`len(wave) >= SHORTEST`, where `len(wave)` is 4 and `SHORTEST` is 8"),
        (checked(too_short), "pad it, or lower `SHORTEST`, or leave such samples out"),
        (checked(within), "`wave.shape[0] >= 6`"),
        (checked(both), "`len(wave) >= SHORTEST`"),
        (checked(grey, lambda _: Image.new("LA", (2, 2))), "call .convert('L')"),
        (
            checked(known, lambda n: "Cat" if n == 5 else "dog"),
            "`kind in ('cat', 'dog', 'wolf')`, where `kind` is 'Cat'",
        ),
        (checked(chained, lambda _: "cow"), "`kind in ('cat', 'dog')`"),
        (checked(alike, lambda n: (np.zeros((9, 9, 3)), np.zeros((9, 9 + (n == 5))))), "one to the other's size"),
        (checked(in_range, lambda _: np.array([0.0, 255.0])), "scale it"),
    ],
)
def test_the_comparison_that_failed(dataset, says):
    assert says in report_for(dataset, batch_size=4, collate_fn=len).findings[0].help


def test_a_check_in_a_stream_runs_none_of_the_users_code():
    calls = []

    def measure(wave):
        calls.append(wave)
        return len(wave)

    def measured(wave):
        if measure(wave) < SHORTEST:
            raise ValueError

    class Waves(IterableDataset):
        def __init__(self, test):
            self.test = test

        def __iter__(self):
            yield self.test(np.zeros(4))

    assert "lower `SHORTEST`" in str(report_for(Waves(too_short)))
    assert "the check" not in str(report_for(Waves(measured))) and len(calls) == 1


def test_a_raise_that_its_test_did_not_cause():
    def read(index):
        if index < 100:
            try:
                int("x")
            except ValueError:
                raise KeyError from None

    assert "the check" not in told(read)[1]


def test_the_subtraction_that_goes_below_zero(mode):
    def padded(wave, missing):
        half = missing // 2
        return np.pad(wave, (half, missing - half))

    def load(index, longest=20):
        wave = np.zeros(16 if index == 5 else 10)[:longest]
        return padded(wave, 12 - len(wave))

    help = told(load, **mode, pickler="cloudpickle")[0].findings[0].help
    assert "`12 - len(wave)`" in help and "is 12 - 16" in help and loads(lambda index: load(index, 12))


def test_an_item_that_a_short_list_lacks():
    def label(index):
        parts = ("a 1" if index == 5 else "a,1").split(",")
        return parts[1]

    assert "takes item 1, but `parts` has only 1 item" in told(label)[1]


def test_a_value_that_a_list_lacks():
    classes = ["cat", "dog"]
    assert (
        "'cow', which `classes`" in told(lambda n: [classes.index(it) for it in ["dog", "cat" if n != 5 else "cow"]])[1]
    )


def test_a_conversion_for_an_assignment():
    def masked(index):
        total, part = np.zeros((6, 9)), np.zeros((6, 9, 1))
        total += part
        return total

    assert "`part.squeeze(-1)`" in told(masked)[1]


def test_a_file_that_only_its_reader_refuses(tmp_path):
    for index in range(12):
        torch.save(torch.zeros(4), tmp_path / f"{index}.pt")
    (tmp_path / "5.pt").write_bytes((tmp_path / "5.pt").read_bytes().replace(b"/data/0", b"/data/7"))

    def load(index):
        path = tmp_path / f"{index}.pt"
        return torch.load(path, weights_only=True)

    assert "takes the files of healthy samples, and not" in told(load)[0].findings[0].help


def test_a_missing_file_that_only_the_readers_message_names():
    def read(name):
        raise RuntimeError(f"Error opening {name!r}")

    assert "there is no folder no such" in told(lambda index: read(f"no such/{index}.wav"))[1]


def test_an_axis_that_collate_fn_misses_is_no_swap_of_fields(mode):
    def collate(samples):
        return [it[0].size(1) for it in samples]

    text = told(lambda _: (torch.zeros(5), torch.zeros(1, 9)), collate_fn=collate, **mode, pickler="cloudpickle")[1]
    assert "`it[0]` is float32[5]" in text and "swapped" not in text


def test_a_key_that_collate_fn_lacks_is_no_matter_of_length():
    spans = {(0, 1): 0}

    def collate(samples):
        return [spans[start, end] for sample in samples for start, end in sample]

    report, text = told(lambda n: [(0, 1), (2, 3)] if n == 5 else [(0, 1)], collate_fn=collate)
    assert report.indices == (5,) and "and not (2, 3)" in text and "lengths differ" not in text


def test_a_none_that_collate_fn_makes():
    def collate(samples):
        ordered = samples.sort()
        return ordered[0]

    assert "works in place" in told(float, collate_fn=collate)[1]
