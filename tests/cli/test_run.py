import base64
import io
import json
import os
from pathlib import Path

import pytest
from PIL import Image

from tests.support.cli import codeagent, start
from tests.support.images import ImageServer
from tests.support.model_replies import Say
from tests.support.model_server import ModelServer, Status
from tests.support.windows import windows_lacks

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"


@pytest.fixture
def run(monkeypatch):
    def call(*arguments, replies=("Hello",), stdin=""):
        with ImageServer(*replies) as server:
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            ended = codeagent("run", *arguments, stdin=stdin)
        ended.requests = server.requests
        return ended

    return call


def test_chat_with_variables_and_piped_input(run):
    ended = run(EXAMPLES / "support.yaml", "--var", "company=A=B", stdin="Piped", replies=["Hi\x1b[2J"])
    assert (ended.code, ended.out) == (0, "Hi\\x1b[2J\n")
    assert "customers of A=B" in ended.sent and "Piped" in ended.sent


def test_parsed_prints_json(run):
    invoice = {"number": "0042", "seller": "Acme", "total": 12.5}
    assert json.loads(run(EXAMPLES / "invoices.yaml", "text", replies=[json.dumps(invoice)]).out) == invoice


def test_code_reads_files_beside_the_agent(run):
    ended = run(EXAMPLES / "rides.yaml", "Count", "--json", replies=["```python\nresult = len(df) / 1\n```"])
    assert json.loads(ended.out) == 120


def test_proxy(run):
    ended = run(EXAMPLES / "reviews.yaml", '{"review": "It broke"}', replies=['"negative"'])
    assert ended.out == "negative\n" and "I love it" in ended.sent


def test_images_in_and_out(run, tmp_path):
    Image.new("RGB", (8, 8), "red").save(png := io.BytesIO(), "png")
    (tmp_path / "draw.yaml").write_text("version: 1\nkind: image_generation\nimage_model: compatible:d\nwidth: 16")
    drawn = Status(200, {"data": [{"b64_json": base64.b64encode(png.getvalue()).decode()}]})
    assert run(tmp_path / "draw.yaml", "Red", "--folder", tmp_path, replies=["A red square", drawn]).code == 0
    with Image.open(tmp_path / "image.png") as image:
        assert image.size == (16, 1024)
    (tmp_path / "see.yaml").write_text("version: 1\nkind: parsed_image\noutput: int")
    ended = run(tmp_path / "see.yaml", "--image", tmp_path / "image.png", replies=["1"])
    assert ended.out == "1\n" and "data:image/png" in ended.sent


def test_an_image_is_edited(run, tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    Image.new("RGB", (8, 8), "blue").save(png := io.BytesIO(), "png")
    (tmp_path / "edit.yaml").write_text("version: 1\nkind: image_processing\nimage_model: compatible:d")
    edited = Status(200, {"data": [{"b64_json": base64.b64encode(png.getvalue()).decode()}]})
    options = ["--image", tmp_path / "red.png", "--folder", tmp_path]
    assert run(tmp_path / "edit.yaml", "Blue", *options, replies=["Paint it blue", edited]).code == 0
    with Image.open(tmp_path / "image.png") as image:
        assert image.getpixel((0, 0)) == (0, 0, 255)


@pytest.fixture
def risky(tmp_path):
    (tmp_path / "risky.py").write_text("def act() -> str:\n    return 'took effect'")
    (tmp_path / "a.yaml").write_text("version: 1\nkind: chat\ntools: [{function: risky:act, requires_approval: true}]")
    return tmp_path / "a.yaml"


@windows_lacks("a pseudo-terminal")
def test_a_terminal_is_asked_for_each_approval(risky):
    keyboard, terminal = os.openpty()
    act = Say(calls=(("act", {}),))
    with ModelServer(act, act, "Done") as server, start(server, "run", risky, "Go", stdin=terminal) as process:
        for answer in (b"\n", b"y\n"):
            assert process.stderr.readline() + process.stderr.read(18) == "act({})\nAllow this? [y/N] "
            os.write(keyboard, answer)
        assert process.communicate()[0] == "Done\n"
    os.close(keyboard)
    os.close(terminal)
    assert ["took effect" in str(request.body) for request in server.requests] == [False, False, True]


def test_approval_is_denied_without_a_terminal(run, risky):
    ended = run(risky, "Go", replies=[Say(calls=(("act", {}),)), "No"])
    assert "Denied" in ended.err and "not approved" in ended.sent and "took effect" not in ended.sent


@pytest.mark.parametrize(
    ("file", "arguments", "words"),
    [
        ("support", ["Hi"], "company has no value"),
        ("support", ["Hi", "--var", "company"], "company=VALUE"),
        ("invoices", [], "no input"),
        ("invoices", ["Hi", "--image", "a.png"], "--image is for"),
        ("reviews", ["It broke"], "JSON object"),
        ("reviews", ["{}", "--method", "x"], "--method: mood"),
        ("gone", ["Hi"], "cannot be read"),
    ],
)
def test_bad_input_costs_no_call(run, file, arguments, words):
    ended = run(EXAMPLES / f"{file}.yaml", *arguments)
    assert (ended.code, ended.out, ended.requests) == (2, "", []) and words in ended.err


def test_another_address_gets_the_request_but_not_the_backends_key(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "only-for-the-lab")
    (tmp_path / "a.yaml").write_text("version: 1\nkind: chat\nproject: lab.yaml\nmodel: lab:x")
    with ModelServer("Lab") as lab, ModelServer("Other") as other:
        backend = {"provider": "compatible", "base_url": f"{lab.url}/v1", "api_key_env": "LAB_KEY"}
        (tmp_path / "lab.yaml").write_text(json.dumps({"version": 1, "backends": {"lab": backend}}))
        said = [codeagent("run", tmp_path / "a.yaml", "Hi", "--base-url", f"{to.url}/v1").out for to in (lab, other)]
    assert said == ["Lab\n", "Other\n"]
    assert ["only-for-the-lab" in str(server.requests[0].headers) for server in (lab, other)] == [True, False]
