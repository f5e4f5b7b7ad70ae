import os
import subprocess
import sys
from pathlib import Path

import pytest

from codeagent import ChatAgent, ConfigurationError, Limits
from codeagent.testing import RecordedModel, ScriptedModel, calls


@pytest.fixture(autouse=True)
def _not_recording(monkeypatch):
    monkeypatch.delenv("CODEAGENT_RECORD", raising=False)


class Priced(ScriptedModel):
    def cost(self, usage):
        return 0.25


def no_model():
    raise AssertionError("the real model was built")


def test_the_second_run_needs_no_model_and_tools_really_run(tmp_path, driver):
    made = []

    def add(a: int, b: int):
        made.append(a + b)
        return a + b

    def run(model):
        agent = ChatAgent(RecordedModel(tmp_path / "new" / "r.json", model), tools=[add], limits=Limits(dollars=1))
        return driver.run(agent, "Add.")

    live, again = run(Priced([calls(("add", {"a": 1, "b": 2})), "3"], name="real")), run(no_model)
    assert (again.unwrap(), again.model, again.usage.cost, made) == ("3", "scripted:real", 0.5, [3, 3])
    assert (again.messages, again.usage) == (live.messages, live.usage)


def test_replies_are_found_by_request_and_equal_requests_in_turn(tmp_path):
    recording = ChatAgent(RecordedModel(tmp_path / "r.json", ScriptedModel(["1", "2", "3"])))
    assert [recording.answer(text) for text in "aba"] == ["1", "2", "3"]
    replaying = ChatAgent(RecordedModel(tmp_path / "r.json"))
    assert [replaying.answer(text) for text in "baa"] == ["2", "1", "3"]


def test_a_changed_request_fails_until_it_is_recorded_again(tmp_path, monkeypatch):
    def answer(prompt, reply):
        return ChatAgent(RecordedModel(tmp_path / "r.json", ScriptedModel([reply])), prompt=prompt).answer("Hi")

    answer("English.", "Hello.")
    with pytest.raises(ConfigurationError, match="CODEAGENT_RECORD=1"):
        answer("French.", "Salut.")
    monkeypatch.setenv("CODEAGENT_RECORD", "1")
    assert answer("French.", "Salut.") == "Salut."
    assert "Hello." not in (tmp_path / "r.json").read_text()


def test_a_recording_of_format_1_opens_and_another_is_refused(tmp_path):
    old = Path(__file__).parent / "fixtures" / "recording_1.json"
    assert ChatAgent(RecordedModel(old, no_model)).answer("Hi") == "Hello."
    (tmp_path / "r.json").write_text(old.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(ConfigurationError, match="not a recording"):
        RecordedModel(tmp_path / "r.json")


def test_the_pytest_fixture_keeps_a_file_for_each_test(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["codeagent.testing.fixtures"]')
    (tmp_path / "test_it.py").write_text("""
import os, pytest
from codeagent import ChatAgent
from codeagent.testing import ScriptedModel

@pytest.mark.parametrize("word", ["a/b", "A B"])
def test_echo(recorded_model, word):
    assert ChatAgent(recorded_model(ScriptedModel([word + os.environ["NOISE"]]))).answer("Hi") == word
""")
    for noise in ("", "changed"):
        command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"NOISE": noise}, check=True)
    assert len(list((tmp_path / "recordings" / "test_it").iterdir())) == 2
