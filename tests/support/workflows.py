"""Workflows that other processes can import, and one that is killed at random. A file says what really happened."""

import gc
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from codeagent import ChatAgent
from codeagent.teams import Flow, Parallel, Plan, Run, Task, step, workflow
from codeagent.testing import ScriptedModel
from tests.support.ledgers import add_line

WORK_SECONDS = 0.0005
CALLS = 20
COMES_AFTER = (
    {"first": {*"abc"}, "x": {"z"}} | dict.fromkeys("abc", frozenset("xy")) | dict.fromkeys("yz", frozenset({"last"}))
)


def echo(name, **options):
    """An agent that answers with its name and the last thing that it was told."""
    return ChatAgent(ScriptedModel(lambda request: f"{name}({request.messages[-1].text})"), name=name, **options)


def _shout(request):
    return request.messages[-1].text.upper()


shouter = ChatAgent(ScriptedModel(_shout), name="shouter")


@step(retries=1)
def process_id() -> int:
    return os.getpid()


@workflow
def located(text: str, run: Run) -> Flow[tuple[str, int]]:
    return (yield from shouter.subflow(text, run)), (yield from process_id())


@dataclass
class Works:
    """Makes `CALLS` calls, each with a name of its own, in nested workflows, parallel branches and a plan."""

    log: Path
    on_call: Callable = lambda: None

    def note(self, name):
        add_line(self.log, name)
        self.on_call()
        time.sleep(WORK_SECONDS)
        return f"<{name}>"

    def lines(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def agent(self, store):
        writer = ChatAgent(ScriptedModel(lambda request: self.note(request.messages[-1].text)))

        @step
        def pay(name: str) -> str:
            return self.note(name)

        @step(side_effects=False)
        def look(name: str) -> str:
            return self.note(name)

        @workflow
        def inner(name: str, run: Run):
            first = yield from pay(f"pay {name}")
            return first + "".join((yield from Parallel([look(f"look {name}"), writer.subflow(f"ask {name}", run)])))

        def task(name, *after):
            return Task(name, inner, after, input=lambda *_: name)

        plan = Plan([task("x"), task("y"), task("z", "x")], limit=2)

        @workflow(store=store)
        def outer(_: str, run: Run):
            parts = [(yield from look("look first"))]
            parts += yield from Parallel([inner.subflow(name, run) for name in "abc"], limit=2)
            parts += (yield from plan.subflow("", run)).values()
            return "".join(parts) + (yield from pay("pay last"))

        return outer


EXPECTED = "<look first>" + "".join(f"<pay {n}><look {n}><ask {n}>" for n in "abcxyz") + "<pay last>"


def go_on(works, agent, run_id, driver):
    """Start the run, or resume it as an operator would, who looks up the payments in doubt."""
    if not (made := works.lines()):
        return driver.run(agent, "go", run_id=run_id)
    in_doubt = {each.step: each.effect["args"][0] for each in agent.store.pending(run_id)}
    results = {path: f"<{name}>" for path, name in in_doubt.items() if name in made}
    return driver.call(agent, "resume", run_id, results=results, rerun=in_doubt.keys() - results)


def is_killed_at_random(works, agent, run_id, driver, random):
    """Go on in a process that the kernel ends, wherever it is, a random time after one of its first calls has begun."""
    last_call, seconds = random.randint(1, 3), random.uniform(1e-6, 4 * WORK_SECONDS)

    def work():
        gc.disable()  # A collection would copy the whole of the parent's memory.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        count = itertools.count(1)
        works.on_call = lambda: next(count) == last_call and signal.setitimer(signal.ITIMER_REAL, seconds)
        assert go_on(works, agent, run_id, driver).unwrap() == EXPECTED
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGALRM)
    return agent.store.run(run_id).status != "succeeded"


def finished_calls(works, store, run_id):
    """The journal cannot vouch for itself: a call has also finished if one that comes after it has begun."""
    made, recorded = works.lines(), "".join(each.answered for each in store.steps(run_id))
    begun = {name.split()[1] for name in made}
    return {name for name in made if f"<{name}>" in recorded or begun & COMES_AFTER.get(name.split()[1], set())}
