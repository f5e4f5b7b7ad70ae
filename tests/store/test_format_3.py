"""Workflows and plans in the journal's third format."""

import sqlite3
import time
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from codeagent.store import Store
from tests.support.stored_workflows import DUE, shipping


@pytest.fixture
def store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "format_3_workflows.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        yield store


def test_it_holds_every_kind_of_a_workflow_s_steps(store):
    kinds = {step.kind for run in store.runs() for step in store.steps(run.run_id)}
    assert kinds >= {"StartAgent", "StartPlan", "EndTask", "Failure", "Recovery", "ReadClock", "WaitUntil"}


def test_a_finished_run_replays(store):
    price, written, began = shipping(store, made := []).replay("done").unwrap()
    assert (price, written, made) == (Decimal("2.20"), {"weight": 3, "label": "Tea, 3 kg"}, [])
    assert abs(began - store.run("done").started).total_seconds() < 60


def test_a_failed_plan_resumes_with_the_task_that_failed(store):
    assert [task.status for task in store.tasks("failed")] == ["completed", "failed"]
    written = shipping(store, made := [], "Rice, 3 kg").resume("failed").unwrap()[1]
    assert (written, made) == ({"weight": 3, "label": "Rice, 3 kg"}, [])


def test_a_paused_run_resumes_when_it_is_approved_and_due(store, monkeypatch):
    store.approve("paused", store.pending("paused")[0].step)
    assert store.due() == []
    monkeypatch.setattr(time, "time", DUE.timestamp)
    assert [run.run_id for run in store.due()] == ["paused"]
    assert (shipping(store, made := []).resume("paused").unwrap()[1]["label"], made) == ("Wine, 3 kg", [])
