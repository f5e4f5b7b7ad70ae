"""Stored runs under an agent that has changed since."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from codeagent import ChatAgent, CodeAgent, ErrorCode, ModelError, ParsedAgent, RunContext, ToolError, tool
from codeagent.agents import prompts
from codeagent.core.effects import CallModel, CallTool
from codeagent.core.model import ToolSpec
from codeagent.store import pause
from codeagent.testing import ScriptedModel, calls
from codeagent.tools import Toolset
from tests.support.code import writes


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
        with self.log.open("a") as file:
            file.write(f"{line}\n")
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
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other:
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
    assert desk.agent("approval no longer needed").resume("r").error.code == ErrorCode.RUN_DIVERGED
    assert desk.calls() == {"looked up 7": 1}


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
