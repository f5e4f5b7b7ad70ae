"""Identical calls within one reply."""

from uuid import UUID, uuid4

import pytest
from pydantic import Field

from codeagent import ChatAgent, tool
from codeagent.core.events import ToolCalled, ToolReturned
from codeagent.testing import ScriptedModel, calls
from tests.support.tool_runs import calling, results


@pytest.fixture
def pay():
    def pay(amount: int, note: object = None, key: UUID | None = None) -> int:
        pay.made.append((amount, note))
        return amount

    pay.made = []
    return pay


def test_they_run_once_and_each_is_answered(driver, pay):
    asked, events = [], []
    agent = calling(
        [tool(pay, requires_approval=True)],
        *[("pay", {"amount": 5})] * 47,
        ("pay", {"amount": 6}),
        approver=lambda request: asked.append(request.arguments["amount"]) is None,
        on_event=events.append,
    )
    response = driver.run(agent, "Pay")
    assert (sorted(pay.made), asked) == ([(5, None), (6, None)], [5, 6])
    first, *repeats, last = results(response)
    assert (first, last, len(repeats)) == ("5", "6", 46) and all(told.startswith("Not run") for told in repeats)
    reply, answers = response.messages[1:3]
    assert [(part.call_id, part.is_error) for part in answers.parts] == [(call.id, False) for call in reply.tool_calls]
    assert [use.outcome.error_type for use in response.tool_calls] == [None, *["RepeatedCall"] * 46, None]
    returned = [event.use.outcome.error_type for event in events if isinstance(event, ToolReturned)]
    assert (returned.count(None), len(returned), sum(isinstance(each, ToolCalled) for each in events)) == (2, 48, 48)


@pytest.mark.parametrize(
    ("one", "other", "times"),
    [
        ({"amount": 5}, {"amount": "5"}, 1),
        ({"amount": 5}, {"note": None, "amount": 5.0}, 1),
        ({"amount": 5, "key": "a" * 32}, {"amount": 5, "key": str(UUID("A" * 32))}, 1),
        ({"amount": 5, "note": {"a": [True], "b": 2}}, {"amount": "5", "note": {"b": 2, "a": [True]}}, 1),
        ({"amount": 5, "note": True}, {"amount": 5, "note": 1}, 2),
        ({"amount": 5, "note": "1"}, {"amount": 5, "note": 1}, 2),
        ({"amount": 5, "note": [1, 2]}, {"amount": 5, "note": [2, 1]}, 2),
    ],
)
def test_arguments_are_compared_as_validated(pay, one, other, times):
    calling([pay], ("pay", one), ("pay", other)).answer("Pay")
    assert len(pay.made) == times


def test_a_default_that_is_drawn_anew_does_not_hide_a_repeat():
    made = []

    def order(item: str, key: UUID = Field(default_factory=uuid4)) -> None:  # noqa: B008
        made.append(item)

    calling([order], *[("order", {"item": "tea"})] * 2).answer("Order")
    assert made == ["tea"]


def test_a_tool_without_side_effects_and_a_later_reply_may_repeat(pay):
    five = ("pay", {"amount": 5})
    calling([tool(pay, side_effects=False)], five, five).answer("Pay")
    assert len(pay.made) == 2
    ChatAgent(ScriptedModel([calls(five, five), calls(five), "done"]), tools=[pay]).answer("Pay")
    assert len(pay.made) == 4


def test_a_denial_stands_for_the_repeats_and_a_bad_call_gets_its_own_error(pay):
    wanted = [("pay", {"amount": 5})] * 2 + [("pay", {"amount": "x"})] * 2 + [("steal", {})] * 2
    response = calling([tool(pay, requires_approval=True)], *wanted).run("Pay")
    errors = [use.outcome.error_type for use in response.tool_calls]
    assert (errors, pay.made) == (["PermissionError", "RepeatedCall", *["ToolError"] * 4], [])
