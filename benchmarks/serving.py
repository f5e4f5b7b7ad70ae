"""`codeagent serve`: a typed POST beside its peers behind FastAPI, many runs at once, and idle clients."""

import asyncio
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil

from benchmarks.calls import question, source
from benchmarks.measure import compare, report
from benchmarks.model_server import USAGE, Connection, model_server, person
from tests.support.serving import ag_ui_body, events_in, serve_command

STREAMS, CODE_RUNS, TOKENS, ROUNDS = 500, 50, 100, 5
NOT_READING, SILENT, TOKEN = 30, 260, "t" * 16

PEER = """
import socket, sys, uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

class Body(BaseModel):
    input: str

class Reply(BaseModel):
    output: Answer

app = FastAPI()

@app.post("/agent/run")
async def run(body: Body) -> Reply:
    return Reply(output=await ask_async(body.input))

uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(sys.argv[1]))])
"""
HELD = """
import pandas as pd
from codeagent import ChatAgent, CodeAgent, get_model

chat = ChatAgent(get_model("compatible:chat", base_url=URL))
df = pd.DataFrame({"group": [n % 50 for n in range(10_000)], "n": range(10_000)})
code = CodeAgent(get_model("compatible:code", base_url=URL), output_type=int, symbols={"df": df})
"""
SCRIPTED = """
from codeagent import ChatAgent, Limits
from codeagent.testing import ScriptedModel

chat = ChatAgent(ScriptedModel(lambda request: "x" * int(request.messages[-1].text)), limits=Limits(tokens=10**9))
"""


@contextmanager
def ours(program, name, *options, **popen_options):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "served.py")).write_text(program)
        with serve_command(f"{file}:{name}", *options, **popen_options) as (url, process):
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield f"{url}/{name}", psutil.Process(process.pid)


@contextmanager
def peer(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-c", program + PEER, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/agent"
            finally:
                process.terminate()


async def post(session, url, body):
    """The status, the text and the milliseconds."""
    started = time.perf_counter()
    async with session.post(url, json=body) as response:
        return response.status, await response.text(), (time.perf_counter() - started) * 1000


async def typed_posts(session):
    async def times(url, count, padding=0):
        replies = [await post(session, f"{url}/run", {"input": question(36, padding)}) for _ in range(count)]
        assert all(json.loads(text)["output"] == person(36) for _, text, _ in replies)
        return [milliseconds for *_, milliseconds in replies]

    async def median(url, padding=0):
        return statistics.median(await times(url, 40, padding))

    async def rate(url):
        started = time.perf_counter()
        await asyncio.gather(*(times(url, 4) for _ in range(50)))
        return 200 / (time.perf_counter() - started)

    async def in_turns(work, unit, measure, **how):
        turns = [[await measure(each) for each in (our_url, instructor_url, pydantic_url)] for _ in range(ROUNDS)]
        our_figure, *figures = map(statistics.median, zip(*turns, strict=True))
        names = ("instructor with FastAPI", "pydantic-ai with FastAPI")
        compare(work, unit, our_figure, dict(zip(names, figures, strict=True)), **how)

    with (
        model_server() as url,
        peer(source("instructor", url, "instant", is_async=True) + "Answer = Person") as instructor_url,
        peer(source("pydantic-ai", url, "instant") + "Answer = Person") as pydantic_url,
        ours(source("codeagent", url, "instant"), "agent") as (our_url, _),
    ):
        await in_turns("A typed POST", "ms", median)
        await in_turns("A typed POST, 100 kB of input", "ms", lambda url: median(url, padding=5500))
        await in_turns("Typed POSTs, 50 in flight", "a second", rate, higher_is_better=True)


class HoldingModel(Connection):
    """Keeps each run's last reply back, so that all the runs are open at one moment. A reply names its question."""

    def __init__(self, held):
        self.held = held

    def answer(self, request):
        asked = next(each["content"] for each in request["messages"] if each["role"] == "user")
        number = int(asked.partition("#")[2].split()[0])
        if request["model"] == "chat":
            self.held.append(lambda: self.stream([f"{number} "] * TOKENS))
        elif len(request["messages"]) <= 2:  # A look at the data, whose sandbox stays open.
            self.stream(["```python\nsums = df.groupby('group').n.sum()\nprint(len(sums))\n```"])
        else:
            self.held.append(lambda: self.stream([f"```python\nresult = int(sums[{number}])\n```"]))

    def stream(self, pieces):
        choices = [*({"delta": {"content": each}} for each in pieces), {"delta": {}, "finish_reason": "stop"}]
        events = [json.dumps({"choices": [{"index": 0, **choice}], "usage": USAGE}) for choice in choices]
        self.send(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in (*events, "[DONE]")))


