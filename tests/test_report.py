"""Reports as text, as JSON and in the log."""

import dataclasses
import json
import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Items, failure_of, read_log, report_for, run_epoch
from torch.utils.data import Subset

from safeloader import Report, SafeLoader, SafeLoaderWarning
from safeloader.report.sanitize import clean, is_secret_name, mask

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.jsonl"


def image(index):
    return {"image": torch.zeros(4 if index == 21 else 3, 8, 8)}


def test_the_whole_text_of_a_report():
    report = report_for(Subset(Items(40, make=image), range(10, 40)), batch_size=8)
    assert re.sub(r"py:\d+", "py:N", re.sub(" {2,}", "  ", str(report))).splitlines() == [
        "safeloader: sample 11 does not fit the rest of its batch",
        "  where  collate_fn, batch 1 of epoch 0",
        "  sample  dataset[11] is Subset -> Items[21]",
        "  field  sample['image']: the shapes differ",
        "  float32[4, 8, 8]  1 sample  11",
        "  float32[3, 8, 8]  7 samples  8, 9, 10, ...",
        "  replay  reproduced on a second run",
        "  sample 11  sample 8",
        "  image (test_report.py:N)  float32[4, 8, 8]  float32[3, 8, 8]  <- first difference",
        "  __getitem__ (support.py:N)  float32[4, 8, 8]  float32[3, 8, 8]",
        '  help  four channels suggest an RGBA or CMYK image; `.convert("RGB")` after opening gives three, '
        'as does mode="RGB"',
        "  in read_image, or IMREAD_COLOR in OpenCV",
    ]


def test_a_report_is_frozen_picklable_and_reads_back_from_json():
    report = report_for(Items(32, make=image), batch_size=8)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    keys = "format kind summary ok indices batch_indices replay error where samples trace findings source rerun"
    assert list(data) == keys.split() and data["ok"] is False
    assert list(data["findings"][0]) == ["code", "severity", "message", "field", "indices", "help"]
    assert Report.from_dict(data) == report == pickle.loads(pickle.dumps(report))
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.kind = "other"


def test_every_released_format_opens_whole():
    for data in read_log(FORMAT_1):
        report = Report.from_dict(data)
        assert report.to_dict() == data and report.summary in str(report)


@pytest.mark.parametrize("data", [[], {}, {"format": 99}, {"format": 1, "kind": "sample"}])
def test_anything_else_is_a_value_error(data):
    with pytest.raises(ValueError, match="report"):
        Report.from_dict(data)


class Refusing:
    def __getitem__(self, key):
        raise KeyError("no")


@pytest.mark.parametrize(
    ("key", "stored"),
    [(np.int64(3), 3), (torch.tensor(3), 3), ("a", "a"), ((1, "b"), "(1, 'b')"), (float("nan"), "nan"), (b"k", "b'k'")],
)
def test_indices_in_json(key, stored):
    data = report_for(Refusing(), KeyError, sampler=[key]).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False))["indices"] == [stored]


class Remote:
    def __init__(self):
        self.options = {"api_key": "k-8f3a9c11"}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        password, title = "hunter" + "2!x", "\x1b[2J\r\u202egone\nfake line"
        url = "https://ann:" + "s3cr3t@example.invalid/a.jpg?X-Amz-Signature=" + "abc123"
        header = "Key " + self.options["api_key"]
        raise OSError(f"{url} refused {password} {header} {title}")


def test_credentials_are_masked_and_control_characters_escaped(tmp_path):
    report = report_for(Remote(), log=tmp_path / "log.jsonl")
    for output in (str(report), repr(report), (tmp_path / "log.jsonl").read_text(), str(report.error)):
        assert not re.search("hunter2!x|ann:s3cr3t|=abc123|k-8f3a9c11", output)
    assert str(report).isascii() and all(line.isprintable() for line in str(report).split("\n"))
    assert "example.invalid" in str(report) and "\nfake line" not in str(report)


def test_only_credentials_are_masked():
    assert all(map(is_secret_name, ["password", "db_pass", "hfToken", "AWS_SECRET_ACCESS_KEY", "api_key", "auth"]))
    assert not any(map(is_secret_name, ["tokens", "tokenizer", "pad_token", "author", "key", "token_path", "passage"]))
    assert clean("https://example.invalid:80/a?size=3") == "https://example.invalid:80/a?size=3"


