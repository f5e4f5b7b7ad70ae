"""Runs and threads that the first release stored."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

import codeagent.store
from codeagent.store import Store, tables
from tests.support.stored_runs import Shop

FIXTURE = Path(__file__).with_name("fixtures") / "format_1_runs.sql"


@pytest.fixture
def shop(store, store_url):
    """The fixture's rows, in tables of format 1 in either database."""
    with closing(sqlite3.connect(":memory:")) as old, store.database.transaction() as connection:
        old.executescript(FIXTURE.read_text())
        old.row_factory = sqlite3.Row
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql(f"DROP TABLE {tables.VERSION_TABLE}")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(codeagent.store.__file__).with_name("migrations")))
        command.upgrade(config, "1")
        for table in (tables.threads, tables.turns, tables.runs, tables.steps):
            rows = [dict(row) for row in old.execute(f"SELECT * FROM {table.name}")]
            connection.execute(sa.table(table.name, *map(sa.column, rows[0])).insert(), rows)
            if "id" in rows[0] and not store.database.is_sqlite:
                connection.exec_driver_sql(f"SELECT setval('{table.name}_id_seq', 1000)")
    with Store(store_url) as reopened:
        yield Shop(reopened)


def test_finished_runs_replay(shop, driver):
    values = [driver.call(shop.coder(), "replay", name).unwrap().value for name in ("fixed", "total", "highest")]
    assert (values, shop.charged) == ([143, 1234.5, 1000.25], [])
    assert shop.coder().answer("Charge twice.", run_id="fixed").value == 143


def test_a_failed_run_resumes_and_repeats_no_call(shop, driver):
    resumed = driver.call(shop.coder("result = receipt + charge(6)"), "resume", "down")
    assert (resumed.unwrap().value, shop.charged) == (73 + 74, [])


def test_a_paused_run_resumes(shop, driver):
    (waiting,) = shop.store.pending("paused")
    shop.store.approve("paused", waiting.step)
    assert (driver.call(shop.clerk("Done."), "resume", "paused").unwrap(), shop.charged) == ("Done.", [2])
    assert shop.store.messages("desk")[-1].text == "Done."


def test_a_thread_keeps_its_messages_and_knows_its_answers(shop):
    assert shop.store.messages("sums")[1].text == "```python\nresult = df.fare.sum()\n```\nIt gave:\n1234.5"
    agent = shop.coder("result = 1234.5 / len(df)", "result = df.fare.mean()", reusable=True)
    copied, computed = agent.answer("Mean?", thread="sums").attempts
    assert "uses 1234.5, typed in" in copied.error.message and not computed.error


def test_an_answer_without_the_chart_that_was_asked_for_still_replays(shop, driver):
    assert driver.call(shop.untyped(), "replay", "no chart").unwrap().value == 3
