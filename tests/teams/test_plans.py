"""Plans: their order, statuses, failures and subtasks, and the planner."""

import asyncio
import json
import pickle
import threading
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from codeagent import ChatAgent, CodeAgent, ConfigurationError, Document, ErrorCode, ModelError, ParsedAgent, Store
from codeagent.core.events import TaskChanged
from codeagent.store import pause
from codeagent.teams import AskApproval, Plan, PlanFailed, Planner, Task, Team, TreeOfThought, Trigger, step, workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.code import everything_sent, writes
from tests.support.drivers import DRIVERS
from tests.support.pdfs import pdf
from tests.support.workflows import echo, shouter


@pytest.fixture
def store():
    return Store(":memory:")


def doing(function, name="work"):
    return workflow(lambda _, run: (yield from step(function, name=name)()), name=name)


def histories(events):
    statuses = defaultdict(list)
    for event in (each for each in events if isinstance(each, TaskChanged)):
        statuses[event.task].append(event.status)
    return {task: " ".join(each) for task, each in statuses.items()}


def statuses(store, run_id="r"):
    return {task.name: task.status for task in store.tasks(run_id)}


def test_a_task_gets_the_input_and_the_answers_before_it(driver):
    counter = ParsedAgent(int, ScriptedModel(["3"]))
    tasks = [
        Task("b", echo("b"), after=["a", "n"], priority="high", instructions="Sum up."),
        Task("a", echo("a")),
        Task("n", counter),
        Task("c", echo("c"), after="n", input=lambda text, results: text * results["n"].obj),
    ]
    results = driver.answer(Plan(tasks), "x")
    assert list(results) == ["b", "a", "n", "c"] and (results["n"].obj, results["c"]) == (3, "c(xxx)")
    assert results["b"] == "b(x\n\nResult of a:\na(x)\n\nResult of n:\n3\n\nYour task: Sum up.)"


class Order(BaseModel):
    count: int


def price(order: Order) -> Decimal:
    return order.count * Decimal("1.5")


async def bill(order: Order, price: Decimal, discount: int) -> str:
    return f"{order.count} for {price - discount}"


def test_functions_are_tasks_and_a_typed_input_is_resumed(driver, store):
    tasks = [
        Task("bill", step(bill, requires_approval=True), after=["price", "discount"]),
        Task("discount", ParsedAgent(int, ScriptedModel(["1"])), instructions="How much off?"),
        Task("price", price),
        Task("loud", str.upper, after="bill", input=lambda _, results: results["bill"]),
    ]
    plan = Plan(tasks, input_type=Order, store=store, approver=pause)
    assert "count: Field required" in plan.run({}).error.message
    store.approve("r", driver.run(plan, {"count": 4}, run_id="r").error.pending[0].step)
    assert driver.call(plan, "resume", "r").unwrap()["loud"] == "4 FOR 5.0"
    copied = pickle.loads(pickle.dumps(Plan([tasks[2]], input_type=Order)))
    assert copied.answer({"count": 2}) == {"price": 3}


def test_a_named_batch_is_reused_until_a_task_s_function_changes(store):
    def reused(function):
        return Plan([Task("a", function)], store=store).run_many(["x"], batch="b")[0].reused

    assert [reused(lambda text: text), reused(lambda text: text), reused(lambda text: text * 2)] == [False, True, False]


def test_a_document_stays_one():
    reader = ChatAgent(ScriptedModel(["Read."]))
    Plan([Task("a", reader, instructions="Sum up.")]).answer(Document(pdf(['A "quoted" line.'])))
    sent = everything_sent(reader.model)
    assert 'A "quoted" line.' in sent and sent.endswith("Your task: Sum up.")


def test_a_named_batch_is_not_reused_once_a_tasks_input_has_changed(store):
    for make, answer in ((lambda text, _: text, "X"), (lambda text, _: text * 2, "XX")):
        assert Plan([Task("a", shouter, input=make)], store=store).run_many(["x"], batch="b")[0].content["a"] == answer


