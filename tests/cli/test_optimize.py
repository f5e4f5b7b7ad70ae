import json
from pathlib import Path

import pytest

from tests.support.cli import codeagent

CASES = [{"input": f"{word} {number}", "expect": word} for number, word in enumerate(["card", "refund"] * 6)]
AGENT = """
from codeagent import ChatAgent
from codeagent.testing import ScriptedModel

def copies_the_last_example(request):
    return request.messages[-2].text if len(request.messages) > 1 else "no idea"

bank = ChatAgent(ScriptedModel(copies_the_last_example))

def length(answer, expected):
    return {"long": len(answer) > 3, "same": answer == expected}, "Try harder."
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, CASES)))
    Path("bank.yaml").write_text("version: 1\nkind: chat\n")
    Path("bank.py").write_text(AGENT)


def test_a_tuning_is_saved_and_an_agent_file_uses_it():
    ended = codeagent("optimize", "bank.py:bank", "cases.jsonl")
    assert (ended.code, "0% before, 100% after" in ended.out, "Held-out cases" in ended.err) == (0, True, True)
    saved = Path("bank.tuning.json").read_text()
    unused = codeagent("optimize", "bank.yaml", "cases.jsonl", replies=["card"])
    assert (unused.code, unused.requests, "--out" in unused.err) == (2, [], True)
    Path("bank.yaml").write_text("version: 1\nkind: chat\ntuning: bank.tuning.json\n")
    again = codeagent("optimize", "bank.yaml", "cases.jsonl", "--nearest", 2, replies=["no"])
    assert (again.code, "Nothing was better" in again.out, Path("bank.tuning.json").read_text()) == (0, True, saved)
    assert len(again.requests) == 8


def test_the_budget_and_resuming():
    command = ("optimize", "bank.py:bank", "cases.jsonl", "--max-calls", 6, "--concurrency", 1)
    assert ("could not be tested" in codeagent(*command).out, Path("bank.tuning.json").exists()) == (True, False)
    ended = codeagent(*command)
    assert ("2 model calls" in ended.err, Path("bank.tuning.json").exists()) == (True, True)


def test_eval_scores_an_agent_by_a_metric_or_a_judge():
    ended = codeagent("eval", "cases.jsonl", "--agent", "bank.py:bank", "--metric", "bank.py:length")
    assert all(each in ended.out for each in ("Try harder.", "mean score is 0.50", "long  1.00", "same  0.00"))
    ruling = json.dumps({"answer": {"reason": "So.", "correct": True}})
    judged = codeagent(
        "eval", "cases.jsonl", "--agent", "bank.yaml", "--judge", "compatible:j", "--json", replies=[ruling]
    )
    assert (json.loads(judged.out)["right"], len(judged.requests)) == (12, 24)


def test_cases_in_a_csv_file_and_a_named_project():
    Path("cases.csv").write_text("input,expect\n" + "".join(f"{each['input']},{each['expect']}\n" for each in CASES))
    assert "0% before, 100% after" in codeagent("optimize", "bank.py:bank", "cases.csv").out
    Path("shared.yaml").write_text("version: 1\nagents: {bank: {sampling: {seed: 4711}}}")
    ended = codeagent("eval", "cases.csv", "--agent", "bank.yaml", "--project", "shared.yaml", replies=["card"])
    assert ("12: refund 11" in ended.out, "4711" in str(ended.requests[0])) == (True, True)
