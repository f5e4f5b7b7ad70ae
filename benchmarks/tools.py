"""A run with three tool calls against an instant loopback server, what tracing and MCP add, and code's host calls."""

import asyncio
import json
import multiprocessing
import socket
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.measure import compare, median_ms, report
from benchmarks.model_server import USAGE, Connection
from codeagent import ChatAgent, CodeAgent, get_model
from codeagent.sandbox import default_runtime
from codeagent.testing import ScriptedModel
from codeagent.tools.mcp import McpServer
from codeagent.tracing import OpenTelemetry

MCP_COMMAND = [sys.executable, Path(__file__).parents[1] / "tests" / "support" / "mcp_server.py"]
ANSWER = "2 3 4"
ROUNDS, REPEATS = 5, 40


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


class ToolCaller(Connection):
    """Calls `add` three times, "at-once" or "in-turn" as the model's name says, and then repeats the results."""

    def answer(self, request):
        results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        numbers = [1, 2, 3][len(results) :][: 1 if request["model"] == "in-turn" else 3]
        calls = [
            {"id": f"call_{a}", "type": "function", "function": {"name": "add", "arguments": json.dumps({"a": a})}}
            for a in numbers
        ]
        message = {"content": None, "tool_calls": calls} if calls else {"content": " ".join(results)}
        finish = "tool_calls" if calls else "stop"
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        reply = {"id": "1", "created": 1, "model": request["model"], "usage": USAGE, "object": "chat.completion"}
        self.send(200, "application/json", json.dumps({**reply, "choices": [choice]}))


def serve(listener):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(loop.create_server(ToolCaller, sock=listener))
    loop.run_forever()


@contextmanager
def tool_caller():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener,))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()


def in_turns(contenders):
    """They take turns, so that a change in the machine's speed falls on all of them."""
    assert all(work() == ANSWER for work in contenders.values())
    turns = [{name: median_ms(work, REPEATS) for name, work in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def beside_the_peer(url, manner, runner):
    ours = ChatAgent(get_model(f"compatible:{manner}", base_url=url), tools=[add])
    peer = Agent(OpenAIChatModel(manner, provider=OpenAIProvider(base_url=url, api_key="none")), tools=[add])
    times = in_turns(
        {
            "sync": lambda: ours.answer("Add."),
            "async": lambda: runner.run(ours.answer_async("Add.")),
            "peer": lambda: runner.run(peer.run("Add.")).output,
        }
    )
    for form in ("sync", "async"):
        work = f"A run with three tool calls {manner.replace('-', ' ')}, {form}"
        compare(work, "ms", times[form], {"pydantic-ai": times["peer"]})


def additions(url):
    model = get_model("compatible:at-once", base_url=url)
    with McpServer(MCP_COMMAND) as server:
        agents = {
            "plain": ChatAgent(model, tools=[add]),
            "traced": ChatAgent(model, tools=[add], tracing=OpenTelemetry(tracer_provider=TracerProvider())),
            "on an MCP server": ChatAgent(model, tools=[server]),
        }
        times = in_turns({name: lambda agent=agent: agent.answer("Add.") for name, agent in agents.items()})
    plain = times.pop("plain")
    for name, taken in times.items():
        report(f"A run with three tool calls at once, {name}", f"{taken:.3g} ms", f"plain {plain:.3g}")


def host_calls():
    symbols = {"add": add, "wait": lambda _: time.sleep(0.5), "numbers": lambda: iter(range(100_000))}
    pool = "from concurrent.futures import ThreadPoolExecutor\nlen(list(ThreadPoolExecutor(6).map(wait, range(6))))"
    cases = {
        "Six host calls of 0.5 s from threads": (pool, 6),
        "2,000 host calls in turn": ("sum(add(0) for _ in range(2000))", 2000),
        "100,000 items of a host function's iterator": ("sum(1 for _ in numbers())", 100_000),
    }

    def in_a_sandbox(code, expected):
        with default_runtime().open(symbols) as sandbox:
            assert sandbox.run(code).value == expected

    def in_an_agent(code, expected):
        agent = CodeAgent(ScriptedModel([f"```python\n{code}\n```"]), symbols=symbols)
        assert agent.answer("?").value == expected

    for name, case in cases.items():
        plain, agent = (median_ms(partial(work, *case), 3) / 1000 for work in (in_a_sandbox, in_an_agent))
        report(f"{name}, in an agent", f"{agent:.3g} s", f"in a plain sandbox {plain:.3g}")


if __name__ == "__main__":
    with tool_caller() as server_url, asyncio.Runner() as loop_runner:
        for server_manner in ("at-once", "in-turn"):
            beside_the_peer(server_url, server_manner, loop_runner)
        additions(server_url)
    host_calls()