def test_the_log_comes_from_the_option_or_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFELOADER_LOG", str(tmp_path / "default.jsonl"))
    dataset = Items(2, odd={1: ValueError()})
    reports = [report_for(dataset, log=log) for log in (None, False, tmp_path / "new" / "own.jsonl")]
    assert read_log(tmp_path / "default.jsonl") == [reports[0].to_dict()]
    assert read_log(tmp_path / "new" / "own.jsonl") == [reports[2].to_dict()]


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    (tmp_path / "log").write_text('{"format": 1, "ki')
    report = report_for(Items(1, odd={0: ValueError()}), log=tmp_path / "log")
    assert json.loads((tmp_path / "log").read_text().splitlines()[1]) == report.to_dict()


def test_a_log_that_cannot_be_written_warns_once(tmp_path):
    dataset = Items(8, odd={1: ValueError(), 5: ValueError()})
    batches, warned = run_epoch(SafeLoader(dataset, batch_size=4, log=tmp_path, on_error="skip"))
    assert len(batches) == 2 and sum("cannot write the log" in text for text in warned) == 1
    with pytest.warns(SafeLoaderWarning, match="cannot write"):
        failure_of(SafeLoader(dataset, log=tmp_path), ValueError)


def look_up(index):
    token = "zebras"
    return {}[token]


def test_a_tokenizers_own_tokens_are_no_credentials():
    text = "pad_token='[PAD]', eos_token='</s>'"
    assert mask(text) == text and "hunter2" not in mask("access_token='hunter2'")


def test_a_word_called_token_is_no_credential():
    assert "token = 'zebras'" in str(report_for(Items(1, make=look_up), KeyError))
    assert clean("postgresql://bob:" + "a/b9@db/x") == "postgresql://bob:***@db/x"


SECRET = "sw0rd" + "fish"
COMMANDS = [
    "tool --password {}",
    "tool --db-password={} x",
    "tool --token {}",
    "tool --token={}",
    "tool -api-key {}",
    "tool --aws-secret-access-key {}",
    "tool --password 'a {} b'",
    "tool '--password=a {} b'",
    "curl -u bob:{} x",
    "curl -ubob:{} x",
    "curl --user=bob@example.invalid:{}",
    "curl -H 'Authorization: {}'",
    'curl -H "Authorization: AWS4 key={}"',
    "curl -H 'X-Api-Key: {}'",
    "curl -H PRIVATE-TOKEN:{}",
    "curl '--header=Cookie: a=1; id={}'",
    "env KEY={} tool",
    "env PGPASSWORD='{} x' psql",
    "docker run -e HF_TOKEN={} image",
    "docker run --env=SERVICE_KEY={} image",
    "sh -c 'tool --quiet --password {}'",
    "mysql -u root -p{}",
    "sshpass -p {} ssh host",
    "redis-cli -a {} get x",
]


@pytest.mark.parametrize("form", [str, shlex.split, lambda line: tuple(map(str.encode, shlex.split(line)))])
def test_credentials_in_a_command_are_masked(form):
    for command in COMMANDS:
        for error in (subprocess.CalledProcessError(1, ""), subprocess.TimeoutExpired("", 1)):
            error.cmd = form(command.format(SECRET))
            shown = clean(str(error), 500)
            assert SECRET not in shown and command.split()[0] in shown and clean(shown, 500) == shown, shown


@pytest.mark.parametrize(
    "command",
    [
        "ffmpeg -i a-b.mp4 -ss 00:01 -f null -",
        "tool --password-file a.txt --no-auth b --token-limit 5 --max-tokens 9 --pad-token x --key images/a.jpg",
        "docker run -u 1000:1000 -p 80:80 -e MODE=fast image",
        "python -u C:/jobs/a.py --password --verbose",
        "curl -H 'Content-Type: text/plain'",
    ],
)
def test_the_rest_of_a_command_is_left_alone(command):
    for shown in (command, str(shlex.split(command))):
        assert clean(shown) == shown


def run_a_command(index):
    word = SECRET
    try:
        subprocess.run([sys.executable, "-S", "-c", "1 / 0", "--password", word], check=True, capture_output=True)
    except subprocess.CalledProcessError as error:
        raise OSError(f"{word} was refused") from error


def test_a_failed_commands_credentials_are_hidden_wherever_they_turn_up(tmp_path, mode):
    report = report_for(Items(1, make=run_a_command), OSError, log=tmp_path / "log", **mode)
    assert "word = '***'" in str(report) and "'--password', '***'" in report.error.traceback
    assert SECRET not in str(report) + (tmp_path / "log").read_text()
