import json
import random
import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import pandas as pd
import pytest

from codeagent import (
    AgentError,
    ChatAgent,
    CodeAgent,
    ConfigurationError,
    InputError,
    Limits,
    ModelError,
    ParsedAgent,
    ProxyAgent,
    Response,
    evaluate,
)
from codeagent.core.errors import ErrorCode
from codeagent.data import write_table
from codeagent.learning import Case, Judge, Score, Scoreboard
from codeagent.learning.results import ResultsFile
from codeagent.memory import Memory
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel
from tests.support.code import writes

FIXTURES = Path(__file__).with_name("fixtures")
DOWN = ModelError("Down.", code=ErrorCode.LLM_BAD_REPLY)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answering(*values):
    return ScriptedModel([each if isinstance(each, Exception) else json.dumps({"answer": each}) for each in values])


def echo(**options):
    return ChatAgent(ScriptedModel(lambda request: request.messages[-1].text), **options)


@dataclass
class Bill:
    total: float
    due: date
    note: str | None = None


def test_fields_are_scored_apart_and_every_case_stays_in_the_denominator():
    bill = {"total": 5, "due": "2026-01-02"}
    model = answering(bill, bill | {"total": 6}, {"no_answer": "Blank."}, DOWN)
    board = evaluate([(text, bill) for text in "abcd"], agent=ParsedAgent(Bill, model), concurrency=1)
    assert [each.verdict for each in board.scores] == ["right", "wrong", "failed"]
    assert (board.mean, board.fields) == (0.25, {"total": 0.25, "due": 0.5, "note": 0.5})
    assert board.interval == pytest.approx((0.0456, 0.6994), abs=1e-4)  # As statsmodels gives for Wilson's.
    assert json.loads(json.dumps(board.to_dict()))["mean"] == 0.25


def test_a_failed_run_is_not_right_where_nothing_is_expected():
    agent = ParsedAgent(int | None, ScriptedModel(lambda _: "Hm."), retries=0)
    for metric in (None, lambda answer, expected: True):
        assert evaluate([("a", None)], agent=agent, metric=metric).mean == 0


def test_a_workflow_and_a_code_agent():
    parser = ParsedAgent(Bill, answering({"total": 5, "due": "2026-01-02"}))

    @workflow
    def read(text: str, run):
        if not text:
            raise KeyError("empty")
        return (yield from parser.subflow(text, run))

    board = evaluate([("a", {"total": 5, "due": "2026-01-02", "note": None}), ("", {})], agent=read)
    assert (board.mean, "KeyError" in board.unscored[0][1].message) == (0.5, True)
    [score] = evaluate({"Twice x?": 4}, agent=CodeAgent(writes("result = 2 * x")), symbols={"x": 2}).scores
    assert (score.verdict, score.code) == ("right", "result = 2 * x")


class Moods(Protocol):
    def mood(self, text: str) -> Literal["good", "bad"]: ...


def test_a_proxys_method_in_each_form():
    proxy = ProxyAgent(Moods, model := answering(*["good"] * 4), prompt=lambda ctx: f"For {ctx.context}.")
    for agent in (proxy, proxy.method_agents()["mood"], proxy.create(context="Ann").mood):
        assert evaluate([("Fine", "good")], agent=agent).mean == 1
    assert "For Ann." in model.requests[-1].messages[0].text
    Path("cases.jsonl").write_text('{"input": {"text": "Fine"}, "expect": "bad"}')
    assert evaluate("cases.jsonl", agent=proxy).count("wrong") == 1


async def halves(answer, expected):
    return {"start": answer[0] == expected[0], "end": np.bool_(answer[-1] == expected[-1])}, "Ends differ."


@pytest.mark.parametrize(
    ("metric", "verdict", "mean"), [(str.__ne__, "right", 1), (lambda *_: 0.9, "wrong", 0.9), (halves, "wrong", 0.5)]
)
def test_a_metric(metric, verdict, mean):
    board = evaluate([("ab", "ac")], agent=echo(), metric=metric)
    assert (board.scores[0].verdict, board.mean) == (verdict, mean)


@pytest.mark.parametrize("given", [None, "yes", 2, -1, float("nan"), {}, {"a": "b"}])
def test_a_metric_that_gives_no_score_is_refused(given):
    with pytest.raises(ConfigurationError, match="The metric gave"):
        evaluate([("a", "a")], agent=echo(), metric=lambda *_: given)


def test_a_failed_judge_or_metric_counts_as_zero_and_is_asked_again():
    yes, no = {"reason": "Same.", "correct": True}, {"no_answer": "So."}
    cases, options = [(text, "x") for text in "abcd"], {"agent": echo(), "results": "r.jsonl", "concurrency": 1}
    board = evaluate(cases, metric=Judge(answering(yes, no, "Eh?", DOWN), retries=0), **options)
    assert (board.mean, len(board.unscored), board.scores[1].feedback) == (0.25, 2, "So.")
    assert board.scores[0].usage.model_calls == 2
    board = evaluate(cases, metric=Judge(model := answering(yes, yes | {"correct": False}), retries=0), **options)
    assert (board.mean, board.reused) == (0.5, 2)
    assert json.loads(model.requests[0].messages[-1].text) == {"input": "c", "expected": "x", "reply": "c"}
    assert evaluate(cases, metric=lambda answer, _: 1 / (answer != "a"), **options).mean == 0.75


