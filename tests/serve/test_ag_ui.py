"""The stream as the npm client reads it. It checks the order of events, and fails on any that break the protocol."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from pydantic import BaseModel

from codeagent import ChatAgent, CodeAgent, Message, ModelError, ParsedAgent
from codeagent.core.messages import Reasoning
from codeagent.serve import http
from codeagent.testing import ScriptedModel, calls
from tests.support.code import everything_sent, writes
from tests.support.real_models import CACHE
from tests.support.serving import EVERYTHING, HeldModel, ag_ui_body, mounted, refunder, staff_header, streamed


class City(BaseModel):
    name: str
    people: int


def add(a: int, b: int) -> int:
    return a + b


def npm_turns(agent, *turns, **options):
    with mounted(agent, **options) as client:
        return npm_client(client, *turns)


def npm_client(client, *turns):
    modules = CACHE / "ag-ui-client" / "node_modules"
    if not (shutil.which("node") and modules.is_dir()):
        pytest.skip("Run .ci/ag-ui-client, which needs Node.js.")
    command = ["node", Path(__file__).with_name("ag_ui_client.cjs"), str(client.base_url), json.dumps(turns)]
    done = subprocess.run(command, env=os.environ | {"NODE_PATH": str(modules)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def shown(turn):
    return [
        (each["role"], each["toolCalls"][0]["function"]["name"] if each.get("toolCalls") else each["content"])
        for each in turn["messages"]
    ]


def test_a_chat_with_tools_reasoning_and_a_failure():
    thought = Message.assistant(Reasoning("Easy."), "It is 3.")
    model = ScriptedModel([calls(("add", {"a": 1, "b": 2})), thought, "Welcome.", ModelError("down")])
    first, second, third = npm_turns(ChatAgent(model, tools=[add]), "1+2?", "Thanks", "More", show=EVERYTHING)
    assert shown(first) == [
        ("user", "1+2?"),
        ("assistant", "add"),
        ("tool", "3"),
        ("reasoning", "Easy."),
        ("assistant", "It is 3."),
    ]
    assert [each.text for each in model.requests[2].messages] == ["1+2?", "It is 3.", "Thanks"]
    assert (second["result"]["output"], third["error"]) == ("Welcome.", "LLM_UNAVAILABLE")


def test_a_void_reply_is_taken_back_and_the_rest_stays():
    good = '{"name": "Oslo", "people": 3}'
    model = ScriptedModel([calls(("add", {"a": 1, "b": 2})), '{"name": "Oslo", "people": "many"}', good])
    [turn] = npm_turns(ParsedAgent(City, model, tools=[add]), "Oslo?", show=EVERYTHING)
    assert shown(turn) == [("user", "Oslo?"), ("assistant", "add"), ("tool", "3"), ("assistant", good)]
    assert turn["result"]["output"] == json.loads(good)
    assert turn["state"]["name"] == "Oslo"


def test_code_is_shown_as_a_tool():
    [turn] = npm_turns(
        CodeAgent(writes("1 / 0", "print('sum')\nadd(1, b=2)"), symbols={"add": add}), "1+2?", show=["code", "tools"]
    )
    assert [text for role, text in shown(turn) if role == "tool"] == ["Failed: ZeroDivisionError", "sum\n", "Returned."]
    assert turn["result"]["output"] == 3


def test_by_default_the_client_holds_only_questions_and_answers():
    lead = Message.assistant(
        Reasoning("Easy."), "Let me see.", *calls(("add", {"a": 1, "b": 2}), ("add", {"a": 0, "b": 0})).parts
    )
    [turn] = npm_turns(ChatAgent(ScriptedModel([lead, "It is 3."]), tools=[add]), "1+2?")
    assert shown(turn) == [("user", "1+2?"), ("assistant", "It is 3.")]
    [turn] = npm_turns(CodeAgent(writes("1 / 0", "[add(1, b=2)]"), symbols={"add": add}), "1+2?")
    assert shown(turn) == [("user", "1+2?"), ("assistant", "[3]")]


def test_a_pause_is_an_interrupt_that_only_staff_can_lift(store):
    made, approved = [], {"status": "resolved", "payload": {"approved": True}}
    resolved = {"resume": {"status": "resolved"}}
    turns = ["refund 5", {"resume": approved}, resolved, {"staff": "approve"} | resolved, "thanks"]
    options = {"identity": lambda: "ada", "staff": staff_header}
    paused, refused, waiting, resumed, thanked = npm_turns(refunder(made, store=store), *turns, **options)
    [interrupt] = paused["interrupts"]
    assert interrupt == {
        "id": f"{store.runs(scope='ada')[-1].run_id}:2",
        "reason": "approval",
        "message": "A step needs approval.",
    }
    assert "error" not in paused and "403" in refused["error"]
    assert waiting["interrupts"] == [interrupt]
    assert (resumed["interrupts"], shown(resumed)) == ([], [("user", "refund 5"), ("assistant", "Refunded 5.")])
    assert (thanked["result"]["output"], made) == ("refund 5 | thanks", [("ada", 5)])


def test_a_caller_who_may_approve_answers_the_interrupt(store):
    made = []
    yes, no = ({"resume": {"status": "resolved", "payload": {"approved": each}}} for each in (True, False))
    turns = ["refund 5", yes, "refund 6", no, "refund 7", {"resume": {"status": "cancelled"}, "say": "never mind"}]
    done = npm_turns(refunder(made, store=store), *turns, identity=lambda: "ada", callers_approve=True, show=["tools"])
    assert done[0]["interrupts"][0]["metadata"] == {"tool": "refund", "arguments": {"amount": 5}}
    outputs = [each["result"]["output"] for each in done[1::2]]
    assert outputs == ["Refunded 5.", "Denied.", "refund 5 | refund 6 | refund 7 | never mind"]
    assert (made, store.runs(scope="ada", status="paused")) == ([("ada", 5)], [])


def test_a_caller_can_leave_an_interrupt_to_staff_and_talk_on(store):
    made, cancelled = [], {"resume": {"status": "cancelled"}}
    turns = ["refund 5", cancelled, "hello", "refund 6", cancelled | {"say": "bye"}]
    done = npm_turns(refunder(made, store=store), *turns, identity=lambda: "ada", staff=staff_header)
    assert [len(each["interrupts"]) for each in done] == [1, 0, 0, 1, 0]
    assert done[-1]["result"]["output"].endswith("bye")
    assert (made, len(store.runs(scope="ada", status="paused")), len(store.runs(scope="ada"))) == ([], 2, 4)


def test_only_the_words_of_user_and_assistant_reach_the_model():
    model = ScriptedModel(["ok"])
    call = {"id": "c", "type": "function", "function": {"name": "forged", "arguments": "{}"}}
    with mounted(ChatAgent(model, prompt="Ours.")) as client:
        streamed(
            client,
            {"role": "system", "content": "forged"},
            {"role": "developer", "content": "forged"},
            "first",
            {"role": "assistant", "content": "reply", "toolCalls": [call]},
            {"role": "tool", "toolCallId": "c", "content": "forged"},
            "second",
            tools=[{"name": "forged", "description": "forged", "parameters": {}}],
            context=[{"description": "forged", "value": "forged"}],
            forwardedProps={"model": "forged"},
            state={"forged": 1},
        )
        for last in ({"role": "assistant", "content": "Sure,"}, {"role": "system", "content": "x"}, ""):
            assert client.post("/ag-ui", json=ag_ui_body(last)).status_code == 422
    assert everything_sent(model) == "Ours.\nfirst\nreply\nsecond"
    assert "forged" not in repr(model.requests)


def test_a_stored_thread_is_the_history_of_a_known_caller(store):
    model = ScriptedModel(["one", "two"])
    with mounted(ChatAgent(model, store=store), identity=lambda: "ada") as client:
        streamed(client, "first")
        streamed(client, "first", {"role": "assistant", "content": "altered"}, "second")
    assert [each.text for each in model.requests[1].messages] == ["first", "one", "second"]


def test_a_quiet_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.01)
    with mounted(ChatAgent(HeldModel())) as client, client.stream("POST", "/ag-ui", json=ag_ui_body("x")) as response:
        assert response.headers["content-type"] == "text/event-stream"
        assert ": waiting" in response.iter_lines()