def test_priority_decides_among_the_tasks_that_are_ready(driver):
    tasks = [Task(each, echo(each), priority=each) for each in ("low", "normal", "critical")]
    events = driver.events(Plan([*tasks, Task("high", echo("h"), after=["critical"], priority="high")], limit=1), "x")
    started = [each.task for each in events if isinstance(each, TaskChanged) and each.status == "running"]
    assert started == ["critical", "high", "normal", "low"]


def test_a_slow_task_holds_up_only_those_after_it(driver, store):
    running, ended = threading.Event(), threading.Event()

    def slow():
        running.set()
        return ended.wait(20)

    def look():
        seen = statuses(store)
        ended.set()
        return seen

    tasks = [Task("slow", doing(slow)), Task("late", shouter, ["slow"]), Task("a", doing(lambda: running.wait(20)))]
    tasks += [Task("b", doing(look), ["a"]), Task("c", shouter, ["a"], "low")]
    results = driver.answer(Plan(tasks, store=store, limit=2), "x", run_id="r")
    assert results["slow"] is True and set(statuses(store).values()) == {"completed"}
    assert results["b"] == {"slow": "running", "late": "blocked", "a": "completed", "b": "running", "c": "scheduled"}


def test_a_failure_cancels_only_what_depends_on_it_and_resuming_tries_it_again(driver, store):
    flaky, other = ChatAgent(ScriptedModel([ModelError("down"), "up"])), echo("other")
    tasks = [Task("a", flaky), Task("b", shouter, ["a"]), Task("c", shouter, ["b", "d"]), Task("d", other)]
    plan = Plan([*tasks, Task("e", other, ["d"])], store=store)
    events = driver.events(plan, "x", run_id="r")
    error = events[-1].response.error
    assert isinstance(error, PlanFailed) and "'a' failed: down" in error.message
    assert (list(error.results), list(error.errors), error.cancelled) == (["d", "e"], ["a"], ("b", "c"))
    assert histories(events) == {
        "a": "pending scheduled running failed",
        "b": "pending blocked cancelled",
        "c": "pending blocked cancelled",
        "d": "pending scheduled running completed",
        "e": "pending blocked scheduled running completed",
    }
    assert statuses(store) == {name: history.split()[-1] for name, history in histories(events).items()}
    assert pickle.loads(pickle.dumps(error)).cancelled == plan.replay("r").error.cancelled
    assert "UP" in driver.call(plan, "resume", "r").unwrap()["c"] and len(other.model.requests) == 2


def test_a_bug_in_a_task_is_its_failure_and_its_text_is_not_stored(store):
    error = Plan([Task("a", shouter, input=lambda *_: {}["hunter2"])], store=store).run("x", run_id="r").error
    assert isinstance(error.errors["a"], KeyError) and "hunter2" not in repr([store.run("r"), store.steps("r")])


def test_an_approval_blocks_only_the_tasks_after_it(driver, store):
    gate = workflow(lambda _, run: (yield from AskApproval("go")), name="gate")
    tasks = [Task("gate", gate), Task("then", shouter, ["gate"]), Task("free", shouter)]
    plan = Plan(tasks, store=store, approver=pause, limit=1)
    (request,) = driver.run(plan, "x", run_id="r").error.pending
    assert statuses(store) == {"gate": "blocked", "then": "blocked", "free": "completed"}
    store.approve("r", request.step)
    assert driver.call(plan, "resume", "r").unwrap()["then"].endswith("TRUE")


def test_subtasks_run_within_the_limit_and_their_results_are_their_parents(driver, store):
    @workflow
    def split(text, run):
        yield from ()
        return [Task(word, shouter, input=lambda *_, word=word: word) for word in text.split()]

    plan = Plan([Task("all", split), Task("sum", echo("sum"), ["all"])], limit=1, store=store)
    events = driver.events(plan, "a b", run_id="r")
    results = events[-1].response.unwrap()
    assert results["all"] == {"a": "A", "b": "B"} and '{"a": "A", "b": "B"}' in results["sum"]
    assert histories(events)["all"] == "pending scheduled running spawning completed"
    assert list(statuses(store)) == ["all", "all/a", "all/b", "sum"] and plan.replay("r").unwrap() == results


