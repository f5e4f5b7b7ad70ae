"""What a flow can rely on in its run, and copies of agents."""

import dataclasses
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent import BaseAgent, ChatAgent, CodeAgent, ConfigurationError, Limits, Message, ParsedAgent, Store
from codeagent.agents.code.workspace import Workspace, with_sandbox
from codeagent.agents.dialogue import converse
from codeagent.core.effects import Parallel, Within
from codeagent.core.history import History, Turn, estimate_tokens
from codeagent.sandbox import default_runtime
from codeagent.testing import ScriptedModel, calls
from codeagent.tools import tool
from tests.support.code import writes


class Flowing(BaseAgent[str, object]):
    def __init__(self, steps, model=None, **options):
        super().__init__(model, **options)
        self.steps_of = steps

    def flow(self, input, messages, run):
        return self.steps_of(messages, run)


def test_a_flow_cannot_change_its_run():
    def meddle(messages, run):
        for field in dataclasses.fields(run):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(run, field.name, None)
        for mapping in (run.tools, run.models, run.symbols, run.child(tools={}).tools):
            with pytest.raises(TypeError):
                mapping["x"] = None
        return (yield from Parallel([]))

    assert Flowing(meddle).answer("Go") == []


def test_a_child_run_has_its_own_tools_and_shares_the_numbering_and_the_log(driver):
    def borrow(messages, run):
        child = run.child(tools={"six": tool(lambda: 6, name="six")})
        yield from Within(child, converse(child, messages))
        return (yield from converse(run, [*messages, Message.user("Again.")])).text

    agent = Flowing(borrow, model := ScriptedModel([calls(("six", {})), "6", "Done."]), store=":memory:")
    response = driver.run(agent, "Go")
    assert (response.content, [use.outcome.value for use in response.tool_calls]) == ("Done.", ["6"])
    assert [len(request.tools) for request in model.requests] == [1, 1, 0]
    assert [step.step for step in agent.store.steps(response.run_id)] == ["1", "2/1/1", "3", "4"]


def test_an_agent_needs_no_model_of_its_own(driver):
    inner = ChatAgent(ScriptedModel(lambda _: "Hi"))
    agent = Flowing(lambda _, run: inner.subflow("Hello", run), store=":memory:", limits=Limits(seconds=60))
    response = driver.run(agent, "Go", thread="t")
    assert (response.content, response.model, repr(agent)) == ("Hi", "", "<Flowing>")
    assert "No model was chosen" in driver.run(Flowing(lambda said, run: converse(run, said)), "Go").error.message
    with pytest.raises(ConfigurationError, match="No model was chosen"):
        ChatAgent()


@pytest.mark.parametrize("together", [False, True])
def test_two_workspaces_in_one_run_have_a_sandbox_each(driver, together):
    def count(workspace, run, start):
        for code in (f"n = {start}", "n += 1"):
            yield from workspace.try_code(run, code)
            workspace.keep()

    def both(messages, run):
        workspaces = Workspace(1), Workspace(2)
        flows = [count(each, run, start) for each, start in zip(workspaces, (10, 20), strict=True)]
        for group in [flows] if together else [flows[:1], flows[1:]]:
            yield from Parallel(group)
        return [each.value for each in (yield from Parallel([each.try_code(run, "n") for each in workspaces]))]

    class Coding(Flowing):
        def complete_run(self, run):
            return with_sandbox(run, default_runtime(), {})

    agent = Coding(both, store=":memory:")
    response = driver.run(agent, "Go")
    assert response.unwrap() == agent.replay(response.run_id).unwrap() == [11, 21]


def test_replace_gives_a_copy_with_other_settings():
    model = ScriptedModel(lambda _: "1")
    agent = ParsedAgent(int, model, prompt="Old.", name="counter", store=":memory:", retries=0)
    other = agent.replace(prompt="New.", examples=[("one", 1)])
    said = [message.text for message in other.chat_messages("two")]
    assert said[0].startswith("New.") and said[1:] == ["one", '{"answer": 1}', "two"]
    assert (other.name, other.retries, other.model, other.store) == ("counter", 0, model, agent.store)
    assert agent.chat_messages("two")[0].text.startswith("Old.")
    assert agent.replace(output_type=list[int]).replace(name="lister").output.annotation == list[int]


def test_replace_keeps_a_model_that_was_swapped_and_checks_like_the_constructor(tmp_path):
    second = writes("result = x")
    agent = CodeAgent(writes(), symbols={"x": 1}, store=Store(tmp_path / "runs.db")).with_model(second)
    assert pickle.loads(pickle.dumps(agent)).replace(output_type=float).answer("x?").value == 1.0
    assert agent.replace(model=second, private=True).model is second
    with pytest.raises(ConfigurationError, match="fix_retries"):
        agent.replace(fix_retries=-1)
    with pytest.raises(TypeError, match="promt"):
        agent.replace(promt="x")


def test_replace_serves_a_subclass_with_a_constructor_of_its_own():
    class Fixed(ChatAgent):
        def __init__(self, tone, *topics, strict=False):
            super().__init__(ScriptedModel([]), prompt=f"{tone} {topics} {strict}")

    agent = Fixed("dry", "tea", "rum")
    other = agent.replace(tone="warm", strict=True)
    assert (other.prompt, other.model) == ("warm ('tea', 'rum') True", agent.model)


@given(st.lists(st.lists(st.integers(0, 3000), min_size=2, max_size=4), max_size=8), st.integers(-10, 6000))
def test_a_history_is_cut_to_its_latest_turns_and_fits(sizes, room):
    turns = tuple(Turn(tuple(Message.user("x" * size) for size in each), code=str(at)) for at, each in enumerate(sizes))
    kept = History(turns).within(room)
    assert estimate_tokens(kept.messages) <= max(room, 0)
    assert [turn.code for turn in kept.turns] == [turn.code for turn in turns[kept.summary.through :]]
    assert sum(turn not in turns for turn in kept.turns) <= kept.shortened
    if History(turns).tokens <= room:
        assert kept.turns == turns
