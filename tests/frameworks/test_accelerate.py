import pytest
from accelerate import Accelerator, skip_first_batches
from planted import BAD, Rows
from support import failure_of, finding, read_log, run_on_two_ranks
from torch.utils.data import DataLoader

from safeloader import install, protect, report_of


def prepared(how, skip=0, fault="raise", **options):
    if how == "install":
        install(**options)
    loader = Accelerator(cpu=True).prepare(DataLoader(Rows(fault), 4))
    loader = skip_first_batches(loader, skip) if skip else loader
    return protect(loader, **options) if how == "protect" else loader


@pytest.mark.parametrize("skip", [0, 2])
@pytest.mark.parametrize("how", ["protect", "install"])
def test_a_bad_sample_raises_or_is_replaced(how, skip):
    assert failure_of(prepared(how, skip), OSError)[1].indices == (BAD,)
    seen = [index for _, indices in prepared(how, skip, on_error="replace") for index in indices.tolist()]
    assert len(seen) == 32 - 4 * skip and set(seen) == set(range(4 * skip, 32)) - {BAD}


def test_explain_covers_what_accelerate_has_read_ahead():
    loader = prepared("protect", fault="nan")
    with pytest.raises(AssertionError) as caught, loader.explain():
        for rows, _ in loader:
            assert rows.isfinite().all()
    report = report_of(caught.value)
    assert "Accelerate has read ahead" in report.summary and finding(report, "not-finite").indices == (BAD,)


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_two_ranks(tmp_path, on_error):
    status, output = run_on_two_ranks(tmp_path, __file__, on_error)
    assert (status == 0) == (on_error == "replace") == (output.count("gathered 32") == 2), output
    assert [report["indices"] for report in read_log(tmp_path / "log.rank1.jsonl")] == [[BAD]]


if __name__ == "__main__":
    import sys

    batches = prepared("protect", on_error=sys.argv[1], log="log.jsonl")
    accelerator = Accelerator(cpu=True)
    try:
        print(f"gathered {sum(len(accelerator.gather_for_metrics(indices)) for _, indices in batches)}\n", end="")
    finally:
        accelerator.end_training()  # joins gloo's threads: one that wants the GIL while Python exits hangs or aborts it
