"""A stored run keeps the rules of its journal's format for what a reply may be."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from codeagent.store import Store
from tests.support import stored_keys
from tests.support.stored_plans import calling, judging, passing_on, voting
from tests.support.stored_readings import runs


@pytest.mark.parametrize(
    ("format", "answers"),
    [
        (3, {"dashed": [-5], "cited": 1250, "counted": 1, "rounded": int(3.0**35), "hidden": "Tea"}),
        (4, {"dashed": [5], "cited": 12.5, "rounded": 3**35, "hidden": "Tea"}),
    ],
)
def test_a_stored_run_gives_the_answer_that_it_gave(format, answers, driver, tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / f"format_{format}_readings.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        for run_id, expected in answers.items():
            agent, input = runs(store)[run_id]
            answer = agent.plain_value(driver.run(agent, input, run_id=run_id).unwrap())
            assert getattr(answer, "value", answer) == expected
            assert not getattr(agent.model, "requests", ())


def test_a_plan_of_format_3_passes_on_what_it_did_then(driver, tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "format_3_plan.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        results = driver.call(passing_on(store), "replay", "plan").unwrap()
        assert driver.call(voting(store), "replay", "vote").unwrap()["code"].answer == "1"
        assert driver.call(calling(store), "replay", "call").unwrap().value == [None, {"code": None}]
        assert driver.call(judging(store), "replay", "judge").unwrap().value == 1
    assert (results["last"], results["count"]) == ("Done.", 1)


def test_a_run_of_format_4_reads_keys_as_it_did_then(driver, tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "format_4_keys.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        runs = stored_keys.runs(store)
        answers = {
            name: agent.plain_value(driver.call(agent, "replay", name).unwrap()) for name, (agent, _) in runs.items()
        }
        tally = stored_keys.Tally(counts={"a": 6})
        assert answers == {"parsed": tally, "either": {"1": 11}, "computed": tally, "saved": "Done.", "passed": 6}
        assert "mean the same" in str(driver.run(*runs["passed"]).error)
