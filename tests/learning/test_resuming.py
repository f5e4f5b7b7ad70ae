import json
import shutil
import threading
from pathlib import Path

import pytest

from codeagent import AgentError, InputError, Limits, ModelError, Usage
from codeagent.core.errors import ErrorCode
from codeagent.learning import evaluate
from codeagent.sandbox import SandboxLimits, default_runtime
from codeagent.testing import ScriptedModel
from tests.support.cli import coding_server
from tests.support.code import writes

FIXTURE = Path(__file__).with_name("fixtures") / "results_1.jsonl"
TOTAL = "result = df.price.sum()"
CASE = {"table": "rides.csv", "question": "Total?", "expect": 4.0}
RESULTS = Path("results.jsonl")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rides.csv").write_text("city,price\nOslo,1.5\nLima,2.5\n")


def score(model, cases=(CASE,), **options):
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return evaluate("cases.jsonl", model, **{"results": RESULTS, "concurrency": 1} | options)


def test_a_second_run_asks_nothing():
    first = score(writes(TOTAL, "result = len(df)", "raise NoAnswer('No.')"), [CASE] * 3)
    assert [each.verdict for each in first.scores] == ["right", "wrong", "failed"]
    second = score(writes(), [CASE] * 3)
    assert (second.scores, second.reused, second.usage) == (first.scores, 3, first.usage)


def test_cost_is_added_up():
    class Priced(ScriptedModel):
        def cost(self, usage):
            return 0.25

    board = score(Priced(lambda _: f"```python\n{TOTAL}\n```"), [CASE] * 2, results=None)
    assert (board.usage.cost, "$0.5000" in str(board), RESULTS.exists()) == (0.5, True, False)


def test_the_first_format_is_read():
    shutil.copy(FIXTURE, RESULTS)
    right, wrong = score(writes(), [CASE] * 2).scores
    assert (right.verdict, right.answer, right.code, wrong.verdict) == ("right", 4.0, TOTAL, "wrong")
    assert isinstance(right.usage, Usage) and right.usage.model_calls == 1


@pytest.mark.parametrize("change", [{"question": "Sum?"}, {"expect": 5.0}, {"type": "int"}, {"tolerance": 1}])
def test_a_changed_case_is_asked_again_and_a_moved_one_is_not(change):
    score(writes(TOTAL))
    board = score(model := writes(TOTAL), [CASE | change, CASE | {"note": "Moved."}])
    assert (board.reused, len(model.requests), [each.id for each in board.scores]) == (1, 1, ["1", "2"])


def test_a_changed_table_is_asked_again():
    score(writes(TOTAL))
    Path("rides.csv").write_text("city,price\nOslo,1.5\nLima,3.5\n")
    assert score(writes(TOTAL)).scores[0].verdict == "wrong"


def test_another_model_server_or_setting_is_asked_again(monkeypatch):
    with coding_server(TOTAL) as one, coding_server(TOTAL) as other:
        models = [one.model(), one.model(name="big"), one.model(temperature=1), other.model()]
        assert [score(model).reused for model in models * 2] == [0] * 4 + [1] * 4
        monkeypatch.setenv("CODEAGENT_BASE_URL", f"{one.url}/other/v1")
        assert score("compatible:test").reused == 0
    with type(default_runtime())(limits=SandboxLimits(seconds=99)) as runtime:
        settings = [
            {},
            {"private": True},
            {"prompt": "Be exact."},
            {"limits": Limits(tokens=9999)},
            {"runtime": runtime},
        ]
        assert [score(writes(TOTAL), **each).reused for each in settings * 2] == [0] * 5 + [1] * 5


@pytest.mark.parametrize(("kept", "tail"), [(1, b""), (30, b""), (-2, b""), (30, b"\0" * 99), (0, b"\0" * 99)])
def test_a_torn_last_line_costs_one_case(kept, tail):
    first, second = FIXTURE.read_bytes().splitlines(keepends=True)
    RESULTS.write_bytes(first + second[:kept] + tail)
    assert score(writes(TOTAL), [CASE] * 2).reused == 1
    assert score(writes(), [CASE] * 2).count("right") == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (json.dumps(CASE), "not a results file"),
        ("city,price", "not a results file"),
        ('{"codeagent_results": 3}', "Upgrade"),
        ('{"codeagent_results": 1, "key": "k"}', "damaged"),
    ],
)
def test_another_kind_of_file_is_left_as_it_is(text, said):
    RESULTS.write_text(text)
    with pytest.raises(InputError, match=said):
        score(writes())
    assert RESULTS.read_text() == text


@pytest.mark.parametrize("code", ["LLM_UNAVAILABLE", "LLM_RATE_LIMITED", "LLM_TIMEOUT", "LLM_BAD_REPLY"])
def test_an_outage_is_not_the_models_failure(code):
    board = score(writes(ModelError("Down.", code=ErrorCode(code)), TOTAL), [CASE] * 2)
    assert (board.count("right"), board.count("failed"), board.unscored[0][1].message) == (1, 0, "Down.")
    assert score(writes(TOTAL), [CASE] * 2).count("right") == 2


def test_too_small_a_context_is_the_models_failure():
    assert score(writes(ModelError("Long.", code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED))).count("failed") == 1


def test_a_bad_key_stops_the_run_and_keeps_what_was_scored():
    with pytest.raises(AgentError, match="Bad key"):
        score(writes(TOTAL, ModelError("Bad key.", code=ErrorCode.LLM_AUTHENTICATION_FAILED)), [CASE] * 2)
    assert score(writes(TOTAL), [CASE] * 2).reused == 1


def test_an_unreadable_table_skips_its_cases_only():
    Path("days.csv").write_text("day,price\n03/04/2025,4\n")
    board = score(writes(TOTAL), [CASE | {"table": "days.csv"}, CASE])
    assert (board.count("right"), "--date-order" in board.unscored[0][1].message) == (1, True)


def test_cases_run_at_once_and_keep_their_order():
    all_asking = threading.Barrier(3, timeout=60)

    def reply(_):
        all_asking.wait()
        return f"```python\n{TOTAL}\n```"

    board = score(ScriptedModel(reply), [CASE | {"expect": expect} for expect in (3.0, 4.0, 5.0)], concurrency=3)
    assert [each.verdict for each in board.scores] == ["wrong", "right", "wrong"]
    assert len(RESULTS.read_text().splitlines()) == 3


def test_a_function_that_holds_something_else_is_another_setting():
    def adding(line):
        return lambda code: f"{line}\n{code}"

    assert [score(writes(TOTAL), code_interceptor=adding(line)).reused for line in ("a = 1", "a = 2") * 2] == [
        0,
        0,
        1,
        1,
    ]
