"""Apps on a real uvicorn on loopback, and clients for them."""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx2
import uvicorn
from fastapi import FastAPI
from starlette.requests import HTTPConnection
from websockets.sync.client import connect

from codeagent import ChatAgent, RunContext, tool
from codeagent.serve import agent_router
from codeagent.serve.app import Access, listen
from codeagent.serve.connections import Connection
from codeagent.testing import ScriptedModel, calls
from tests.support.windows import OWN_CONSOLE


class HeldModel(ScriptedModel):
    """Answers only once `go` is set. `waiting` counts the calls that are in progress."""

    def __init__(self, reply="done"):
        super().__init__(lambda _: reply)
        self.go = threading.Event()
        self.waiting = 0

    async def complete_async(self, request, options):
        await self._wait()
        return self.complete(request, options)

    async def stream_async(self, request, options):
        await self._wait()
        for piece in self.stream(request, options):
            yield piece

    async def _wait(self):
        self.waiting += 1
        try:
            while not self.go.is_set():
                await asyncio.sleep(0.01)
        finally:
            self.waiting -= 1


async def user_header(connection: HTTPConnection):
    return connection.headers.get("x-user")


async def staff_header(connection: HTTPConnection):
    return connection.headers.get("x-staff")


def refunder(made, **options):
    """Asked "refund N", it wants approval to do so, and answers with the result. `made` gets each scope and N."""

    @tool(requires_approval=True)
    def refund(amount: int, context: RunContext) -> str:
        made.append((context.scope, amount))
        return f"Refunded {amount}."

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return "Denied." if last.parts[0].is_error else last.parts[0].content
        if last.text.startswith("refund"):
            return calls(("refund", {"amount": int(last.text.split()[1])}))
        return " | ".join(each.text for each in request.messages if each.role == "user" and each.text)

    return ChatAgent(ScriptedModel(reply), tools=[refund], **{"name": "support"} | options)


@contextmanager
def running(app):
    """Gives a client of the app."""
    server = uvicorn.Server(
        uvicorn.Config(
            app, http=Connection, loop="asyncio", log_config=None, lifespan="off", timeout_graceful_shutdown=5
        )
    )
    with listen("127.0.0.1", 0, Access()) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_of(url) as client:
                client.get("/")
                yield client
        finally:
            server.should_exit = True
            thread.join()


def mounted(agent, **options):
    app = FastAPI()
    app.include_router(agent_router(agent, **options))
    return running(app)


@contextmanager
def serve_command(*arguments, **popen_options):
    """`codeagent serve` on a free port. Gives its URL and its process."""
    command = [sys.executable, "-m", "codeagent", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **OWN_CONSOLE, **popen_options) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving on "), line + process.stderr.read()
            yield line.split()[-1], process
        finally:
            process.terminate()


def client_of(url, headers=None):
    return httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)


def ag_ui_body(*messages, thread="t", **more):
    turns = [{"role": "user", "content": each} if isinstance(each, str) else each for each in messages]
    return {"threadId": thread, "runId": "r", "messages": [{"id": f"m{n}"} | m for n, m in enumerate(turns)], **more}


def events_in(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


def streamed(client, *messages, headers=None, **more):
    response = client.post("/ag-ui", json=ag_ui_body(*messages, **more), headers=headers)
    assert response.status_code == 200, response.text
    return events_in(response.text)


@contextmanager
def talking(client, path="/ws", **options):
    with connect(
        str(client.base_url.copy_with(scheme="ws", path=path)), proxy=None, max_queue=None, **options
    ) as socket:
        yield Talk(socket)


class Talk:
    def __init__(self, socket):
        self.socket = socket

    def send(self, type, **fields):
        self.socket.send(json.dumps({"type": type, **fields}))

    def until(self, *kinds):
        """The events up to the first with one of these types or names."""
        events = []
        while not events or not {events[-1]["type"], events[-1].get("name")} & {*kinds}:
            events.append(json.loads(self.socket.recv(60)))
        return events

    def run(self, input, **fields):
        self.send("run", input=input, **fields)
        return self.until("RUN_FINISHED", "RUN_ERROR")


def _by_post(client, text, headers=None):
    response = client.post("/run", json={"input": text}, headers=headers)
    return response.json() | {"wire": response.text}


def _by_sse(client, text, headers=None):
    return _outcome(streamed(client, text, headers=headers))


def _by_websocket(client, text, headers=None):
    with talking(client, additional_headers=headers) as talk:
        return _outcome(talk.run(text))


def _outcome(events):
    last = events[-1]
    return (last["result"] if last["type"] == "RUN_FINISHED" else {"error": last}) | {"wire": json.dumps(events)}


EVERYTHING = ("tools", "code", "reasoning", "drafts")

# Each gives the reply or {"error": ...}, with all that was received under "wire".
TRANSPORTS = {"post": _by_post, "sse": _by_sse, "websocket": _by_websocket}