@pytest.mark.parametrize(
    ("cases", "options", "said"),
    [
        ([], {}, "no case"),
        (None, {}, "no list of cases"),
        (["ab"], {}, "not a pair"),
        ([("a", "god")], {"agent": ProxyAgent(Moods, answering())}, "Case 1: .*no answer could be right"),
        ([("a", "good")], {"agent": ProxyAgent(Moods, answering(), stateful=True)}, "stateful"),
        ([("a", "a")], {"agent": len}, "cannot be scored"),
        ([("a", "a")], {"agent": None}, "agent=agent"),
        ([("a", "a")], {"model": "local"}, "its own model"),
        ([("a", "a")], {"metric": lambda answer: 1}, r"\(answer, expected\)"),
    ],
)
def test_refusals(cases, options, said):
    with pytest.raises(AgentError, match=said):
        evaluate(cases, **{"agent": echo()} | options)


def test_no_case_is_remembered_for_the_next():
    memory = Memory("memory.db")
    evaluate([("The code is 42", "")], agent=echo(memory=memory))
    assert memory.search("code") == []


def test_a_score_is_reused_only_for_the_same_agent_metric_and_options():
    setups = [
        {},
        {"agent": echo(prompt="Be brief.")},
        {"agent": echo(limits=Limits(seconds=9))},
        {"metric": lambda answer, expected: 1},
        {"metric": lambda answer, expected: 0},
        {"context": "Ann"},
        {"scope": "acme"},
    ]
    reused = [evaluate([("a", "a")], **{"agent": echo(), "results": "r.jsonl"} | each).reused for each in setups * 2]
    assert reused == [0] * 7 + [1] * 7


@pytest.mark.parametrize(("name", "values"), [("results_1.jsonl", [1, 0]), ("results_2.jsonl", [0.5])])
def test_every_format_is_read(name, values):
    assert [each.value for each in ResultsFile(shutil.copy(FIXTURES / name, name)).read().values()] == values


def board_of(rights, name=str):
    cases = [Case(str(at), name(at), (), "", True) for at in range(len(rights))]
    scores = tuple(Score.of(case, Response(right)) for case, right in zip(cases, rights, strict=True))
    return Scoreboard(scores, by_case=tuple(zip(cases, scores, strict=True)))


@pytest.mark.parametrize("size", [5, 12, 40])
def test_equal_agents_are_seldom_told_apart(size):
    coin = random.Random(size)
    boards = [board_of([coin.random() < 0.5 for _ in range(size)]) for _ in range(600)]
    assert sum(one.compare(other).is_clear for one, other in zip(boards[::2], boards[1::2], strict=True)) <= 300 * 0.06


def test_pairing_sees_what_overlapping_intervals_do_not():
    one, other = board_of([True] * 30 + [False] * 30), board_of([True] * 22 + [False] * 38)
    found = one.compare(other)
    assert (one.interval[0] < other.interval[1], found.is_clear, found.better, found.worse) == (True, True, 8, 0)
    assert found.difference == pytest.approx(8 / 60) == -other.compare(one).difference
    with pytest.raises(InputError, match="different cases"):
        one.compare(board_of([True] * 59))


def test_repeating_a_case_adds_no_certainty():
    always, never = (board_of([each] * 50, lambda _: "same") for each in (True, False))
    assert (always.interval, always.compare(never).is_clear) == (board_of([True]).interval, False)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        (None, ["1.10", "007", '"Hi"'], ["1.10", "007", '"Hi"']),
        (str, ["1.10", "true", "[1]"], ["1.10", "true", "[1]"]),
        (None, ["yes", "N/A", "no"], ["yes", "N/A", "no"]),
        (str | None, ["yes", "N/A", "None"], ["yes", "N/A", "None"]),
        (str | None, ["null", None, "NaN"], ["null", None, "NaN"]),
        (int | None, [3, "null", 0], [3, None, 0]),
        (int | None, [3, None, 0], [3, None, 0]),
        (bool, [True, False, True], [True, False, True]),
        (list[str], ['["a", "b"]', "[]", '["1"]'], [["a", "b"], [], ["1"]]),
    ],
)
def test_cases_in_a_table_are_read_by_the_agents_type(suffix, kind, cells, values, tmp_path):
    inputs = ["03/04/2025", "05/06/2025", "07/08/2025"]
    file = write_table(pd.DataFrame({"input": inputs, "expect": cells}, dtype=object), tmp_path / f"cases{suffix}")
    model = ScriptedModel([json.dumps({"answer": each}) for each in values] if kind else values)
    board = evaluate(file, agent=ParsedAgent(kind, model) if kind else ChatAgent(model), concurrency=1)
    assert [(each.question, each.expect) for each in board.scores] == list(zip(inputs, values, strict=True))
    assert board.mean == 1


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"input,expect\na,yes\nb,", "case 2: `expect` is empty"),
        (b"text,label\na,b", "with keys input, expect"),
        (b"input,expect\ncaf\xe9,b", "one UTF-8 table"),
        (b"input,expect\n", "holds no case"),
    ],
)
def test_a_table_of_cases_that_could_mislead_is_refused(content, said, tmp_path):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(InputError, match=said):
        evaluate(tmp_path / "cases.csv", agent=ChatAgent(ScriptedModel([])), metric=lambda answer, expected: True)
