"""Stored runs in which the model repeated a call."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from codeagent import ChatAgent, ErrorCode, ModelError, tool
from codeagent.store import Store
from codeagent.testing import ScriptedModel, calls
from tests.support.repeated_runs import adder, payer
from tests.support.tool_runs import results

TWICE = calls(*[("pay", {"amount": 5})] * 2)


@pytest.fixture
def released(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as file:
        file.executescript((Path(__file__).with_name("fixtures") / "format_1_repeats.sql").read_text())
    with Store(tmp_path / "old.db") as store:
        yield store


def approve_all(store, run_id):
    (waiting,) = store.pending(run_id)
    store.approve(run_id, waiting.step)


def test_a_repeat_is_approved_and_made_once(store, driver):
    paid = []
    driver.run(payer(store, paid, TWICE, asks=True), "Pay.", run_id="new")
    approve_all(store, "new")
    for how in ("resume", "replay"):
        first, second = results(driver.call(payer(store, paid, "Paid.", asks=True), how, "new"))
        assert (first, second[:7], paid) == ("5", "Not run", [5])


def test_it_resumes_after_the_tool_is_gone(store):
    payer(store, [], TWICE, ModelError("Down.")).run("Pay.", run_id="new")
    first, second = results(ChatAgent(ScriptedModel(["Paid."]), store=store).resume("new"))
    assert (first, second[:7]) == ("5", "Not run")


def test_the_first_release_made_each_repeat_and_still_replays(released, driver):
    paid = []
    assert (results(driver.call(payer(released, paid), "replay", "paid")), paid) == (["5", "5"], [])
    assert driver.call(adder(released), "replay", "added").unwrap() == 3


def test_its_paused_run_resumes_with_an_approval_for_each(released, driver):
    paid = []
    agent = payer(released, paid, "Paid.", asks=True)
    approve_all(released, "paused")
    assert (driver.call(agent, "resume", "paused").error.code, paid) == (ErrorCode.APPROVAL_PENDING, [])
    approve_all(released, "paused")
    assert (driver.call(agent, "resume", "paused").unwrap(), paid) == ("Paid.", [5, 5])


@pytest.mark.parametrize("asks", [False, True])
def test_a_repeat_stays_unmade_if_its_tool_loses_its_side_effects(store, driver, asks):
    paid = []

    def agent(*script, side_effects):
        pay = tool(lambda amount: paid.append(amount), name="pay", side_effects=side_effects, requires_approval=asks)
        return ChatAgent(ScriptedModel(script), tools=[pay], store=store, approver=lambda _: True)

    driver.run(agent(TWICE, calls(("other", {})), ModelError("Down."), side_effects=True), "Pay.", run_id="new")
    for _ in range(2):
        response = driver.call(agent("Paid.", side_effects=False), "resume", "new")
        assert (response.unwrap(), response.tool_calls[1].outcome.error_type, paid) == ("Paid.", "RepeatedCall", [5])
