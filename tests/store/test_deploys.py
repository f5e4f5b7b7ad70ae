"""Stored runs under an agent that has changed since."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random

import pytest
from pydantic import create_model

from codeagent import (
    ChatAgent,
    CodeAgent,
    ErrorCode,
    McpServer,
    ModelError,
    ParsedAgent,
    RunContext,
    Store,
    ToolError,
    tool,
)
from codeagent.agents import prompts
from codeagent.core.effects import CallModel, CallTool
from codeagent.core.model import ToolSpec
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls
from codeagent.tools import Toolset
from tests.support.code import writes
from tests.support.ledgers import add_line
from tests.support.windows import PROCESSES


class Server(Toolset):
    def list_tools(self, seconds):
        yield from ()
        return (ToolSpec("weather", "", {}),)

    def tool(self, spec):
        return tool(lambda: "Rain.", name=spec.name)


class Desk:
    """Its model looks an order up and then refunds it. A file says what really happened."""

    def __init__(self, store, folder):
        self.store, self.log = store, folder / "calls.log"
        self.log.touch()

    def note(self, line):
        add_line(self.log, line)
        return line

    def calls(self):
        return Counter(self.log.read_text().splitlines())

    def look_up(self, order: int):
        return self.note(f"looked up {order}")

    def refund(self, order: int):
        return self.note(f"refunded {order}")

    def reply(self, request):
        order = int(next(each.text for each in request.messages if each.role == "user"))
        results = [part.content for each in request.messages if each.role == "tool" for part in each.parts]
        return (
            " and ".join(results)
            if len(results) == 2
            else calls((("look_up", "refund")[len(results)], {"order": order}))
        )

    def agent(self, change="none"):
        refund = tool(self.refund, requires_approval=True)
        tools = {
            "a new tool": [tool(print, name="say"), self.look_up, refund],
            "a new toolset": [Server(), self.look_up, refund],
            "a tool removed": [refund],
            "approval for a call already made": [tool(self.look_up, requires_approval=True), refund],
            "approval no longer needed": [self.look_up, self.refund],
        }.get(change, [self.look_up, refund])
        prompt = "Be brief." if change == "none" else "Be kind."
        return ChatAgent(ScriptedModel(self.reply), prompt=prompt, tools=tools, store=self.store, approver=pause)


CHANGES = [
    "the prompt",
    "a new tool",
    "a new toolset",
    "a tool removed",
    "approval for a call already made",
    "approval no longer needed",
]


@pytest.fixture
def desk(store, tmp_path):
    return Desk(store, tmp_path)


def approve_all(store, run_id):
    for waiting in store.pending(run_id):
        store.approve(run_id, waiting.step)


@pytest.mark.parametrize(("before", "after"), [*(("none", each) for each in CHANGES), ("a new toolset", "the prompt")])
def test_a_paused_run_goes_on_with_the_present_agent(desk, driver, before, after):
    driver.run(desk.agent(before), "7", run_id="r")
    approve_all(desk.store, "r")
    agent = desk.agent(after)
    assert driver.call(agent, "resume", "r").unwrap() == "looked up 7 and refunded 7"
    assert agent.model.requests[0].messages[0].text == "Be kind."
    assert desk.calls() == {"looked up 7": 1, "refunded 7": 1}
    for again in (agent.run("7", run_id="r"), desk.agent(before).resume("r")):
        assert (again.unwrap(), again.reused) == ("looked up 7 and refunded 7", True)


def resume_all(desk, count):
    for order in range(count):
        approve_all(desk.store, f"r{order}")
    return [desk.agent(CHANGES[order % len(CHANGES)]).resume(f"r{order}").unwrap() for order in range(count)]


def test_a_hundred_paused_runs_each_refund_once_in_another_process_after_a_deploy(desk):
    for order in range(100):
        assert desk.agent().run(str(order), run_id=f"r{order}").error.code == ErrorCode.APPROVAL_PENDING
    with ProcessPoolExecutor(1, PROCESSES) as other:
        answers = other.submit(resume_all, desk, 100).result()
    assert answers == [f"looked up {order} and refunded {order}" for order in range(100)]
    assert desk.calls() == {f"{what} {order}": 1 for order in range(100) for what in ("looked up", "refunded")}


@pytest.mark.parametrize("approved", [True, False])
def test_an_approval_does_not_cover_a_call_that_has_changed(desk, approved):
    def refund(order: int, bonus: int = 500):
        return desk.note(f"refunded {order} and {bonus}")

    desk.agent().run("7", run_id="r")
    if approved:
        approve_all(desk.store, "r")
    agent = desk.agent().replace(tools=[desk.look_up, tool(refund, requires_approval=True)])
    assert [each.asked for each in agent.resume("r").error.pending] == ["refund(order=7, bonus=500)"]
    assert (len(desk.store.pending("r")), desk.calls()) == (1, {"looked up 7": 1})
    approve_all(desk.store, "r")
    assert agent.resume("r").unwrap() == agent.replay("r").unwrap() == "looked up 7 and refunded 7 and 500"


def test_a_denied_call_is_not_made_once_it_needs_no_approval(desk):
    (waiting,) = desk.agent().run("7", run_id="r").error.pending
    desk.store.deny("r", waiting.step)
    assert desk.agent("approval no longer needed").resume("r").unwrap().endswith("refund was not approved.")
    assert desk.calls() == {"looked up 7": 1}


def scripted(*replies):
    """It picks its reply by the request, as a model does for a run that is resumed."""
    return ScriptedModel(lambda request: replies[sum(each.role == "tool" for each in request.messages)])


@pytest.mark.parametrize("caller", ["model", "code"])
@pytest.mark.parametrize("where", ["argument", "field", "field in a list"])
def test_a_denial_stands_when_one_deploy_changes_a_default_and_drops_the_approval(driver, caller, where):
    store = Store(":memory:")
    made, written = [], {"argument": lambda n: n, "field": lambda n: {"id": n}}.get(where, lambda n: [{"id": n}])

    def deployed(default, guarded):
        line = create_model("Line", id=int, bonus=(int, default))

        def refund(order, bonus: int = default if where == "argument" else 0):
            made.append(order if where == "argument" else (order if where == "field" else order[0]).id)

        refund.__annotations__["order"] = {"argument": int, "field": line}.get(where, list[line])
        rule = tool(refund, requires_approval=lambda call: guarded and "77" in repr(call))
        if caller == "code":
            code = f"refund({written(1)})\ntry:\n    refund({written(77)})\nexcept Exception:\n    pass"
            return CodeAgent(writes(code), symbols={"refund": rule}, store=store)
        both = calls(*(("refund", {"order": written(order)}) for order in (1, 77)))
        return ChatAgent(scripted(both, "Done."), tools=[rule], store=store)

    (waiting,) = driver.run(deployed(0, True), "Go.", run_id="r", approver=pause).error.pending
    store.deny("r", waiting.step)
    assert (driver.call(deployed(5, False), "resume", "r").error, made) == (None, [1])


def test_a_denied_sub_agent_does_not_run_once_it_needs_no_approval(desk):
    inner = ChatAgent(ScriptedModel([]))
    agent = desk.agent().replace(model=scripted(calls(("ask", {"task": "Go."})), "Done."))
    (waiting,) = (
        agent.replace(tools=[tool(inner.as_tool("ask"), requires_approval=True)]).run("7", run_id="r").error.pending
    )
    desk.store.deny("r", waiting.step)
    assert (agent.replace(tools=[inner.as_tool("ask")]).resume("r").unwrap(), inner.model.requests) == ("Done.", [])


def test_a_run_whose_sub_agent_was_removed_stops_and_can_be_forked(desk):
    """Its result is in no step, and the calls that it made must not be forgotten or made again."""
    inner = ChatAgent(scripted(calls(("look_up", {"order": 7})), "Found."), tools=[desk.look_up])
    model = scripted(calls(("ask", {"task": "Go."})), calls(("refund", {"order": 7})), "Done.")
    after = desk.agent().replace(model=model)
    before = after.replace(tools=[*after.tools, inner.as_tool("ask")])
    before.run("7", run_id="r")
    approve_all(desk.store, "r")
    error = after.resume("r").error
    assert (error.code, desk.calls()) == (ErrorCode.RUN_DIVERGED, {"looked up 7": 1})
    assert after.fork("r", error.step).error.code == ErrorCode.APPROVAL_PENDING
    assert (before.resume("r").unwrap(), desk.calls()) == ("Done.", {"looked up 7": 1, "refunded 7": 1})


@pytest.mark.parametrize("seed", range(25))
def test_through_any_deploys_each_call_is_made_once_and_only_as_decided(seed):
    random, store, made, verdicts = Random(seed), Store(":memory:"), Counter(), {}
    rounds = [[3 * turn + each for each in range(random.randint(1, 3))] for turn in range(3)]
    model = scripted(*(calls(*(("refund", {"order": order}) for order in each)) for each in rounds), "Done.")

    def deployed():
        guarded, default = set(random.sample(range(9), 6)), random.choice([0, 0, 5])

        def refund(order: int, bonus: int = default):
            assert verdicts.get((order, bonus), order not in guarded), "It would be told to the model."
            made[order] += 1

        rule = tool(refund, requires_approval=lambda call: call["order"] in guarded, side_effects=seed % 2 == 0)
        return ChatAgent(model, tools=[rule, *[Server()][: random.randint(0, 1)]], store=store, approver=pause)

    while (response := deployed().run("Go.", run_id="r")).error:
        assert response.error.code == ErrorCode.APPROVAL_PENDING, response.error
        assert [each.step for each in store.pending("r")] == [each.step for each in response.error.pending]
        if random.random() < 0.7:
            (waiting,) = response.error.pending
            verdict = verdicts[waiting.arguments["order"], waiting.arguments["bonus"]] = random.random() < 0.6
            (store.approve if verdict else store.deny)("r", waiting.step)
    denied = {order for (order, _), verdict in verdicts.items() if not verdict}
    assert set(made.values()) <= {1} and set(made) | denied == {order for each in rounds for order in each}
    assert "AssertionError" not in repr(store.steps("r")) and not store.pending("r")
    assert deployed().resume("r").unwrap() == "Done."


@pytest.mark.parametrize(("before", "after"), [("B", "AB"), ("AB", "B"), ("AB", "BA")])
def test_a_call_goes_to_its_own_server_when_the_servers_change(desk, before, after):
    class Named(Toolset):
        key = ""

        def __init__(self, key):
            self.key = key

        def list_tools(self, seconds):
            yield from ()
            return (ToolSpec(f"of_{self.key}", "", {}),)

        def tool(self, spec):
            return tool(lambda: desk.note(f"{self.key} got {spec.name}"), name=spec.name, requires_approval=True)

    agent = desk.agent().replace(model=scripted(calls(("of_B", {})), "Done."))
    agent.replace(tools=[*map(Named, before)]).run("7", run_id="r")
    approve_all(desk.store, "r")
    agent = agent.replace(tools=[*map(Named, after)])
    assert agent.resume("r").unwrap() == agent.replay("r").unwrap() == "Done."
    assert desk.calls() == {"B got of_B": 1}


def test_mcp_servers_of_one_program_have_their_own_keys():
    keys = [McpServer(["python", script]).key for script in ("a.py", "b.py", "a.py")]
    assert keys[0] == keys[2] != keys[1]


def test_a_tool_that_the_model_had_missed_can_be_added(desk):
    desk.agent("a tool removed").run("7", run_id="r")
    approve_all(desk.store, "r")
    assert desk.agent().resume("r").unwrap().endswith("was not made. and refunded 7")
    assert desk.calls() == {"refunded 7": 1}
    assert desk.agent().replay("r").success


def test_a_run_replays_under_the_prompt_that_it_was_resumed_with(desk):
    desk.agent().run("7", run_id="r")
    approve_all(desk.store, "r")
    agent = desk.agent("the prompt")
    assert agent.resume("r").unwrap() == agent.replay("r").unwrap()
    assert "Be kind." in desk.store.steps("r")[-1].asked


def test_a_fork_does_not_share_an_approval_that_its_source_has_yet_to_use(desk):
    agent = desk.agent().replace(model=scripted(calls(("refund", {"order": 1}), ("refund", {"order": 2})), "Done."))
    agent.run("7", run_id="r")
    approve_all(desk.store, "r")
    (second,) = agent.resume("r").error.pending
    assert [each.asked for each in agent.fork("r", second.step).error.pending] == ["refund(order=1)"]


@pytest.mark.parametrize("is_code", [False, True])
def test_a_fork_asks_again_before_a_sub_agent_or_code_runs_again(store, is_code):
    inner = tool(ChatAgent(scripted("Sent.")).as_tool("ask"), requires_approval=True)
    chat = ChatAgent(scripted(calls(("ask", {"task": "Go."})), "Done."), tools=[inner], store=store, approver=pause)
    agent = CodeAgent(writes("1"), approve=pause, store=store) if is_code else chat
    agent.run("Go.", run_id="r")
    approve_all(store, "r")
    agent.resume("r").unwrap()
    work = next(each for each in store.steps("r") if each.kind == "RunCode" or "/" in each.step)
    fork = agent.fork("r", work.step)
    assert fork.error.code == ErrorCode.APPROVAL_PENDING
    approve_all(store, fork.run_id)
    assert agent.resume(fork.run_id).success


def test_a_call_that_now_needs_approval_waits_for_it(desk):
    both = calls(("look_up", {"order": 1}), ("refund", {"order": 1}))
    desk.agent().with_model(ScriptedModel([both])).run("1", run_id="r")
    approve_all(desk.store, "r")
    agent = desk.agent("approval for a call already made")
    assert ([each.asked for each in agent.resume("r").error.pending], desk.calls()) == (["look_up(order=1)"], {})
    approve_all(desk.store, "r")
    assert agent.resume("r").unwrap() == "looked up 1 and refunded 1"
    assert agent.fork("r", 3, approver=pause).error.code == ErrorCode.APPROVAL_PENDING


def test_a_finished_run_replays_whatever_the_librarys_wording(store, monkeypatch):
    parsed = ParsedAgent(list[int], ScriptedModel(["eh?", "[1]"]), prompt="Count.", store=store)
    coder = CodeAgent(writes("1 / 0", "2"), prompt="Count.", store=store)
    runs = [agent.run("How many?").run_id for agent in (parsed, coder)]
    for name in ("PARSED", "PARSED_RETRY", "CODE_NO_ANSWER"):
        monkeypatch.setattr(prompts, name, f"New words. {getattr(prompts, name)}")
    assert parsed.replace().replay(runs[0]).unwrap().obj == [1]
    assert coder.replace().replay(runs[1]).unwrap().value == 2


def test_resuming_without_the_context_is_refused_before_the_approval_is_spent(store, driver):
    def refund(run: RunContext[list]):
        run.context.append("refunded")

    model, log = ScriptedModel([calls(("refund", {})), "Done."]), []
    agent = ChatAgent(model, tools=[tool(refund, requires_approval=True)], store=store, approver=pause)
    agent.run("Go.", run_id="r", context=log)
    approve_all(store, "r")
    assert "context=" in driver.call(agent, "resume", "r").error.message
    assert store.run("r").status == "paused"
    assert (driver.call(agent, "resume", "r", context=log).unwrap(), log) == ("Done.", ["refunded"])


@pytest.mark.parametrize("in_sub_agent", [False, True])
@pytest.mark.parametrize("refuses", [False, True])
def test_what_an_interceptor_redacts_is_not_stored(store, driver, in_sub_agent, refuses):
    def redact(step):
        if isinstance(step.effect, CallTool):
            outcome = yield step.effect
            if refuses:
                raise ToolError("Withheld.")
            return replace(outcome, value=f"{outcome.value.replace('4111', '****')}!")
        if isinstance(step.effect, CallModel):
            yield step.effect

    made = []
    card = tool(lambda: made.append(1) or "Card 4111", name="card")
    model = ScriptedModel([calls(("card", {})), ModelError("Down."), "Done."])
    agent = ChatAgent(model, tools=[card], interceptors=[redact], store=store)
    if in_sub_agent:
        outer = ScriptedModel([calls(("ChatAgent", {"task": "Look."})), "Done."])
        agent = ChatAgent(outer, tools=[agent.as_tool()], store=store)
    driver.run(agent, "Look.", thread="t", run_id="r")
    assert "4111" not in repr([store.steps("r"), store.messages("t")])
    assert (driver.call(agent, "resume", "r").unwrap(), made) == ("Done.", [1])
    assert model.requests[-1].messages[-1].parts[0].content == ("ToolError: Withheld." if refuses else "Card ****!")
    assert "4111" not in repr([store.steps("r"), store.messages("t")])
