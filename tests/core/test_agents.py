"""Flows, the drivers and BaseAgent, through ChatAgent and a user's own agents."""

import asyncio
import json
import pickle
import threading

import pytest

from codeagent import (
    BaseAgent,
    ChatAgent,
    ConfigurationError,
    ErrorCode,
    Limits,
    Message,
    ModelError,
    ReplyCutOff,
    ReplyRefused,
    RunContext,
    Usage,
)
from codeagent.agents.dialogue import converse
from codeagent.core.effects import Parallel, Wait
from codeagent.core.events import Finished, ReasoningDelta, Retry, TextDelta
from codeagent.core.messages import Reasoning
from codeagent.core.model import Reply
from codeagent.testing import ScriptedModel, calls


def echo(request):
    return request.messages[-1].text.upper()


def test_a_chat_gives_text_with_its_record(driver):
    model = ScriptedModel(["Hi."])
    response = driver.run(ChatAgent(model=model, prompt="Be brief.", temperature=0.2), "Hello")
    assert (response.success, response.content, response.model) == (True, "Hi.", "scripted:model")
    assert [(each.role, each.text) for each in response.messages] == [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("assistant", "Hi."),
    ]
    assert (response.usage.model_calls, response.usage.cost, model.requests[0].temperature) == (1, None, 0.2)
    assert json.loads(json.dumps(response.to_dict()))["run_id"] == response.run_id


def test_text_input_takes_every_form():
    agent = ChatAgent(ScriptedModel([]), examples=[("a", "b")])
    messages = agent.chat_messages(["c", Message.assistant("d"), {"role": "user", "content": "e"}])
    assert [(each.role[0], each.text) for each in messages] == list(zip("uauau", "abcde", strict=True))


@pytest.mark.parametrize("input", [None, 3, [], [{"role": "tool", "content": "x"}], b"bytes"])
def test_other_input_is_a_clear_failure(input):
    assert ChatAgent(ScriptedModel([])).run(input).error.code == ErrorCode.INVALID_INPUT


def test_respond_sends_the_callers_messages(driver):
    agent = ChatAgent(ScriptedModel(echo), prompt="unused")
    assert driver.call(agent, "respond", "ignored", [Message.user("mine")]) == "MINE"
    assert len(agent.model.requests[0].messages) == 1


def test_a_failure_is_returned_by_run_and_raised_by_answer_with_the_spend(driver):
    model = ScriptedModel([calls(("nothing", {})), ModelError("bad key", code=ErrorCode.LLM_AUTHENTICATION_FAILED)])
    response = driver.run(ChatAgent(model), "?")
    assert (response.success, response.content) == (False, None)
    with pytest.raises(ModelError, match="bad key") as raised:
        response.unwrap()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.code, str(copy), copy.response.usage.model_calls) == (raised.value.code, "bad key", 1)


@pytest.mark.parametrize(
    ("finish", "error"), [("length", ReplyCutOff), ("refusal", ReplyRefused), ("filtered", ReplyRefused)]
)
def test_half_a_reply_is_not_an_answer(driver, finish, error):
    response = driver.run(ChatAgent(ScriptedModel([Reply(Message.assistant("Half"), finish, Usage(), "m")])), "?")
    assert isinstance(response.error, error)
    assert response.messages[-1].text == "Half"


def test_a_stream_gives_reasoning_text_and_then_the_response(driver):
    heard = []
    model = ScriptedModel([Message.assistant(Reasoning("Hm."), "Hello there")])
    events = driver.events(ChatAgent(model, name="greeter", on_event=heard.append), "?")
    assert [type(event) for event in events] == [ReasoningDelta, TextDelta, TextDelta, TextDelta, Finished]
    assert "".join(event.text for event in events[1:-1]) == events[-1].response.content
    assert heard == events


def test_sync_calls_work_inside_a_running_loop():
    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return n * 2

    async def notebook_cell():
        return ChatAgent(ScriptedModel([calls(("double", {"n": 2})), "four"]), tools=[double]).run("?")

    assert asyncio.run(notebook_cell()).tool_calls[0].outcome.value == "4"


def test_agents_are_immutable_picklable_and_copied_by_with_model():
    agent = ChatAgent(ScriptedModel(["a"]), prompt="p")
    with pytest.raises(AttributeError, match="immutable"):
        agent.prompt = "q"
    other = agent.with_model(ScriptedModel(["b"]))
    assert (other.answer("?"), other.prompt, pickle.loads(pickle.dumps(agent)).answer("?")) == ("b", "p", "a")


