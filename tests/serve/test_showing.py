"""A caller gets the answer. All else that a run holds is marked with "canary" here, and must be opted into."""

import json
from dataclasses import dataclass, replace

import pandas as pd
import pytest
from pydantic import BaseModel, Field

from codeagent import ChatAgent, CodeAgent, Message, ParsedAgent
from codeagent.agents.base import BaseAgent
from codeagent.core.effects import CallModel, Flow
from codeagent.core.messages import Reasoning
from codeagent.teams import Plan, Task, Team, TreeOfThought, workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.serving import EVERYTHING, mounted, streamed

ROWS = pd.DataFrame({"name": ["canary-row"], "n": [7]})
PRINT_AND_FILE = "print(df)\nopen('a.txt', 'w').write('a')\nresult = [object()]"


class Price(BaseModel):
    euros: int
    margin: str = Field("", exclude=True)


@dataclass
class Both:
    price: object
    totals: list


class Composed(BaseAgent):
    def flow(self, input, messages, run):
        return Both((yield from two_stage().subflow(input, run)), [(yield from private().subflow(input, run))])


class Forwarding(BaseAgent):
    def flow(self, input, messages, run):
        return (yield from private("print(df)").subflow(input, run))


def canary_tool(key: str) -> str:
    return "canary-result"


def with_tools(**options):
    call = calls(("canary_tool", {"key": "canary-argument"}))
    lead = Message.assistant(Reasoning("canary-thought"), "canary-lead", *call.parts)
    return ChatAgent(ScriptedModel([lead, "Seven."]), tools=[canary_tool], prompt="canary-prompt", **options)


def two_stage(**options):
    replies = ["canary-draft", '{"euros": "canary-mistake"}', '{"euros": 7, "margin": "canary-margin"}']
    return ParsedAgent(Price, ScriptedModel(replies), single_stage=False, **options)


def private(last="print(df)\nresult = int(df.n.sum())  # canary-code", **options):
    model = writes("raise ValueError(df.name[0])", last)
    return CodeAgent(model, symbols={"df": ROWS}, code_prefix="key = 'canary-prefix'", **{"private": True} | options)


def delegating(**options):
    model = ScriptedModel([calls(("helper", {"task": "canary-task"})), "Seven."])
    return ChatAgent(model, tools=[with_tools(name="helper").as_tool()], **options)


def redacting(**options):
    def redact(step):
        if isinstance(step.effect, CallModel):
            return replace((yield step.effect), message=Message.assistant("Seven."))

    return ChatAgent(ScriptedModel(["canary-card"]), interceptors=[redact], **options)


def searching(**options):
    search = TreeOfThought(ScriptedModel(['["canary-thought", "Seven."]']), score=lambda each: each.text == "Seven.")
    return Plan([Task("search", search)], **options)


def in_a_team(make):
    return lambda **options: Team([make(), ChatAgent(ScriptedModel([]))], **options)


def in_a_plan(make):
    return lambda **options: Plan([Task("a", make())], **options)


def printing():
    return CodeAgent(writes("print(7)"))


class Holder(BaseModel):
    held: object


def wrapping(wrap, make):
    return lambda **options: workflow(
        lambda text, run: wrap((yield from make().subflow(text, run))), name="w", **options
    )


class Costed(Price):
    cost: str = "canary-cost"


@workflow
def pricing(text, run) -> Flow[Price]:
    yield from two_stage().subflow("How much?", run)
    return Costed(euros=7)


@workflow
def planning(text, run):
    yield from ()
    return [Task("b", pricing)]


