"""What holds for every way of calling."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import date

import pandas as pd
import pytest
from pydantic import BaseModel, Field

from codeagent import AgentError, ChatAgent, CodeAgent, ErrorCode, ModelError, ParsedAgent, RunContext, ToolError, tool
from codeagent.core.model import Delta
from codeagent.serve import router
from codeagent.serve.runs import failure_of
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.runtimes import has_ended, wait_until
from tests.support.serving import EVERYTHING, TRANSPORTS, HeldModel, ag_ui_body, mounted, talking, user_header

SECRET = "sk-canary at http://model.internal/v1 in /srv/private"


class Invoice(BaseModel):
    total: float
    due: date = Field(alias="dueDate")


@contextmanager
def started(client, transport):
    """A run whose client leaves at the end of the block."""
    if transport == "websocket":
        with talking(client) as talk:
            talk.send("run", input="go")
            yield
        return
    path, body = ("/run", {"input": "go"}) if transport == "post" else ("/ag-ui", ag_ui_body("go"))
    text = json.dumps(body)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = (
            f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
        )
        connection.sendall(f"{head}\r\n\r\n{text}".encode())
        yield


def test_a_typed_answer(ask):
    with mounted(ParsedAgent(Invoice, ScriptedModel(['{"total": 3.5, "dueDate": "2027-01-31"}']))) as client:
        reply = ask(client, "the invoice")
    assert reply["output"] == {"total": 3.5, "dueDate": "2027-01-31"}
    assert reply["usage"]["model_calls"] == 1


def test_code_gives_its_table_output_and_files(ask):
    code = "print('hi')\nopen('a.bin', 'wb').write(bytes([251, 255]))\nresult = df[df.n > 1]"
    agent = CodeAgent(writes(code), output_type=pd.DataFrame, symbols={"df": pd.DataFrame({"n": [1, 2]})})
    with mounted(agent, show=["code"]) as client:
        reply = ask(client, "rows over 1")
        assert client.get("/openapi.json").status_code == 200
    assert (reply["output"], reply["stdout"]) == ([{"n": 2}], "hi\n")
    assert base64.b64decode(reply["artifacts"][0]["data"], validate=True) == bytes([251, 255])


def test_errors_carry_the_code_and_nothing_private(ask, caplog):
    errors = [*(AgentError(SECRET, code=code) for code in ErrorCode), RuntimeError(SECRET), ValueError(SECRET)]
    with mounted(ChatAgent(ScriptedModel(errors))) as client:
        replies = [ask(client, "hi") for _ in errors]
    assert [each["error"]["code"] for each in replies] == [*ErrorCode, "UNEXPECTED_ERROR", "UNEXPECTED_ERROR"]
    for word in ("canary", "internal", "/srv", "Traceback", "scripted"):
        assert not any(word in each["wire"] for each in replies)
    assert caplog.text.count(SECRET) >= len(errors)


def test_retries_and_failed_tools_tell_nothing_private(ask):
    def look():
        raise ToolError(SECRET)

    model = ScriptedModel([ModelError(SECRET, retryable=True), calls(("look", {})), "fine"])
    with mounted(ChatAgent(model, tools=[look]), show=EVERYTHING) as client:
        reply = ask(client, "hi")
    assert reply["output"] == "fine"
    assert "canary" not in reply["wire"]


def test_failed_code_tells_no_host_path(ask, tmp_path):
    agent = CodeAgent(writes("open(folder / 'absent')"), symbols={"folder": tmp_path}, fix_iterations=0, fix_retries=0)
    with mounted(agent, show=EVERYTHING) as client:
        reply = ask(client, "read")
    assert reply["error"]["code"] == "SANDBOX_EXECUTION_FAILED"
    assert tmp_path.name not in reply["wire"]


def test_an_answer_that_json_cannot_hold_is_an_error(ask):
    with mounted(CodeAgent(writes("result = chr(0xD800)"))) as client:
        assert ask(client, "x")["error"]["code"] == "UNEXPECTED_ERROR"


def test_only_faults_of_the_server_are_a_500():
    statuses = {code: failure_of(AgentError("", code=code)).status for code in ErrorCode}
    assert {code for code, status in statuses.items() if status == 500} == {"CONFIGURATION_ERROR", "UNEXPECTED_ERROR"}
    paused = ("APPROVAL_PENDING", "TOOL_OUTCOME_UNKNOWN", "RUN_CONFLICT", "RUN_DIVERGED")
    assert [statuses[code] for code in (*paused, "RUN_NOT_FOUND", "STORE_UNAVAILABLE")] == [409] * 4 + [404, 503]


def test_the_identity_is_the_scope(ask):
    seen = []

    def note(context: RunContext):
        seen.append(context.scope)

    model = ScriptedModel([calls(("note", {})), "ok"])
    with mounted(ChatAgent(model, tools=[note]), identity=user_header) as client:
        ask(client, "hi", {"x-user": "ada"})
    assert seen == ["ada"]


@pytest.mark.parametrize(("approver", "refunds"), [(None, []), (lambda _: True, [5])])
def test_only_the_agents_approver_approves(ask, approver, refunds):
    made = []
    refund = tool(lambda amount: made.append(amount), name="refund", requires_approval=True)
    model = ScriptedModel([calls(("refund", {"amount": 5})), "ok"])
    with mounted(ChatAgent(model, tools=[refund], approver=approver)) as client:
        assert ask(client, "refund me")["output"] == "ok"
    assert made == refunds


def test_code_that_needs_approval_is_denied(ask):
    ran = []
    with mounted(CodeAgent(writes("note()"), symbols={"note": lambda: ran.append(1)}, approve=True)) as client:
        assert ask(client, "go")["error"]["code"] == "APPROVAL_DENIED"
    assert ran == []


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_disconnect_kills_the_sandbox_and_frees_the_slot(transport):
    pids = []
    model = writes("import os\nreport(os.getpid())\nwhile True: pass", "7")
    with mounted(CodeAgent(model, symbols={"report": lambda pid: pids.append(pid)}), max_runs=1) as client:
        with started(client, transport):
            wait_until(lambda: pids)
            assert not has_ended(pids[0])
        wait_until(lambda: has_ended(pids[0]))
        wait_until(lambda: client.post("/run", json={"input": "again"}).json().get("output") == 7)


def test_a_client_that_stops_reading_loses_its_slot(monkeypatch):
    monkeypatch.setattr(router, "CLIENT_TIMEOUT_SECONDS", 0.5)

    class Endless(ScriptedModel):
        async def stream_async(self, request, options):
            self.requests.append(request)
            while True:
                yield Delta("x" * 10_000)

    model = Endless(["short"])
    with mounted(ChatAgent(model), max_runs=1) as client, started(client, "sse"):
        wait_until(lambda: model.requests)
        wait_until(lambda: client.post("/run", json={"input": "x"}).status_code == 200)


def test_all_transports_share_one_cap():
    model = HeldModel()
    with mounted(ChatAgent(model), max_runs=3) as client, ExitStack() as runs:
        for transport in TRANSPORTS:
            runs.enter_context(started(client, transport))
        wait_until(lambda: model.waiting == 3)
        for refused in (client.post("/run", json={"input": "x"}), client.post("/ag-ui", json=ag_ui_body("x"))):
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert TRANSPORTS["websocket"](client, "x")["error"]["code"] == "SERVER_BUSY"
        runs.close()
        wait_until(lambda: model.waiting == 0)
        assert model.requests == []


def test_concurrent_runs_get_their_own_answers(ask):
    model = ScriptedModel(lambda request: request.messages[-1].text * 5)
    with mounted(ChatAgent(model), max_runs=8) as client, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: ask(client, f"{n};")["output"], range(48)))
    assert replies == [f"{n};" * 5 for n in range(48)]