async def held_at_once(session, name, label, count, is_right):
    held = []
    model = await asyncio.get_running_loop().create_server(lambda: HoldingModel(held), "127.0.0.1", 0, backlog=1024)
    program = f"URL = 'http://127.0.0.1:{model.sockets[0].getsockname()[1]}/v1'\n{HELD}"
    with ours(program, name, "--max-runs", str(count)) as (url, process):
        started = time.perf_counter()
        runs = asyncio.gather(*(post(session, f"{url}/ag-ui", ag_ui_body(f"Number #{n}")) for n in range(count)))
        async with asyncio.timeout(60):
            while len(held) < count:
                await asyncio.sleep(0.01)
        opening = time.perf_counter() - started
        megabytes = sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]) / 1e6
        refusals = [await post(session, f"{url}/run", {"input": "One more"}) for _ in range(100)]
        started = time.perf_counter()
        for release in held:
            release()
        replies = await runs
        ending = time.perf_counter() - started
    model.close()
    right = sum(is_right(n, events_in(text)) for n, (_, text, _) in enumerate(replies))
    cost = f"all open in {opening:.1f} s, ended in {ending:.1f} s; {megabytes:,.0f} MB"
    report(f"{count} {label}, open at once", f"{right} right, {count - right} lost", cost)
    refused, median = sum(status == 429 for status, *_ in refusals), statistics.median(ms for *_, ms in refusals)
    report(f"100 requests beyond those {count}", f"{refused} got 429", f"in {median:.2f} ms each")


def has_every_token(number, events):
    text = "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")
    return text == f"{number} " * TOKENS == events[-1].get("result", {}).get("output")


def has_the_sum(number, events):
    return events[-1].get("result", {}).get("output") == sum(range(number, 10_000, 50))


def connected(stack, url):
    return stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))


async def unread_replies():
    body = json.dumps({"input": "23000000"})
    head = (
        f"POST /chat/run HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    )
    with ours(SCRIPTED, "chat") as (url, process), ExitStack() as stack:
        await asyncio.sleep(1)
        before, files, held = process.memory_info().rss, process.num_fds(), []
        for _ in range(NOT_READING):
            connected(stack, url).sendall(f"{head}\r\n\r\n{body}".encode())
        for _ in range(750):
            await asyncio.sleep(0.1)
            held.append((process.memory_info().rss - before) / 1e6)
        megabytes = f"{max(held):.0f} MB at most, {held[100]:.0f} MB after 10 s, {held[-1]:.0f} MB after 75 s"
        report(
            f"{NOT_READING} replies of 23 MB that nobody reads",
            megabytes,
            f"{process.num_fds() - files} still connected",
        )


async def silent_connections(session, files):
    options = {
        "env": os.environ | {"CODEAGENT_TOKENS": TOKEN},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files)),
    }
    with ours(SCRIPTED, "chat", **options) as (url, process), ExitStack() as stack:

        async def call():
            headers = {"authorization": f"Bearer {TOKEN}", "connection": "close"}
            async with asyncio.timeout(5), session.post(f"{url}/run", json={"input": "1"}, headers=headers) as reply:
                return reply.status

        await call()
        await asyncio.sleep(1)
        before = process.num_fds()
        for _ in range(SILENT):
            connected(stack, url)
        answered = (await asyncio.gather(*(call() for _ in range(20)), return_exceptions=True)).count(200)
        await asyncio.sleep(15)
        work = f"{SILENT} silent connections with no token, {files:,} open files allowed"
        report(
            work, f"{answered} of 20 real calls answered", f"{process.num_fds() - before} still connected after 15 s"
        )


async def main():
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await typed_posts(session)
        await held_at_once(session, "chat", f"streams of {TOKENS} tokens", STREAMS, has_every_token)
        await held_at_once(session, "code", "CodeAgent runs with pandas", CODE_RUNS, has_the_sum)
        await unread_replies()
        for files in (256, 1024):
            await silent_connections(session, files)


if __name__ == "__main__":
    asyncio.run(main())
