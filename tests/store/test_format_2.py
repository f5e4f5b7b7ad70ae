"""Runs and threads of the journal's second format."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from codeagent.store import Store
from tests.support.stored_runs import Shop


@pytest.fixture
def shop(tmp_path):
    with closing(sqlite3.connect(tmp_path / "runs.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "format_2_runs.sql").read_text())
    with Store(tmp_path / "runs.db") as store:
        yield Shop(store)


def test_finished_runs_replay(shop):
    values = [shop.coder().replay(name).unwrap().value for name in ("fixed", "total", "highest")]
    assert (values, shop.untyped().replay("no chart").unwrap().value, shop.charged) == ([143, 1234.5, 1000.25], 3, [])


def test_a_failed_run_resumes_and_repeats_no_call(shop):
    assert (shop.coder("result = receipt + charge(6)").resume("down").unwrap().value, shop.charged) == (73 + 74, [])


def test_a_paused_run_resumes_in_its_thread(shop):
    (waiting,) = shop.store.pending("paused")
    shop.store.approve("paused", waiting.step)
    assert (shop.clerk("Done.").resume("paused").unwrap(), shop.charged) == ("Done.", [2])
    assert shop.store.messages("desk")[-1].text == "Done."
