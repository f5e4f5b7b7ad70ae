"""Runs and threads that the first release stored."""

import pytest

from codeagent.store import Store
from tests.support.databases import restored
from tests.support.stored_runs import Shop


@pytest.fixture
def shop(store_url):
    restored("store/fixtures/format_1_runs.sql", store_url)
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
