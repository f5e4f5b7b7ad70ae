import json
import runpy
from pathlib import Path

from tests.support.model_replies import Say
from tests.support.model_server import ModelServer
from tests.support.teams import moves, numbers_after

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed(name, monkeypatch, capsys, *replies):
    with ModelServer(*replies) as server:
        for variable, value in server.env.items():
            monkeypatch.setenv(variable, value)
        runpy.run_path(str(EXAMPLES / name))
    return capsys.readouterr().out


def test_support(monkeypatch, capsys):
    text = printed("team_support.py", monkeypatch, capsys, Say(calls=(("transfer_to_billing", {}),)), "Yes.", "5 days.")
    assert "triage hands over to billing" in text and text.endswith(
        "?\n  billing is thinking\n  billing is done\n5 days.\n"
    )


def test_24(monkeypatch, capsys):
    def propose(request):
        return json.dumps([step for step, _ in moves(numbers_after(request.body["messages"][-1]["content"]))])

    assert printed("tree_24.py", monkeypatch, capsys, propose).endswith("= 24 (left: 24)\n")


def test_checkout(monkeypatch, capsys):
    text = printed("interventions_checkout.py", monkeypatch, capsys, "")
    assert [line.split()[1] for line in text.splitlines()] == ["-", "assist:", "-", "escalate:", "-"]
