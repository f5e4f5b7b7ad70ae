import json
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import codeagent, coding_server, start
from tests.support.model_server import Stall, Status
from tests.support.windows import press_ctrl_c

TOTAL, COUNT = "result = df.price.sum()", "result = len(df)"
RESULTS = Path("codeagent-output/cases.results.jsonl")
IN_TURN = ("eval", "cases.jsonl", "--concurrency", 1)


@pytest.fixture(autouse=True)
def _cases(rides):
    rows = [{"table": rides, "question": question, "expect": 12.0} for question in ("Total?", "Sum?\x1b[2J", "All?")]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_it_says_how_each_case_went():
    ended = codeagent(*IN_TURN, replies=[TOTAL, COUNT, "1 / 0"])
    lines = ended.out.splitlines()
    assert ended.code == 0
    assert lines[:3] == ["right    1: Total?", r"wrong    2: Sum?\x1b[2J", "         gave 3.0, expected 12.0"]
    assert lines[3] == "failed   3: All?" and "ZeroDivisionError" in lines[4]
    assert "(33% right): 1 right, 1 wrong, 1 failed; 1,200 tokens, cost not known" in ended.out


def test_json_and_tables_elsewhere(rides):
    Path("data").mkdir()
    Path(rides).rename(f"data/{rides}")
    missing = codeagent("eval", "cases.jsonl", replies=[TOTAL])
    assert (missing.code, missing.requests, "--tables" in missing.err) == (2, [], True)
    board = json.loads(codeagent("eval", "cases.jsonl", "--tables", "data", "--json", replies=[TOTAL]).out)
    assert (board["right"], board["usage"]["input_tokens"], board["scores"][0]["code"]) == (3, 300, TOTAL)


def test_an_outage_gives_no_percentage_and_a_failing_exit_code():
    ended = codeagent(*IN_TURN, replies=[TOTAL, Status(503, headers={"x-should-retry": "false"}), TOTAL])
    assert ended.code == 3
    assert "2 right, 0 wrong, 0 failed, 1 not scored" in ended.out and "%" not in ended.out


@pytest.mark.parametrize("stop", [press_ctrl_c, subprocess.Popen.kill])
def test_it_goes_on_where_it_was_stopped(stop):
    with coding_server(TOTAL, Stall(), TOTAL) as server:
        first = start(server, *IN_TURN)
        server.wait_for_requests(2)
        stop(first)
        _, errors = first.communicate()
        assert (len(RESULTS.read_text().splitlines()), errors) == (1, "")
        out, _ = start(server, *IN_TURN).communicate()
    assert "3 right" in out and "1 of them are from earlier runs" in out
    assert len(server.requests) == 4


def test_the_example_cases_have_the_right_answers():
    code = [
        "result = (df.payment == 'cash').sum()",
        "result = df[df.city == 'Porto'].price.sum()",
        "result = df.city.mode()[0]",
        "result = df[df.vehicle == 'electric'].distance_km.median()",
        "result = df.city.value_counts()",
    ]
    cases = Path(__file__).parents[2] / "examples" / "rides_cases.jsonl"
    questions = [json.loads(line)["question"] for line in cases.read_text().splitlines()]

    def reply(request):
        return next(each for question, each in zip(questions, code, strict=True) if question in str(request.body))

    assert "5 right, 0 wrong, 0 failed" in codeagent("eval", cases, replies=[reply]).out
