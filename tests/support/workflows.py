"""Workflows that other processes can import, and one that is killed at random. A file says what really happened."""

import multiprocessing
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from codeagent import ChatAgent
from codeagent.teams import Flow, Parallel, Plan, Run, Task, step, workflow
from codeagent.testing import ScriptedModel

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

    def note(self, name):
        with self.log.open("a") as file:
            file.write(f"{name}\n")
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


def kill_at_random(works, store, run_id, driver, random):
    """SIGKILL, a random time after a random call has begun. Says whether the run was still going."""

    def work():
        driver.run(works.agent(store), "go", run_id=run_id)
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    calls_begun = random.randint(1, CALLS)
    while len(works.lines()) < calls_begun and child.is_alive():
        time.sleep(0.0005)
    time.sleep(random.uniform(0, 4 * WORK_SECONDS))
    child.kill()
    child.join()
    return store.run(run_id).status != "succeeded"


def resume_and_check(works, store, run_id, driver):
    """Resume as an operator would, who looks up the payments in doubt. Gives how many calls were made again."""
    before, agent = works.lines(), works.agent(store)
    recorded = "".join(each.answered for each in store.steps(run_id))
    finished = {name for name in before if f"<{name}>" in recorded}
    in_doubt = {each.step: each.effect["args"][0] for each in store.pending(run_id)}
    results = {path: f"<{name}>" for path, name in in_doubt.items() if name in before}
    response = driver.call(agent, "resume", run_id, results=results, rerun=in_doubt.keys() - results)
    assert response.unwrap() == EXPECTED
    counts = Counter(works.lines())
    repeated = {name for name, count in counts.items() if count > 1}
    assert len(counts) == CALLS and not repeated & finished and not any(name.startswith("pay") for name in repeated)
    # The journal cannot vouch for itself: a call has also finished if one that comes after it had begun.
    begun = {name.split()[1] for name in before}
    assert not [name for name in repeated if begun & COMES_AFTER[name.split()[1]]]
    return len(repeated)
