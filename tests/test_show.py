"""`safeloader show`."""

import json

import pytest
from support import Items, run_epoch

from safeloader import SafeLoader
from safeloader.cli import main


@pytest.fixture
def log(tmp_path):
    odd = {1: OSError("a"), 5: OSError("b"), 6: KeyError("\x1b[2J")}
    run_epoch(SafeLoader(Items(8, odd=odd), 4, on_error="skip", log=tmp_path / "log.jsonl"))
    return tmp_path / "log.jsonl"


def test_it_groups_by_cause_across_ranks(log, capsys):
    first, *rest = log.read_text().splitlines(keepends=True)
    log.with_name("run.rank0.jsonl").write_text(first)
    log.with_name("run.rank1.jsonl").write_text("".join(rest))
    assert main(["show", str(log.with_name("run.jsonl"))]) == 1
    output = capsys.readouterr().out
    assert "3 reports in 2 logs, 3 bad samples" in output and "2 samples fail with OSError" in output
    assert "indices: 1, 5" in output and "\x1b" not in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_a_torn_line_a_bom_and_crlf(log, capsys, encoding):
    log.write_bytes((log.read_text() + '\n{"format": 1, "kin').replace("\n", "\r\n").encode(encoding))
    assert main(["show", "--indices", str(log)]) == 1
    printed = capsys.readouterr()
    assert printed.out.split() == ["1", "5", "6"] and "line 5" in printed.err


@pytest.mark.parametrize(("text", "status"), [("", 0), ("epoch,loss\n", 2), (json.dumps({"format": 99}), 2), (None, 2)])
def test_other_files(tmp_path, capsys, text, status):
    if text is not None:
        (tmp_path / "file").write_text(text)
    assert main(["show", str(tmp_path / "file")]) == status
    assert len(capsys.readouterr().err.splitlines()) == status // 2