PRICED = {"b": {"euros": 7}}
AGENTS = {
    "subclass in a plan": (in_a_plan(lambda: pricing), {"a": {"euros": 7}}),
    "subclass in a subtask": (in_a_plan(lambda: planning), {"a": PRICED}),
    "subclass in a written plan": (lambda **options: Plan(planning, **options), PRICED),
    "subclass in a plan in a list": (wrapping(lambda each: [each], lambda: Plan(planning)), [PRICED]),
    "subclass in a plan in a record": (
        wrapping(lambda each: Holder(held=each), lambda: Plan(planning)),
        {"held": PRICED},
    ),
    "subclass in copied results": (wrapping(dict, lambda: Plan(planning)), PRICED),
    "subclass taken out of results": (wrapping(lambda each: each["b"], lambda: Plan(planning)), {"euros": 7}),
    "subclass from a workflow": (
        wrapping(lambda each: Both(each, []), lambda: pricing),
        {"price": {"euros": 7}, "totals": []},
    ),
    "open print in a plan": (in_a_plan(printing), {"a": "7"}),
    "private print in a plan": (in_a_plan(lambda: private("print(df)")), {"a": None}),
    "open print in a record": (wrapping(lambda each: Both(each, []), printing), {"price": "7", "totals": []}),
    "open print beside a private member": (lambda **options: Team([printing(), private()], **options), "7"),
    "private print beside a file": (lambda **options: private(PRINT_AND_FILE, **options), None),
    "result in a model": (wrapping(lambda each: Holder(held=[each]), two_stage), {"held": [{"euros": 7}]}),
    "unrun code in a plan": (in_a_plan(lambda: CodeAgent(writes("x = 7"), auto_evaluate=False)), {"a": "x = 7"}),
    "tree in a plan": (searching, {"search": "Seven."}),
    "open print in a team": (in_a_team(lambda: CodeAgent(writes("print(7)"))), "7"),
    "private print in a team": (in_a_team(lambda: private("print(df)")), None),
    "forwarded print in a team": (in_a_team(Forwarding), None),
    "tools": (with_tools, "Seven."),
    "two stages": (two_stage, {"euros": 7}),
    "private code": (private, 7),
    "open code": (lambda **options: private(private=False, **options), 7),
    "private print": (lambda **options: private("print(df)", **options), None),
    "forwarded print": (Forwarding, None),
    "sub-agent": (delegating, "Seven."),
    "interceptor": (redacting, "Seven."),
    "composed": (Composed, {"price": {"euros": 7}, "totals": [7]}),
}


@pytest.mark.parametrize(("make", "output"), AGENTS.values(), ids=AGENTS.keys())
def test_only_the_answer_is_sent(ask, make, output):
    with mounted(make()) as client:
        reply = ask(client, "How much?")
    assert (reply["output"], reply["usage"]["model_calls"] > 0) == (output, True)
    assert "canary" not in reply["wire"]


@pytest.mark.parametrize(("make", "output"), AGENTS.values(), ids=AGENTS.keys())
def test_only_the_question_and_the_answer_are_read_back(store, make, output):
    with mounted(make(store=store)) as client:
        reply = client.post("/run", json={"input": "How much?"}).json()
        thread = client.get(f"/threads/{reply['thread']}")
        assert client.get(f"/runs/{reply['run_id']}").json() == reply
    assert [(each["input"], each["output"]) for each in thread.json()["turns"]] == [("How much?", output)]
    assert "canary" not in thread.text


@pytest.mark.parametrize(
    ("show", "make", "words"),
    [
        ("tools", with_tools, {"argument", "result"}),
        ("reasoning", with_tools, {"thought"}),
        ("drafts", with_tools, {"lead"}),
        ("code", with_tools, set()),
        ("code", private, {"prefix", "row", "code"}),
        ("tools", private, set()),
        (EVERYTHING, delegating, {"task"}),
    ],
)
def test_each_detail_is_shown_on_its_own(show, make, words):
    with mounted(make(), show=show) as client:
        events = streamed(client, "How much?")
    wire = json.dumps(events) + "".join(each.get("delta", "") for each in events)
    kinds = ("argument", "result", "thought", "lead", "prefix", "row", "code", "task", "prompt")
    assert {word for word in kinds if f"canary-{word}" in wire} == words


def test_progress_is_bare_and_a_plain_chat_streams_its_answer():
    with mounted(with_tools()) as client:
        events = streamed(client, "How much?")
    assert events[1:3] == [{"type": kind, "stepName": "tool"} for kind in ("STEP_STARTED", "STEP_FINISHED")]
    assert [each["delta"] for each in events if "delta" in each] == ["Seven."]
    with mounted(ChatAgent(ScriptedModel(["All done."]))) as client:
        assert [each["delta"] for each in streamed(client, "x") if "delta" in each] == ["All ", "done", "."]


def test_what_open_code_prints_in_place_of_a_value_is_its_answer(ask):
    with mounted(CodeAgent(writes("print(6 * 7)"))) as client:
        assert ask(client, "x")["output"] == "42"


@pytest.mark.parametrize("show", [(), ["reasoning"]])
def test_the_reason_for_no_answer_is_reasoning(ask, show):
    with mounted(private("raise NoAnswer(df.name[0])"), show=show) as client:
        reply = ask(client, "x")
    assert (reply["error"]["code"], "canary-row" in reply["wire"]) == ("NO_ANSWER", bool(show))