def test_mistakes_in_settings_are_named():
    with pytest.raises(ConfigurationError, match="CODEAGENT_MODEL"):
        ChatAgent()
    with pytest.raises(TypeError, match="promt"):
        ChatAgent(ScriptedModel([]), promt="x")
    with pytest.raises(TypeError, match="contxt"):
        ChatAgent(ScriptedModel([])).run("?", contxt=1)


class Panel(BaseAgent[str, list[str]]):
    """Asks its members at once, and then its own model."""

    def __init__(self, model, members, **options):
        super().__init__(model, **options)
        self.members = members

    def flow(self, input, messages, run):
        opinions = yield from Parallel([member.subflow(input, run) for member in self.members])
        return [*opinions, (yield from converse(run, messages)).text]


class Slow(ChatAgent):
    def flow(self, input, messages, run):
        yield from Wait(0.05)
        return (yield from super().flow(input, messages, run))


def test_children_are_keyed_by_path_keep_their_order_and_share_the_budget(driver):
    paths = {}

    def note(step):
        paths[step.run.agent] = step.path
        return (yield step.effect)

    members = [Slow(ScriptedModel(["slow"])), ChatAgent(ScriptedModel(["quick"]))]
    response = driver.run(Panel(ScriptedModel(["chair"]), members, interceptors=[note]), "?")
    assert (response.content, response.usage.model_calls) == (["slow", "quick", "chair"], 3)
    assert paths == {"Slow": "1/1/1/2", "ChatAgent": "1/2/1/1", "Panel": "2"}


def test_children_really_run_together(driver):
    both = threading.Barrier(2, timeout=30)
    model = ScriptedModel([calls(("meet", {"who": 1}), ("meet", {"who": 2})), "met"])

    def meet(who: int):
        return both.wait()

    assert {use.outcome.value for use in driver.run(ChatAgent(model, tools=[meet]), "?").tool_calls} == {"0", "1"}


def test_all_children_end_before_the_first_error_is_raised(driver):
    slow = Slow(ScriptedModel(["finished"]))
    response = driver.run(Panel(ScriptedModel([]), [ChatAgent(ScriptedModel([ModelError("down")])), slow]), "?")
    assert (str(response.error), len(slow.model.requests)) == ("down", 1)


def test_a_flow_can_catch_the_error_of_an_effect(driver):
    class Careful(ChatAgent):
        def flow(self, input, messages, run):
            try:
                return (yield from super().flow(input, messages, run))
            except ModelError as error:
                return error.code

    assert driver.answer(Careful(ScriptedModel([ModelError("down")])), "?") == "LLM_UNAVAILABLE"


def test_a_childs_calls_count_against_the_parents_limit(driver):
    panel = Panel(ScriptedModel(echo), [ChatAgent(ScriptedModel(echo))] * 2, limits=Limits(model_calls=2))
    assert driver.run(panel, "?").error.code == ErrorCode.AGENT_MAX_ITERATIONS


def test_a_listener_shared_with_a_sub_agent_hears_each_event_once():
    heard = []
    member = ChatAgent(ScriptedModel([ModelError("busy", retryable=True), "a"]), on_event=heard.append)
    Panel(ScriptedModel(["b"]), [member], on_event=heard.append).run("?")
    assert [type(event) for event in heard] == [Retry, Finished]


def test_tenants_that_pick_the_same_run_id_get_different_idempotency_keys():
    def key(run: RunContext):
        return run.idempotency_key

    agents = {scope: ChatAgent(ScriptedModel([calls(("key", {})), "ok"]), tools=[key]) for scope in ("a", "b", None)}
    keys = {agent.run("?", run_id="r", scope=scope).tool_calls[0].outcome.value for scope, agent in agents.items()}
    assert len(keys) == 3


def test_a_tool_that_raises_stop_iteration_fails_like_any_other(driver):
    def first_match() -> str:
        return next(iter([]))

    agent = ChatAgent(ScriptedModel([calls(("first_match", {})), "None."]), tools=[first_match])
    response = driver.run(agent, "?", limits=Limits(seconds=20))
    assert (response.content, response.tool_calls[0].outcome.error_type) == ("None.", "RuntimeError")
