import json
import threading
from pathlib import Path

import pytest
from PIL import Image

from tests.support.cli import codeagent
from tests.support.model_replies import Say
from tests.support.model_server import Status

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.json").write_text(json.dumps(SCHEMA))
    for n in range(3):
        Path(f"{n}.txt").write_text(f'{{"n": {n}}}')


def echo(request):
    content = request.body["messages"][-1]["content"]
    return content if isinstance(content, str) else '{"n": 99}'


def extract(*arguments, reply=echo, schema="s.json"):
    ended = codeagent("extract", "--schema", schema, *arguments, replies=[reply])
    return ended, [json.loads(line) for line in ended.out.splitlines()]


def test_files_run_at_once_and_keep_their_order():
    together = threading.Barrier(3, timeout=60)
    ended, lines = extract("2.txt", "./0.txt", "1.txt", reply=lambda request: (together.wait(), echo(request))[1])
    assert ended.code == 0
    assert lines == [{"file": file, "value": {"n": int(file[-5])}} for file in ("2.txt", "./0.txt", "1.txt")]


def test_each_failure_is_a_line():
    bad = {"empty.txt": b" ", "latin.txt": b"caf\xe9", "a.pdf": b"%PDF-1.7", "broken.png": b"x", "prose.txt": b"Hi"}
    bad["wide.txt"] = "Hi".encode("utf-16-le")
    for name, data in bad.items():
        Path(name).write_bytes(data)
    Image.new("RGB", (8, 8)).save("photo.JPG")
    ended, lines = extract("gone.txt", *bad, "photo.JPG", "1.txt")
    found = [line["value"]["n"] if "value" in line else line["error"]["code"] for line in lines]
    assert found == [*["INVALID_INPUT"] * 5, "VALIDATION_ERROR", "INVALID_INPUT", 99, 1]
    assert ended.code == 1 and "7 of 9 files" in ended.err


def test_a_failing_provider_has_its_exit_code():
    ended, lines = extract("0.txt", reply=Status(401))
    assert (ended.code, lines[0]["error"]["code"]) == (3, "LLM_AUTHENTICATION_FAILED")


def test_out_is_never_overwritten():
    assert extract("1.txt", "--out", "new/out.jsonl")[1] == []
    ended, _ = extract("2.txt", "--out", "new/out.jsonl")
    assert (ended.code, ended.requests) == (2, [])
    assert json.loads(Path("new/out.jsonl").read_text()) == {"file": "1.txt", "value": {"n": 1}}


def test_a_python_type_and_another_encoding():
    Path("dated.py").write_text("import datetime, pydantic\nclass Dated(pydantic.BaseModel):\n    on: datetime.date")
    Path("a.txt").write_bytes("café".encode("cp1252"))
    ended, lines = extract("a.txt", "--encoding", "cp1252", schema="dated:Dated", reply=Say('{"on": "2025-03-04"}'))
    assert lines[0]["value"] == {"on": "2025-03-04"} and "café" in ended.sent
    assert extract("a.txt", "--encoding", "nope")[0].code == 2


@pytest.mark.parametrize("status", [401, 402])
def test_a_refused_key_or_an_empty_account_stops_it(status):
    ended, lines = extract(*["0.txt"] * 500, "--concurrency", 1, reply=Status(status))
    assert (ended.code, len(lines)) == (3, 1) and "Stopped at 0.txt" in ended.err
    assert len(ended.requests) < 50  # A batch reads a little ahead.
