import pytest
from fastapi import Depends
from fastapi.security import HTTPBearer
from websockets.exceptions import ConnectionClosed, InvalidStatus

from codeagent import ChatAgent, CodeAgent, tool
from codeagent.serve import router, websocket
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.runtimes import has_ended, wait_until
from tests.support.serving import HeldModel, mounted, talking, user_header


def refunding(made, **options):
    refund = tool(lambda amount: made.append(amount), name="refund", requires_approval=True)
    return ChatAgent(ScriptedModel([calls(("refund", {"amount": 5})), "All done."]), tools=[refund], **options)


@pytest.mark.parametrize("approved", [True, False])
def test_the_client_decides(approved):
    made = []
    with (
        mounted(refunding(made), callers_approve=True, show=["drafts"]) as client,
        talking(client) as talk,
        talking(client) as other,
    ):
        talk.send("run", input="refund me")
        asked = talk.until("approval")[-1]["value"]
        assert (asked["tool"], asked["arguments"]) == ("refund", {"amount": 5})
        other.send("approval", id=asked["id"], approved=True)
        other.until("refused")
        talk.send("approval", id=asked["id"], approved="yes")
        talk.until("refused")
        assert made == []
        talk.send("approval", id=asked["id"], approved=approved)
        events = talk.until("RUN_FINISHED")
    assert made == [5] * approved
    assert [each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT"] == ["All ", "done", "."]


def test_the_client_cannot_overrule_the_agents_approver():
    made = []
    with mounted(refunding(made, approver=lambda _: False), callers_approve=True) as client, talking(client) as talk:
        assert "approval" not in [each.get("name") for each in talk.run("refund me")]
    assert made == []


def test_silence_denies(monkeypatch):
    monkeypatch.setattr(websocket, "APPROVAL_SECONDS", 0.01)
    made = []
    with mounted(refunding(made), callers_approve=True) as client, talking(client) as talk:
        assert talk.run("refund me")[-1]["type"] == "RUN_FINISHED"
    assert made == []


def test_an_idle_socket_is_closed_and_a_busy_one_is_not(monkeypatch):
    monkeypatch.setattr(websocket, "IDLE_SECONDS", 0.5)
    model = HeldModel()
    with mounted(ChatAgent(model)) as client, talking(client) as busy:
        busy.send("run", input="x")
        for _ in range(2):
            with pytest.raises(ConnectionClosed, match="IDLE"), talking(client) as idle:
                idle.until("RUN_STARTED")
        model.go.set()
        assert busy.until("RUN_FINISHED")[-1]["result"]["output"] == "done"


def test_code_is_approved_and_cancelled_and_the_socket_goes_on():
    model = writes("import os\nprint(os.getpid(), flush=True)\nwhile True: pass", "1")
    with (
        mounted(CodeAgent(model, approve=True), max_runs=1, callers_approve=True, show=["code"]) as client,
        talking(client) as talk,
    ):
        talk.send("run", input="spin")
        asked = talk.until("approval")[-1]["value"]
        assert "while True" in asked["code"]
        talk.send("approval", id=asked["id"], approved=True)
        pid = int(talk.until("output")[-1]["value"])
        talk.send("cancel")
        assert talk.until("RUN_FINISHED")[-1]["outcome"] == {"type": "cancelled"}
        wait_until(lambda: has_ended(pid))
        talk.send("run", input="again")
        talk.send("approval", id=talk.until("approval")[-1]["value"]["id"], approved=False)
        assert talk.until("RUN_ERROR")[-1]["code"] == "APPROVAL_DENIED"


def test_a_cancel_at_any_moment_ends_the_run_once():
    with mounted(ChatAgent(HeldModel()), max_runs=1) as client, talking(client) as talk:
        for _ in range(20):
            talk.send("run", input="x")
            talk.send("cancel")
            talk.send("cancel")
            assert [each["type"] for each in talk.until("RUN_FINISHED", "RUN_ERROR")] == ["RUN_STARTED", "RUN_FINISHED"]


def test_bad_messages_leave_the_run_alone():
    model = HeldModel()
    with mounted(ChatAgent(model), max_body_bytes=200) as client, talking(client) as talk:
        talk.send("run", input="x")
        bad = {
            "{": "INVALID_INPUT",
            b"\xff": "INVALID_INPUT",
            '{"type": "run", "input": "x", "model": "other"}': "INVALID_INPUT",
            '{"type": "run", "input": "x"}': "RUN_CONFLICT",
            "é" * 101: "REQUEST_TOO_LARGE",
        }
        for message, code in bad.items():
            talk.socket.send(message)
            assert talk.until("refused")[-1]["value"]["code"] == code
        model.go.set()
        assert talk.until("RUN_FINISHED")[-1]["result"]["output"] == "done"


def test_pages_of_other_sites_are_refused():
    with mounted(ChatAgent(ScriptedModel(lambda _: "ok")), origins=["https://app.test"]) as client:
        for origin in ("https://app.test", str(client.base_url).rstrip("/")):
            with talking(client, origin=origin) as talk:
                assert talk.run("x")[-1]["result"]["output"] == "ok"
        for origin in ("https://other.test", "null", "http://127.0.0.1:1", "http://["):
            with pytest.raises(InvalidStatus, match="403"), talking(client, origin=origin):
                pass


def test_unknown_callers_and_too_many_sockets_are_closed(monkeypatch):
    monkeypatch.setattr(router, "MOST_RUNS", 1)
    ada = {"additional_headers": {"x-user": "ada"}}
    with mounted(ChatAgent(ScriptedModel(["ok"])), identity=user_header) as client:
        with pytest.raises(ConnectionClosed, match="UNAUTHORIZED"), talking(client) as talk:
            talk.until("RUN_STARTED")
        with talking(client, **ada) as first:
            first.run("x")
            with pytest.raises(ConnectionClosed, match="SERVER_BUSY"), talking(client, **ada) as second:
                second.until("RUN_STARTED")


def test_fastapis_own_bearer_scheme_serves_as_identity():
    def user(bearer=Depends(HTTPBearer())):  # noqa: B008
        return bearer.credentials

    with mounted(ChatAgent(ScriptedModel(["ok"])), identity=user) as client:
        with pytest.raises(InvalidStatus), talking(client):
            pass
        with talking(client, additional_headers={"authorization": "Bearer ada"}) as talk:
            assert talk.run("x")[-1]["result"]["output"] == "ok"
