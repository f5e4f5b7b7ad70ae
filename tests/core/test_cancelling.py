"""Cancelling a task, Ctrl-C and dropping a stream each stop the request and kill the running code."""

import asyncio
import subprocess
import sys
import threading
import time

import psutil
import pytest

from codeagent import ChatAgent, CodeAgent, RunContext
from codeagent.core.events import SandboxOutput, TextDelta, ToolReturned
from codeagent.sandbox import RestrictedPythonRuntime
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes
from tests.support.model_server import PATIENCE, ModelServer, Stall
from tests.support.windows import ON_WINDOWS, OWN_CONSOLE, press_ctrl_c

SPIN = "import os\nreport(os.getpid())\nprint('spinning', flush=True)\nwhile True: pass"
# Windows' default is Docker, whose processes cannot be watched from here.
RUNTIME = RestrictedPythonRuntime(imports=["os.getpid"]) if ON_WINDOWS else None


def wait_until_dead(pid):
    deadline = time.monotonic() + PATIENCE
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the code is still running"
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


def spinner():
    pids = []
    return CodeAgent(writes(SPIN), symbols={"report": lambda pid: pids.append(pid)}, runtime=RUNTIME), pids


def drop_at(driver, agent, kind, check):
    """Leave the stream at the first event of a kind, without closing it, and then `check` while the loop lives."""
    if not driver.is_async:
        assert any(isinstance(event, kind) for event in agent.stream("?"))
        return check()

    async def leave():
        async for event in agent.stream_async("?"):
            if isinstance(event, kind):
                break
        await asyncio.to_thread(check)

    return asyncio.run(leave())


def cancel_when(agent, ready, check):
    async def cancel():
        task = asyncio.create_task(agent.run_async("?"))
        await asyncio.to_thread(ready)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(check)

    asyncio.run(cancel())


def test_dropping_a_stream_stops_the_request(driver):
    with ModelServer(Stall("Once upon a time")) as server:
        drop_at(driver, ChatAgent(server.model()), TextDelta, server.wait_for_hangups)


def test_dropping_a_stream_kills_the_code(driver):
    agent, pids = spinner()
    drop_at(driver, agent, SandboxOutput, lambda: wait_until_dead(pids[0]))


def test_dropping_a_stream_stops_sub_agents_and_signals_tools(driver):
    started, signalled = threading.Event(), threading.Event()

    def patient(run: RunContext):
        started.set()
        if run.cancel.wait(PATIENCE):
            signalled.set()

    with ModelServer(Stall()) as server:

        def last():
            server.wait_for_requests()
            started.wait(PATIENCE)

        inner = ChatAgent(server.model(), name="inner").as_tool()
        model = ScriptedModel([calls(("inner", {"task": "?"}), ("patient", {}), ("last", {}))])
        drop_at(driver, ChatAgent(model, tools=[inner, patient, last]), ToolReturned, server.wait_for_hangups)
    assert signalled.wait(PATIENCE)


def test_cancelling_a_task_stops_the_request():
    with ModelServer(Stall()) as server:
        cancel_when(ChatAgent(server.model()), server.wait_for_requests, server.wait_for_hangups)


def test_cancelling_a_task_kills_the_code():
    agent, pids = spinner()

    def started():
        while not pids:
            time.sleep(0.01)

    cancel_when(agent, started, lambda: wait_until_dead(pids[0]))


HOST = """
import sys
from codeagent import ChatAgent, CodeAgent, get_model
from codeagent.sandbox import RestrictedPythonRuntime, SandboxLimits
from codeagent.testing import ScriptedModel, calls
try:
    {call}
except KeyboardInterrupt:
    print("interrupted", flush=True)
    sys.stdin.read()  # The process lives on, as a notebook's does, so nothing is cleaned up by its exit.
"""


def host(call):
    command = [sys.executable, "-c", HOST.format(call=call)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **OWN_CONSOLE)


@pytest.mark.parametrize(
    "call",
    [
        "agent.answer('?')",
        "agent.run_many(['?'])",
        "ChatAgent(ScriptedModel([calls(*[('slow', {'task': n}) for n in 'ab'])]), tools=[agent.as_tool()]).run('?')",
    ],
    ids=["alone", "batch", "tools"],
)
def test_ctrl_c_stops_the_request(call):
    agent = "agent = ChatAgent(get_model('compatible:x', base_url='{}/v1'), name='slow'); "
    with ModelServer(Stall()) as server, host(agent.format(server.url) + call) as process:
        server.wait_for_requests()
        press_ctrl_c(process)
        assert process.stdout.readline() == "interrupted\n"
        server.wait_for_hangups()


def test_ctrl_c_kills_the_code():
    report = "{'report': lambda pid: print(pid, flush=True)}"
    with host(f"CodeAgent(ScriptedModel([{SPIN!r}]), symbols={report}, runtime={RUNTIME!r}).answer('?')") as process:
        pid = int(process.stdout.readline())
        press_ctrl_c(process)
        assert process.stdout.readline() == "interrupted\n"
        wait_until_dead(pid)


def test_a_tool_whose_own_task_was_cancelled_does_not_cancel_the_run(driver):
    async def fetch() -> None:
        (task := asyncio.create_task(asyncio.sleep(PATIENCE))).cancel()
        await task

    response = driver.run(ChatAgent(ScriptedModel([calls(("fetch", {})), "It failed."]), tools=[fetch]), "?")
    assert (response.content, response.tool_calls[0].outcome.error_type) == ("It failed.", "CancelledError")