def test_tasks_that_spawn_for_ever_are_stopped(driver):
    @workflow
    def again(text, run):
        yield from ()
        return [Task("again", again)]

    assert driver.run(Plan([Task("a", again)]), "x").error.code == ErrorCode.WORKFLOW_TASK_FAILED


def test_a_fork_runs_the_tasks_that_depend_on_it_again(store):
    other = echo("other")
    tasks = [Task("a", doing(lambda: "old")), Task("b", shouter, ["a"]), Task("c", shouter, ["b"]), Task("d", other)]
    plan = Plan(tasks, store=store)
    plan.answer("x", run_id="r")
    (call,) = (each.step for each in store.steps("r") if each.kind == "CallTool")
    assert plan.fork("r", call, result="new").unwrap()["c"].endswith("NEW") and len(other.model.requests) == 1


def test_cancelling_a_plan_ends_the_tasks_that_wait():
    async def cancelled():
        running = asyncio.Event()

        async def endless():
            running.set()
            await asyncio.sleep(60)

        tasks = [Task("a", doing(endless)), Task("b", late, ["a"]), Task("c", late)]
        work = asyncio.create_task(Plan(tasks, limit=1).run_async("x"))
        await running.wait()
        work.cancel()
        await asyncio.wait([work])
        return work.cancelled() and len(asyncio.all_tasks()) == 1

    late = echo("late")
    assert asyncio.run(cancelled()) and not late.model.requests


@pytest.mark.parametrize(
    ("links", "words"),
    [({"a": "b", "b": "c", "c": "a"}, "a -> c -> b -> a"), ({"a": "a"}, "a -> a"), ({"draft": "drat"}, "'draft'?")],
)
def test_a_cycle_or_an_unknown_name_is_refused_before_anything_runs(links, words):
    with pytest.raises(ConfigurationError) as raised:
        Plan([Task(name, shouter, [after]) for name, after in links.items()])
    assert words in raised.value.message and (raised.value.code == "WORKFLOW_CYCLE_DETECTED") == ("->" in words)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Plan([Task("a", shouter)] * 2),
        lambda: Plan([shouter]),
        lambda: Plan(Task("a", shouter)),
        lambda: Plan(doing(lambda: None)).answer("x"),
        lambda: Task("b", shouter, after=Task("a", shouter)),
        lambda: Task("b", shouter, after=[["a"]]),
        lambda: Task("a", shouter, input="text"),
        lambda: Task("a", shouter, input=lambda results: results),
        lambda: Planner(shouter, ScriptedModel([])),
        lambda: Team([shouter, echo("b")], roles=["worker", "autonomous"]),
        lambda: Trigger("nudge", lambda: True, "Stuck?"),
        lambda: Trigger("nudge", bool, "Stuck?", rationale=lambda: "Errors."),
        lambda: Plan([], limit=0),
        lambda: Plan(Task(str(number), shouter) for number in range(1001)),
        lambda: Task("a", "text"),
        lambda: Task("a/b", shouter),
        lambda: Task("a", shouter, priority="urgent"),
        lambda: Planner([shouter, shouter], ScriptedModel([])),
    ],
)
def test_bad_settings(make):
    with pytest.raises(ConfigurationError):
        make()


