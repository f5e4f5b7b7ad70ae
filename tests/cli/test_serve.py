import json
import os
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus

from benchmarks.model_server import model_server, person
from codeagent.cli import main
from codeagent.learning import Prompts
from tests.support.model_server import ModelServer
from tests.support.serving import client_of, serve_command, talking
from tests.support.windows import press_ctrl_c, windows_lacks

ADA, BOB, SAM = "a" * 16, "b" * 16, "s" * 16
AGENTS = """
from typing import Protocol

from codeagent import ChatAgent, ProxyAgent
from codeagent.testing import ScriptedModel
from tests.support.serving import refunder

class Notes(Protocol):
    def add(self, text: str) -> int: ...

count = ScriptedModel(lambda request: str((len(request.messages) + 1) // 2))
chat = ChatAgent(count, store="runs.db")
notes = ProxyAgent(Notes, ScriptedModel(lambda request: str(len(request.messages) // 2)), stateful=True)
support = refunder([], store="runs.db")
twin = refunder([], store="runs.db")
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(AGENTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CODEAGENT_TOKENS", raising=False)
    monkeypatch.delenv("CODEAGENT_STAFF_TOKENS", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def test_a_local_server_checks_host_and_origin():
    options = ["--allow-host", "Agents.test", "--allow-origin", "http://app.test"]
    with serve_command("served.py:chat", "served:notes", *options) as (url, process), client_of(url) as client:

        def post(**headers):
            return client.post("/chat/run", json={"input": "x"}, headers=headers)

        assert url.startswith("http://127.0.0.1:")
        assert [client.post("/notes/add", json={"text": "x"}).json() for _ in range(2)] == [1, 2]
        for host in ("localhost:1", "[::1]:1", "agents.test"):
            assert post(host=host).json()["output"] == "1"
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "["):
            assert post(host=host).json()["error"]["code"] == "FORBIDDEN_HOST"
        assert client.get("/openapi.json", headers={"host": "other.test"}).status_code == 403
        assert post(origin=url).status_code == 200
        assert post(origin="http://app.test").headers["access-control-allow-origin"] == "http://app.test"
        for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
            assert post(origin=origin).json()["error"]["code"] == "FORBIDDEN_ORIGIN"
        press_ctrl_c(process)
        assert "Traceback" not in process.stderr.read()


def test_an_agent_file_is_served_under_its_name(tmp_path):
    (tmp_path / "find people.yaml").write_text("version: 1\nkind: chat\nmodel: compatible:instant\n")
    with model_server() as model_url:
        env = os.environ | {"CODEAGENT_BASE_URL": model_url}
        with serve_command("find people.yaml", env=env) as (url, _), client_of(url) as client:
            assert json.loads(client.post("/find-people/run", json={"input": "She is 36"}).json()["output"]) == person(
                36
            )


def test_each_file_takes_its_variables_and_the_named_project(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "canary-key")
    for name in "ab":
        text = f"version: 1\nkind: chat\nvariables:\n  required: [{name}]\nprompt: Say {{{{{name}}}}}"
        (tmp_path / f"{name}.yaml").write_text(text)
    options = ["--var", "a=1", "--var", "b=2", "--model", "lab:x", "--project", "lab.yaml"]
    with ModelServer("Hello") as server:
        backend = f"{{provider: compatible, base_url: '{server.url}/v1', api_key_env: LAB_KEY}}"
        (tmp_path / "lab.yaml").write_text(f"version: 1\nbackends:\n  lab: {backend}")
        with serve_command("a.yaml", "b.yaml", *options) as (url, _), client_of(url) as client:
            assert {client.post(f"/{name}/run", json={"input": "x"}).json()["output"] for name in "ab"} == {"Hello"}
    assert [request.body["messages"][0]["content"] for request in server.requests] == ["Say 1", "Say 2"]
    assert server.requests[0].headers["authorization"] == "Bearer canary-key"


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["served:notes"], "Two agents would be served at /notes"),
        (["--var", "a=1"], "given for a, which is no variable"),
        (["--model", "ollama:x"], "are for agent files"),
        (["--store", "other.db"], "are for agent files"),
        (["--show", "tools,all"], "'all' cannot be shown"),
        (["served:support", "served:twin", "--callers-approve"], "Two agents have the same name"),
    ],
)
def test_what_would_have_no_effect_is_refused(more, said, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "served.py:notes", *more, "--port", "0"])
    assert said in capsys.readouterr().err


def test_each_token_is_a_caller():
    env = os.environ | {"CODEAGENT_TOKENS": f"{ADA}, {BOB}"}
    with serve_command("served.py:chat", env=env) as (url, _), client_of(url) as client:

        def post(authorization):
            return client.post(
                "/chat/run", json={"input": "x", "thread": "t"}, headers={"authorization": authorization}
            )

        assert [post(f"Bearer {token}").json()["output"] for token in (ADA, ADA, BOB)] == ["1", "2", "1"]
        assert {post(wrong).status_code for wrong in ("", "Bearer", ADA, f"Basic {ADA}", f"Bearer {ADA}a")} == {401}
        assert client.get("/openapi.json").status_code == 401
        assert client.get("/openapi.json", headers={"authorization": f"Bearer {ADA}"}).json()["security"]
        with pytest.raises(InvalidStatus), talking(client, "/chat/ws"):
            pass
        with talking(client, "/chat/ws", subprotocols=["bearer", BOB]) as talk:
            assert talk.socket.subprotocol == "bearer"
            assert talk.run("x", thread="t")[-1]["result"]["output"] == "2"


@pytest.mark.parametrize("callers", ["", ADA])
def test_only_a_staff_token_approves(callers):
    env = os.environ | {"CODEAGENT_TOKENS": callers, "CODEAGENT_STAFF_TOKENS": SAM}
    with (
        serve_command("served.py:support", "served.py:notes", env=env) as (url, process),
        client_of(f"{url}/support", {"authorization": f"Bearer {ADA}"}) as ada,
        client_of(f"{url}/support", {"authorization": f"Bearer {SAM}"}) as sam,
    ):
        with talking(ada, "/support/ws", subprotocols=["bearer", ADA]) as talk:
            run_id = talk.run("refund 5")[-1]["result"]["run_id"]
        [run] = sam.get("/staff/runs").json()["runs"]
        named = {"scope": run["scope"], "run_id": run_id}
        decision = named | {"step": run["pending"][0]["step"]}
        assert [each.post("/staff/approve", json=decision).status_code for each in (ada, sam)] == [401, 204]
        assert sam.post("/staff/resume", json=named).json() == ada.get(f"/runs/{run_id}").json()
        assert ada.get(f"/runs/{run_id}").json()["output"] == "Refunded 5."
        assert sam.post("/run", json={"input": "x"}).status_code == (401 if callers else 200)
        process.terminate()
        assert f"approved step 2 of run {run_id}" in process.stderr.read()


@pytest.mark.parametrize(
    ("options", "seen"), [([], set()), (["--callers-approve", "--show", "tools"], {"approval", "TOOL_CALL_ARGS"})]
)
def test_callers_approve_and_see_tools_only_if_told(options, seen, tmp_path):
    (tmp_path / "plain.py").write_text("from tests.support.serving import refunder\nsupport = refunder([])")
    with serve_command("plain.py:support", *options) as (url, _), client_of(url) as client:
        with talking(client, "/support/ws") as talk:
            talk.send("run", input="refund 5")
            events = talk.until("approval", "RUN_FINISHED")
            if asked := events[-1].get("value"):
                talk.send("approval", id=asked["id"], approved=True)
                events += talk.until("RUN_FINISHED")
        assert {each.get("name", each["type"]) for each in events} & {"approval", "TOOL_CALL_ARGS"} == seen


def test_agent_files_get_a_store(tmp_path):
    (tmp_path / "chat.yaml").write_text("version: 1\nkind: chat\nmodel: compatible:x\n")
    with ModelServer("Hello") as server:
        options = ["--store", "files.db", "--base-url", f"{server.url}/v1"]
        with serve_command("chat.yaml", *options) as (url, _), client_of(url) as client:
            thread = client.post("/chat/run", json={"input": "Hi"}).json()["thread"]
            [turn] = client.get(f"/chat/threads/{thread}").json()["turns"]
    assert (turn["input"], turn["output"]) == ("Hi", "Hello")


def test_an_agent_file_s_prompts_are_served(tmp_path):
    (tmp_path / "chat.yaml").write_text("version: 1\nkind: chat\nmodel: compatible:x\nprompts: kept.db\n")
    prompts = Prompts(tmp_path / "kept.db", "chat")
    prompts.deploy(prompts.add("Be brief."))
    with ModelServer("Hello") as server:
        with serve_command("chat.yaml", "--base-url", f"{server.url}/v1") as (url, _), client_of(url) as client:
            run_id = client.post("/chat/run", json={"input": "Hi"}).json()["run_id"]
        assert prompts.trial(run_id, "anonymous").version == 1


@windows_lacks("a limit on open files")
def test_silent_strangers_do_not_shut_out_a_caller():
    import resource

    options = {
        "env": os.environ | {"CODEAGENT_TOKENS": ADA},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    }
    with serve_command("served.py:notes", **options) as (url, process), ExitStack() as stack:
        client = stack.enter_context(client_of(url, {"authorization": f"Bearer {ADA}", "connection": "close"}))
        assert client.post("/notes/add", json={"text": "x"}).json() == 1
        address = ("127.0.0.1", client.base_url.port)
        *_, newest = [stack.enter_context(socket.create_connection(address)) for _ in range(260)]
        assert client.post("/notes/add", json={"text": "x"}).json() == 2
        newest.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert newest.recv(12) == b"HTTP/1.1 401"  # So the caller did not have to wait for the silent to time out.
        process.terminate()
        assert "Too many open files" not in process.stderr.read()


@pytest.mark.parametrize(
    ("staff", "agent", "said"),
    [(ADA, "support", "is in both"), ("short", "support", "under 16"), (SAM, "notes", "no agent has a store")],
)
def test_bad_staff_tokens_are_refused(staff, agent, said, monkeypatch, capsys):
    monkeypatch.setenv("CODEAGENT_TOKENS", ADA)
    monkeypatch.setenv("CODEAGENT_STAFF_TOKENS", staff)
    with pytest.raises(SystemExit):
        main(["serve", f"served.py:{agent}", "--port", "0"])
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "tokens", "said"),
    [
        (["--host", "0.0.0.0"], "", "needs a token"),
        (["--host", "::"], " , ", "needs a token"),
        (["--host", ""], "", "needs a token"),
        (["--host", "name.test"], "", "needs a token"),
        ([], "short", "under 16 characters"),
        (["--allow-origin", "*"], "", "not an origin"),
    ],
)
def test_unsafe_settings_are_refused_before_it_listens(arguments, tokens, said, monkeypatch, capsys):
    monkeypatch.setenv("CODEAGENT_TOKENS", tokens)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listened."))
    with pytest.raises(SystemExit) as stop:
        main(["serve", "served.py:chat", *arguments])
    assert stop.value.code == 2
    assert said in capsys.readouterr().err
