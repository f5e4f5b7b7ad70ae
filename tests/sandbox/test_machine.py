"""A runtime shares the machine: it caps its sandboxes, and clears up after a killed host."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from codeagent import Analyst, CodeAgent, ConfigurationError, ErrorCode, Limits
from codeagent.sandbox import LandlockRuntime, RestrictedPythonRuntime, SandboxLimits, machine
from codeagent.testing import ScriptedModel
from tests.support.code import writes
from tests.support.runtimes import wait_until


class Crowd:
    """Counts the pieces of code that are between `enter` and `leave`. The first `size` wait for each other."""

    def __init__(self, size):
        self.inside, self.most, self._size, self._full = [], 0, size, threading.Event()

    def enter(self):
        self.inside.append(None)
        self.most = max(self.most, len(self.inside))
        if self.most >= self._size:
            self._full.set()
        assert self._full.wait(60)

    def leave(self):
        self.inside.pop()


@pytest.mark.parametrize("kind", [CodeAgent, Analyst])
def test_no_more_sandboxes_work_at_once_than_the_memory_holds(driver, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(machine, "IDLE_SECONDS", 0.5 if kind is Analyst else 60)
    monkeypatch.setattr(machine, "_available_memory", lambda: 2**40)
    monkeypatch.setattr(machine, "_total_memory", lambda: 3 * 2**30)
    (table := tmp_path / "a.csv").write_text("n\n1\n")
    crowd, model = (
        Crowd(3),
        ScriptedModel(lambda _: "import time\ncrowd.enter()\ntime.sleep(0.02)\ncrowd.leave()\nresult = 1"),
    )
    with LandlockRuntime(limits=SandboxLimits(memory_mb=1024)) as runtime:
        agent = kind(*[table] * (kind is Analyst), model=model, runtime=runtime, symbols={"crowd": crowd})
        responses = driver.call(agent, "run_many", ["?"] * 12, concurrency=12)
    assert ([each.unwrap().value for each in responses], crowd.most) == ([1] * 12, 3)


def test_a_further_sandbox_waits_until_one_is_closed(monkeypatch):
    monkeypatch.setattr(machine, "IDLE_SECONDS", 600)
    with LandlockRuntime(max_sandboxes=1) as runtime, ThreadPoolExecutor(1) as other:
        first = runtime.open()
        first.run("1")
        assert runtime.open().run("2").value == 2  # This thread would be waiting for itself.
        waiting = other.submit(runtime.open().run, "3")
        agent = CodeAgent(ScriptedModel(["result = 4"]), runtime=runtime, limits=Limits(seconds=0.5))
        with ThreadPoolExecutor(1) as third:
            assert third.submit(agent.run, "?").result().error.code == ErrorCode.AGENT_TIMEOUT
        assert not waiting.done()
        first.close()
        assert waiting.result().value == 3


@pytest.mark.parametrize("has_memory", [True, False])
def test_an_idle_sandbox_gives_way_only_while_there_is_memory(monkeypatch, has_memory):
    monkeypatch.setattr(machine, "IDLE_SECONDS", 0)
    monkeypatch.setattr(machine, "LONGEST_WAIT_SECONDS", 0.3)
    monkeypatch.setattr(machine, "_available_memory", lambda: 2**40 * has_memory)
    with LandlockRuntime(max_sandboxes=1) as runtime, runtime.open() as idle:
        idle.run("1")
        error = CodeAgent(ScriptedModel(["result = 4"]), runtime=runtime).run("?").error
    assert error is None if has_memory else "max_sandboxes=" in error.message


def test_a_cap_must_be_a_count():
    with pytest.raises(ConfigurationError, match="max_sandboxes=0"):
        RestrictedPythonRuntime(max_sandboxes=0)


HOST = """
from codeagent.sandbox import *
sandbox = {}.open()
sandbox.run("open('left.txt', 'w').close()")
print("ready", flush=True)
input()
"""


@pytest.mark.parametrize("runtime", ["LandlockRuntime()", "RestrictedPythonRuntime(confined=False)"])
def test_a_killed_hosts_folders_go_at_the_next_start_and_no_others(tmp_path, runtime):
    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
        host = psutil.Popen([sys.executable, "-c", HOST.format(runtime)], **pipes)
        assert host.stdout.readline() == b"ready\n"
        return host

    (own := tmp_path / "codeagent-output").mkdir()
    with start() as killed:
        family = [killed, *killed.children(recursive=True)]
        for signal in ("suspend", "kill"):
            for process in family:
                getattr(process, signal)()
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
    (left,) = tmp_path.rglob("left.txt")
    with start() as first, start() as second:
        assert not left.exists() and own.is_dir() and len(list(tmp_path.rglob("left.txt"))) == 2
        for host in (first, second):
            host.communicate(b"\n")


@pytest.fixture
def one_place(monkeypatch):
    monkeypatch.setattr(machine, "LONGEST_WAIT_SECONDS", 20)
    monkeypatch.setattr(machine, "_available_memory", lambda: 0)
    with LandlockRuntime(max_sandboxes=1) as runtime:
        yield runtime


@pytest.mark.parametrize("kind", [CodeAgent, Analyst])
@pytest.mark.parametrize("call", ["inner()", "ThreadPoolExecutor().submit(inner).result()"])
def test_an_agent_in_a_host_function_does_not_wait_for_its_caller(one_place, driver, kind, call):
    def agent_with(function):
        model = writes(f"from concurrent.futures import ThreadPoolExecutor\nresult = {call}")
        return kind(model=model, symbols={"inner": function}, runtime=one_place, fix_iterations=0, fix_retries=0)

    async def inner():
        return (await agent_with(lambda: 7).answer_async("?")).value

    assert driver.answer(agent_with(inner), "?").value == 7


def test_an_analysts_questions_do_not_wait_for_the_sandbox_that_holds_its_data(one_place, tmp_path):
    (tmp_path / "rides.csv").write_text("fare\n1\n2\n")
    analyst = Analyst(tmp_path / "rides.csv", model=writes(*["result = len(df)"] * 6), runtime=one_place)
    with ThreadPoolExecutor(3) as pool:
        assert [result.value for result in pool.map(analyst.answer, "?" * 6)] == [2] * 6


def test_a_folder_that_could_not_be_locked_is_not_taken_for_a_killed_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as elsewhere:
        elsewhere.delattr(os, "fork", raising=False)
        unlocked = machine.new_root(Crowd(1))
    machine.new_root(Crowd(1))
    assert os.path.isdir(unlocked)
