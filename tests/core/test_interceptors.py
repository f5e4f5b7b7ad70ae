import asyncio
from dataclasses import replace

import pytest

from codeagent import AgentError, ChatAgent, ErrorCode, Message, ModelError, ToolError, Usage
from codeagent.core.effects import CallModel, CallTool, Wait
from codeagent.core.events import Finished, ToolCalled, ToolReturned
from codeagent.core.execution import CallOutcome
from codeagent.core.model import Reply
from codeagent.testing import ScriptedModel
from tests.support.tool_runs import calling, results

CANNED = Reply(Message.assistant("canned"), "stop", Usage(), "cache")


def double(number: int):
    return number * 2


def doubling(*interceptors, **options):
    return calling([double], ("double", {"number": 2}), interceptors=interceptors, **options)


def test_a_plain_function_sees_every_effect_of_sub_agents_too(driver):
    seen = []

    def watch(step):
        seen.append((step.path, step.run.agent, type(step.effect)))

    boss = calling([doubling(name="helper").as_tool()], ("helper", {"task": "Go"}), name="boss", interceptors=[watch])
    assert driver.answer(boss, "Go") == "done"
    assert seen == [
        ("1", "boss", CallModel),
        ("2/1/1/1", "helper", CallModel),
        ("2/1/1/2/1/1", "helper", CallTool),
        ("2/1/1/3", "helper", CallModel),
        ("3", "boss", CallModel),
    ]


def test_effects_and_results_are_changed_with_the_first_interceptor_outermost(driver):
    def changer(number, mark):
        def change(step):
            if isinstance(step.effect, CallTool):
                outcome = yield replace(step.effect, kwargs={"number": number})
                return replace(outcome, value=outcome.value + mark)
            return None

        return change

    assert results(driver.run(doubling(changer(10, "a"), changer(100, "b")), "Go")) == ["200ba"]


def test_a_result_is_given_without_performing(driver):
    def stub(step):
        if isinstance(step.effect, CallTool):
            return CallOutcome({"stub": 1})
        return (yield step.effect)

    assert results(driver.run(doubling(stub), "Go")) == ['{"stub": 1}']


def test_a_tool_error_refuses_one_call_and_another_error_ends_the_run(driver):
    def refusing(error):
        def refuse(step):
            if isinstance(step.effect, CallTool):
                raise error

        return doubling(refuse)

    assert results(driver.run(refusing(ToolError("Not today.")), "Go")) == ["ToolError: Not today."]
    assert driver.run(refusing(AgentError("Stop.", code=ErrorCode.APPROVAL_DENIED)), "Go").error.message == "Stop."


@pytest.mark.parametrize("substitute", [CANNED, None])
def test_a_caught_error_stands_unless_a_result_takes_its_place(driver, substitute):
    def rescue(step):
        try:
            yield step.effect
        except ModelError:
            return substitute

    response = driver.run(ChatAgent(ScriptedModel([ModelError("Down.")]), interceptors=[rescue]), "Go")
    assert response.content == "canned" if substitute else response.error.message == "Down."


def twice(step):
    yield step.effect
    yield step.effect


def another_kind(step):
    yield Wait(1)


async def asynchronous(step):
    yield step.effect


@pytest.mark.parametrize("interceptor", [twice, another_kind, asynchronous])
def test_misuse_is_named(driver, interceptor):
    error = driver.run(doubling(interceptor), "Go").error
    assert error.code == ErrorCode.CONFIGURATION_ERROR and interceptor.__name__ in error.message


@pytest.mark.parametrize("is_async", [False, True])
def test_on_event_hears_each_event_with_its_run(driver, is_async):
    events = []

    async def listen(event):
        await asyncio.sleep(0)
        events.append(event)

    agent = doubling(name="maths", on_event=listen if is_async else events.append)
    response = driver.run(agent, "Go", correlation_id="request-7")
    assert [type(events[position]) for position in (0, 1, -1)] == [ToolCalled, ToolReturned, Finished]
    assert (events[0].use.outcome, events[1].use.outcome.value) == (None, "4")
    assert {(each.agent, each.run_id, each.correlation_id) for each in events} == {
        ("maths", response.run_id, "request-7")
    }
