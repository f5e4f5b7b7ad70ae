"""No score outlives what decided it, no private answer reaches a model, and no hopeless case is paid for."""

import importlib
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from scipy.stats import binomtest

from codeagent import AgentError, Analyst, ChatAgent, LimitExceeded, Limits, Message, ParsedAgent, Store, evaluate
from codeagent.agents.tuning import wording
from codeagent.learning import Judge, Tuning, optimize
from codeagent.learning.cases import Case
from codeagent.learning.evaluation import Scorer, SharedBudget
from codeagent.memory import Memory
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel

CASES = [(f"matter n{number}x", "card") for number in range(9)]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo(**options):
    return ChatAgent(ScriptedModel(lambda request: request.messages[-1].text), **options)


def reused(agent, **settings):
    return evaluate([("a", "a")], agent=agent, results="r.jsonl", **settings).reused


def tool_giving(value):
    def look() -> int:
        return value

    return look


def with_a_lock(value):
    inner = echo(prompt=f"Say {value}.")
    inner.lock = threading.Lock()

    @workflow
    def ask(text: str, run):
        return (yield from inner.subflow(text, run))

    return ask


@pytest.mark.parametrize(
    "build",
    [
        lambda value: echo(tools=[echo(tools=[tool_giving(value)]).as_tool()]),
        lambda value: echo(tools=[echo(limits=Limits(model_calls=value)).as_tool()]),
        lambda value: echo(approver=lambda request: value == 1),
        lambda value: echo(memory=Memory("m.db") if value == 1 else None),
        lambda value: echo(tuning=Tuning(f"Say {value}.")),
        with_a_lock,
    ],
)
def test_a_change_anywhere_in_the_agent_is_scored_afresh(build):
    assert [reused(build(value)) for value in (1, 2, 1, 2)] == [0, 0, 1, 1]


def test_so_is_a_new_memory():
    agent = echo(memory=(memory := Memory("m.db")))
    assert (reused(agent), reused(agent)) == (0, 1)
    memory.add("a is b")
    assert reused(agent) == 0


@pytest.mark.parametrize("call", ["helping.score()", "score()", "helping.Scorer().score()", "helping.LEVEL"])
def test_so_is_a_change_in_a_module_that_the_metric_uses(call, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("grading.py").write_text(f"import helping\nfrom helping import score\ndef metric(a, b): return {call}")
    found = []
    for value in (0, 1, 1):
        source = f"LEVEL = {value}\ndef score(): return {value}\nclass Scorer:\n  def score(self): return {value}"
        Path("helping.py").write_text(source)
        importlib.invalidate_caches()
        board = evaluate([("a", "a")], agent=echo(), results="r", metric=importlib.import_module("grading").metric)
        found.append((board.mean, board.reused))
        del sys.modules["grading"], sys.modules["helping"]
    assert found == [(0, 0), (1, 0), (1, 1)]


def test_an_answer_that_the_budget_spoiled_gets_no_score():
    inner = echo()

    @workflow
    def careful(text: str, run):
        with suppress(AgentError):
            return (yield from inner.subflow(text, run))
        return "Sorry."

    scorer = Scorer(None, "r.jsonl", 1, False, budget=SharedBudget(Limits(model_calls=0)))
    with pytest.raises(LimitExceeded):
        scorer.board(careful, [Case("1", "a", (), "", "a")], "")
    assert not Path("r.jsonl").read_text()


def test_no_model_reads_the_answer_of_a_private_agent_within_another():
    Path("pay.csv").write_text("pay\n98765\n")
    analyst = Analyst("pay.csv", model=ScriptedModel(lambda _: "result = int(df.pay.max())"), private=True)
    outsider, settings = ScriptedModel(lambda _: "No."), {"metric": lambda answer, _: answer != "No.", "results": "r"}
    with Store("runs.db") as store:

        @workflow(store=store)
        def top_pay(text: str, run):
            return str((yield from analyst.subflow(text, run)).value)

        with pytest.raises(AgentError, match="is private"):
            evaluate(CASES[:1], agent=top_pay, metric=Judge(outsider))
        stored = {"runs": {top_pay.run("Top pay?").run_id: 1}}
        for more in ({"teacher": analyst}, {"teacher": top_pay}, {"teacher": top_pay, **stored}):
            with pytest.raises(AgentError, match="is private"):
                optimize(ChatAgent(outsider), CASES, **settings, **more)
    assert "98765" not in str([request.messages for request in outsider.requests])


def test_no_reflector_reads_it_either():
    class Secretive(ChatAgent):
        private = True

    class Front(ChatAgent):
        def flow(self, input, messages, run):
            return (yield from Secretive(self.model).subflow(input, run))

    agent, reflector = Front(ScriptedModel(lambda _: "98765")), ScriptedModel(lambda _: "Advice.")
    assert evaluate(CASES, agent=agent, results="r").scores[0].private
    with pytest.raises(AgentError, match="is private"):
        optimize(agent, CASES, "instructions", reflector=reflector, results="r")
    assert not reflector.requests


def test_a_stored_run_of_a_held_out_input_in_another_form_is_no_example():
    with Store("runs.db") as store:
        agent = echo(store=store)
        runs = {agent.run(form(CASES[0][0])).run_id: 1 for form in (Message.user, lambda text: [Message.user(text)])}
        assert "n0x" not in str(optimize(agent, CASES, held_out=CASES[:2], runs=runs).candidate.examples)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("I can't top-up (again)", "i cant top up again!", True),
        ("¿Dónde está?", "dónde está", True),
        ("卡丢了。", "卡丢了", True),
        ("Lost - help", "Lost: help", True),
        ("1.5", "15", False),
        ("3 - 2", "3 2", False),
        ("(1 + 2) * 3", "1 + 2 * 3", False),
    ],
)
def test_punctuation_makes_no_new_input(one, other, same):
    assert (wording(one) == wording(other)) == same


