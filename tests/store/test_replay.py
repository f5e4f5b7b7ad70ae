import random
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image

from codeagent import (
    BaseAgent,
    ChatAgent,
    ErrorCode,
    ImageAndText,
    Limits,
    Message,
    ModelError,
    ParsedAgent,
    ParsedImageAgent,
    tool,
)
from codeagent.core.effects import Effect
from codeagent.core.errors import RunDiverged
from codeagent.core.interpreter import perform
from codeagent.store import Store
from codeagent.testing import ScriptedModel, calls

TWO_SUMS = [calls(("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})), "3 and 7"]


def adder(store, replies=(), made=None, **options):
    def add(a: int, b: int):
        made.append((a, b))
        return a + b

    return ChatAgent(ScriptedModel(replies), tools=[add], store=store, **options)


def test_a_replay_gives_the_same_response_and_calls_nothing(store, driver):
    made = []
    live = driver.run(adder(store, TWO_SUMS, made), "Add.")
    silent = adder(store, (), made)
    again = driver.call(silent, "replay", live.run_id)
    assert again.to_dict() | {"duration": 0} == live.to_dict() | {"duration": 0}
    assert (again.content, sorted(made), silent.model.requests) == ("3 and 7", [(1, 2), (3, 4)], [])
    assert [step.step for step in store.steps(live.run_id)] == ["1", "2/1/1", "2/2/1", "3"]


def test_a_typed_run_replays_with_its_retry(store, driver):
    live = driver.run(ParsedAgent(list[int], ScriptedModel(["no idea", "[1, 2]"]), store=store), [Message.user("Two")])
    again = driver.call(ParsedAgent(list[int], ScriptedModel([]), store=store), "replay", live.run_id)
    assert (again.unwrap().obj, again.messages) == ([1, 2], live.messages)
    changed = ParsedAgent(list[str], ScriptedModel([]), store=store).replay(live.run_id)
    assert changed.error.step == "1"


def test_an_input_with_no_json_form_replays_from_its_messages(store):
    agent = ParsedImageAgent(list[int], ScriptedModel(["[1]"]), store=store)
    black, white = (ImageAndText("Count.", Image.new("L", (8, 8), shade)) for shade in (0, 255))
    agent.run(black, run_id="r")
    assert agent.replay("r").unwrap().obj == agent.answer(black, run_id="r").obj == [1]
    assert agent.run(white, run_id="r").error.code == ErrorCode.RUN_CONFLICT


def test_sub_agents_share_the_journal(store):
    def boss(outer, inner):
        helper = ChatAgent(ScriptedModel(inner), name="helper")
        return ChatAgent(ScriptedModel(outer), tools=[helper.as_tool()], store=store)

    live = boss([calls(("helper", {"task": "Count."})), "done"], ["three"]).run("Go.")
    again = boss([], []).replay(live.run_id)
    assert (again.content, again.usage.model_calls, again.tool_calls[0].outcome.value) == ("done", 3, "three")


@pytest.mark.parametrize(
    ("change", "said"), [({"prompt": "Be rude."}, "+system: Be rude."), ({"temperature": 0.5}, "temperature")]
)
def test_a_changed_agent_is_told_where_it_diverged(store, change, said):
    live = adder(store, TWO_SUMS, []).run("Add.")
    error = adder(store, **change).replay(live.run_id).error
    assert isinstance(error, RunDiverged)
    assert error.step == "1"
    assert said in error.message


def test_a_new_approval_or_an_early_end_is_a_divergence(store):
    def add(a: int, b: int):
        return a + b

    class Hasty(ChatAgent):
        def flow(self, input, messages, run):
            yield from ()
            return "3 and 7"

    live = adder(store, TWO_SUMS, []).run("Add.")
    careful = ChatAgent(ScriptedModel([]), tools=[tool(add, requires_approval=True)], store=store)
    assert careful.replay(live.run_id).error.step == "2"
    assert Hasty(ScriptedModel([]), store=store).replay(live.run_id).error.step == "1"


def test_a_failure_replays_as_that_failure(store):
    refused = ModelError("No credit.", code=ErrorCode.LLM_BILLING)
    for live in (
        adder(store, [TWO_SUMS[0], refused], []).run("Add."),
        adder(store, TWO_SUMS, []).run("Add.", limits=Limits(model_calls=1)),
    ):
        error = adder(store).replay(live.run_id).error
        assert (type(error), error.to_dict()) == (type(live.error), live.error.to_dict())


def test_a_run_id_is_run_once(store, driver):
    made = []
    driver.run(adder(store, TWO_SUMS, made), "Add.", run_id="job")
    assert driver.answer(adder(store, (), made), "Add.", run_id="job") == "3 and 7"
    assert len(made) == 2
    assert driver.run(adder(store), "Subtract.", run_id="job").error.code == ErrorCode.RUN_CONFLICT
    assert driver.run(adder(store), "Add.", run_id="job", thread="t").error.code == ErrorCode.RUN_CONFLICT
    assert store.run("job").status == "succeeded"


def test_a_batch_skips_what_is_done(store):
    first = ChatAgent(ScriptedModel(["A", ModelError("Down.")]), store=store).run_many(
        ["a", "b"], concurrency=1, batch="x"
    )
    second = ChatAgent(ScriptedModel(["B"]), store=store).run_many(["a", "b"], concurrency=1, batch="x")
    assert [each.content for each in first + second] == ["A", None, "A", "B"]


def test_own_messages_are_replayed(store):
    agent = ChatAgent(ScriptedModel(["Oui."]), store=store)
    agent.respond("Hi", [Message.system("French."), Message.user("Hi")], run_id="own")
    assert [message.text for message in agent.replay("own").messages] == ["French.", "Hi", "Oui."]


def test_a_journal_grows_in_line_with_its_run(store):
    def size(rounds):
        replies = [calls(("add", {"a": n, "b": 1})) for n in range(10, 10 + rounds)]
        return len(repr(store.steps(adder(store, [*replies, "done"], []).run("Add. " * 500).run_id)))

    small, medium, large = size(5), size(10), size(20)
    assert large - medium < 2.05 * (medium - small)


@dataclass(frozen=True)
class Order:
    sides: int


@dataclass(frozen=True)
class Roll:
    picture: bytes
    face: int


@dataclass(frozen=True)
class RollDie(Effect[Roll]):
    sides: int


@perform.register(RollDie)
def _roll(effect, step):
    yield from ()
    return Roll(random.randbytes(16), random.randrange(effect.sides))


class Gambler(BaseAgent[Order, Roll]):
    def input_messages(self, input, run):
        return [Message.user("Roll.")]

    def flow(self, input, messages, run):
        return (yield from RollDie(input.sides))


def test_other_effects_and_inputs_need_no_code(store):
    agent = Gambler(ScriptedModel([]), store=store)
    live = agent.run(Order(10**9))
    assert agent.replay(live.run_id).content == live.unwrap()


@hypothesis_settings(max_examples=25)
@given(texts=st.lists(st.text(st.characters() | st.sampled_from("\0\udc80'%")), min_size=3, max_size=3))
def test_any_text_comes_back_as_it_was(store, texts):
    asked, passed, reply = texts

    def echo(value):
        return value

    agent = ChatAgent(ScriptedModel([calls(("echo", {"value": passed})), reply]), tools=[echo], store=store)
    live = agent.run(asked, thread="any")
    assert agent.replay(live.run_id).messages == live.messages
    assert store.messages("any")[-4:] == list(live.messages[-4:])


def test_a_fork_goes_live_with_another_tool_result(store, driver):
    made = []
    source = adder(store, TWO_SUMS, made).run("Add.", scope="acme")
    agent = adder(store, ["30 and 7"], made)
    fork = driver.call(agent, "fork", source.run_id, "2/1/1", result=30, scope="acme")
    assert [part.content for part in agent.model.requests[0].messages[-1].parts] == ["30", "7"]
    assert (fork.content, len(made)) == ("30 and 7", 2)
    assert store.run(fork.run_id, scope="acme").forked_from == source.run_id
    differences = driver.call(agent, "diff", source.run_id, fork.run_id, scope="acme")
    assert [(each.step, each.left.answered, each.right.answered) for each in differences] == [
        ("2/1/1", "3", "30"),
        ("3", "3 and 7", "30 and 7"),
    ]
    assert [agent.replay(each.run_id, scope="acme").content for each in (source, fork)] == ["3 and 7", "30 and 7"]


def test_a_fork_goes_live_with_another_input(store):
    made = []
    source = adder(store, TWO_SUMS, made).run("Add.")
    agent = adder(store, ["trois et sept"], made)
    fork = agent.fork(source.run_id, 3, input="Add, in French.")
    assert (agent.model.requests[0].messages[0].text, len(made)) == ("Add, in French.", 2)
    assert agent.replay(fork.run_id).content == "trois et sept"


def test_a_fork_at_a_call_makes_only_that_call_again():
    made = []
    agent = adder(Store(":memory:"), [*TWO_SUMS, "again"], made)
    source = agent.run("Add.")
    assert agent.fork(source.run_id, "2/1/1").content == "again"
    assert made[2:] == [(1, 2)]
    assert "no step '9'" in agent.fork(source.run_id, 9).error.message
    assert "2/1/1, 2/2/1" in agent.fork(source.run_id, 1, result="x").error.message
