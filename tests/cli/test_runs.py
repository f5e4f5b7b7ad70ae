import json

import pytest
from typer.testing import CliRunner

from codeagent import ChatAgent
from codeagent.cli.runs import app
from codeagent.testing import ScriptedModel, calls

ESCAPE = "\x1b]0;title\x07[bold]"


@pytest.fixture
def runs(tmp_path):
    def add(a: int, b: int):
        return a + b

    replies = [calls(("add", {"a": 1, "b": 2})), f"3 {ESCAPE}", "30", "hidden"]
    agent = ChatAgent(ScriptedModel(replies), tools=[add], store=tmp_path / "s.db")
    agent.answer(f"Add\n{ESCAPE}", run_id="first")
    fork = agent.fork("first", "2/1/1", result=30).run_id
    agent.answer("Hi", run_id="theirs", scope="acme")

    def invoke(*arguments):
        return CliRunner().invoke(app, arguments, env={"CODEAGENT_STORE": str(tmp_path / "s.db")}, color=True)

    invoke.fork = fork
    return invoke


def test_list(runs):
    header, *rows = runs("list").output.splitlines()
    assert header.startswith("RUN")
    assert [row.split()[0] for row in rows] == [runs.fork, "first"]
    assert [run["run_id"] for run in json.loads(runs("list", "--scope", "acme", "--json").output)] == ["theirs"]


def test_show(runs):
    assert "2/1/1 CallTool\n  > add(a=1, b=2)\n  < 3\n" in runs("show", "first").output
    assert [step["step"] for step in json.loads(runs("show", "first", "--json").output)["steps"]] == ["1", "2/1/1", "3"]


def test_diff(runs):
    assert "- < 3\n+ > add(a=1, b=2)\n+ < 30\n" in runs("diff", "first", runs.fork).output
    assert runs("diff", "first", "first").output == "The runs have the same steps.\n"


def test_stored_text_cannot_steer_the_terminal(runs):
    for arguments in (["list"], ["show", "first"], ["diff", "first", runs.fork]):
        output = runs(*arguments).output
        assert "\x1b" not in output
        assert r"\x1b]0;title\x07[bold]" in output


def test_delete(runs):
    assert [runs("delete", run_id).exit_code for run_id in ("first", "first", "theirs")] == [0, 1, 1]
    assert "no run 'first'" in runs("show", "first").stderr


def test_a_missing_store_is_not_created(runs, tmp_path):
    result = runs("list", "--store", str(tmp_path / "typo.db"))
    assert (result.exit_code, (tmp_path / "typo.db").exists()) == (1, False)
    assert "There is no store at" in result.stderr