@pytest.mark.parametrize(("right", "total"), [(0, 1), (3, 10), (40, 40)])
def test_the_interval_is_wilsons(right, total):
    board = evaluate([(str(at), str(at) if at < right else "") for at in range(total)], agent=echo())
    assert board.interval == pytest.approx(tuple(binomtest(right, total).proportion_ci(method="wilson")), abs=1e-4)


def test_a_mean_that_rests_on_one_input_has_a_wide_interval():
    low, high = evaluate([("a", "a")] * 100 + [(str(at), "") for at in range(50)], agent=echo()).interval
    assert low < 0.2 < 0.9 < high


@pytest.mark.parametrize(
    ("text", "agent", "said"),
    [
        ('{"input": "4", "expect": 4}', echo(), "gives text"),
        ('{"input": "a"}', ParsedAgent(int | None, ScriptedModel([])), "expect: Field required"),
        ("input,expect\na,a", echo(), "not JSON Lines"),
        ('[\n{"input": "a", "expect": "a"}\n]', echo(), "not JSON Lines"),
        ('{"input": "a", "expect": "a"}', None, "--agent"),
    ],
)
def test_a_cases_file_that_could_only_mislead_is_refused(text, agent, said):
    Path("cases.jsonl").write_text(text)
    with pytest.raises(AgentError, match=said):
        evaluate("cases.jsonl", agent=agent)


@pytest.mark.parametrize(
    "parts", [{"examples": [{"input": "a", "output": "b"}]}, {"examples": {"no": "b"}}, {"instructions": ["a"]}]
)
def test_a_tuning_of_the_wrong_shape_is_refused(parts):
    with pytest.raises(AgentError, match=r"no pair|are text"):
        Tuning(**parts)


def test_a_search_that_found_nothing_overwrites_no_tuning():
    Tuning("Dearly bought.").save("t.json")
    with pytest.raises(AgentError, match="Nothing was better"):
        optimize(echo(), CASES).save("t.json")
    assert Tuning.load("t.json").instructions == "Dearly bought."


def test_an_analyst_is_scored_afresh_when_its_table_changes():
    found = []
    for pay in (1, 2, 2):
        Path("pay.csv").write_text(f"pay\n{pay}\n")
        found.append(reused(Analyst("pay.csv", model=ScriptedModel(lambda _: "result = int(df.pay.max())"))))
    assert found == [0, 0, 1]