@settings(max_examples=30)
@given(st.data(), st.sampled_from(list(DRIVERS.values())), st.integers(0, 8), st.integers(1, 3))
def test_any_plan_keeps_its_order_and_its_limit(data, driver, size, limit):
    after = {str(n): data.draw(st.sets(st.integers(0, n - 1).map(str))) if n else set() for n in range(size)}
    failing = {name for name in after if data.draw(st.integers(0, 4)) == 0}
    tasks = [Task(name, doing(lambda: 1 / 0) if name in failing else shouter, after[name]) for name in after]
    events, store = [], Store(":memory:")
    driver.run(
        Plan(data.draw(st.permutations(tasks)), limit=limit, on_event=events.append, store=store), "x", run_id="r"
    )
    expected, seen = {}, {}
    for name in after:
        is_cancelled = any(expected[each] != "completed" for each in after[name])
        expected[name] = "cancelled" if is_cancelled else "failed" if name in failing else "completed"
    for event in (each for each in events if isinstance(each, TaskChanged)):
        seen[event.task] = event.status
        assert list(seen.values()).count("running") <= limit
        assert event.status != "running" or all(seen[each] == "completed" for each in after[event.task])
    assert seen == expected == statuses(store)


def written(*tasks):
    return json.dumps(
        {"tasks": [{"name": n, "agent": a, "instructions": "Go.", "after": list(r)} for n, a, *r in tasks]}
    )


def test_a_planners_mistakes_go_back_to_it_before_anything_runs(driver, store):
    model = ScriptedModel(
        [written(("a", "nobody")), written(("a", "w", "b"), ("b", "w", "a")), written(("a", "w"), ("b", "w", "a"))]
    )
    worker = echo("w", prompt="Writes well.")
    plan = Plan(Planner([worker], model), store=store)
    results = driver.answer(plan, "x", run_id="r")
    assert results["a"] == "w(x\n\nYour task: Go.)" and results["a"] in results["b"] and len(worker.model.requests) == 2
    assert "- w: Writes well." in model.requests[0].messages[0].text
    assert "wait for each other" in model.requests[2].messages[-1].text
    assert pickle.loads(pickle.dumps(Planner([shouter], shouter.model))).agents.keys() == {"shouter"}
    assert plan.replay("r").unwrap() == results and statuses(store) == {"a": "completed", "b": "completed"}


def test_a_later_task_gets_the_answer_of_a_search_and_code_that_was_not_run():
    search = TreeOfThought(ScriptedModel(['["Six.", "Seven."]']), score=lambda each: each.text == "Seven.")
    writer, reader = CodeAgent(writes("x = 7"), auto_evaluate=False), echo("reader")
    both = Task("both", lambda text, *answers: answers, ["a", "b"])
    results = Plan([Task("a", search), Task("b", writer), Task("c", reader, ["a", "b"]), both]).answer("x")
    assert reader.model.requests[0].messages[-1].text == "x\n\nResult of a:\nSeven.\n\nResult of b:\nx = 7"
    assert results["both"] == ("Seven.", "x = 7")


@dataclass
class Held:
    result: object


@pytest.mark.parametrize("within", ["team", "record"])
def test_what_private_code_prints_reaches_no_other_model(within):
    private = CodeAgent(writes("print(key)"), symbols={"key": "hunter2"}, private=True)
    held = workflow(lambda text, run: Held((yield from private.subflow(text, run))), name="held")
    inner = held if within == "record" else Team([private, shouter])
    model = ScriptedModel([calls(("inner", {"task": "x"})), "Done."])
    assert ChatAgent(model, tools=[inner.as_tool("inner")]).answer("x") == "Done."
    told = repr(model.requests[-1].messages[-1])
    assert "null" in told and "hunter2" not in told


@pytest.mark.parametrize("private", [False, True])
def test_a_plan_within_a_plan_passes_on_the_remarks_of_its_open_code(private):
    code = CodeAgent(ScriptedModel(["I take seven.\n```python\nresult = 7\n```"]), private=private)
    reader = echo("reader")
    Plan([Task("inner", Plan([Task("sum", code)])), Task("b", reader, ["inner"])]).answer("x")
    remarks = "" if private else "\n\nAbout sum:\nI take seven."
    assert reader.model.requests[0].messages[-1].text == f'x\n\nResult of inner:\n{{"sum": 7}}{remarks}'
