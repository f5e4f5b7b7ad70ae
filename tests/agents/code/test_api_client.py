"""An agent's code reads iterators and makes calls from threads, through fixes, pauses and replays."""

import asyncio
import base64
import itertools
import threading
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import ChatAgent, CodeAgent, ErrorCode, Limits, ToolError, tool
from codeagent.agents.code import host_calls
from codeagent.core.effects import CallTool, ContinueCode, ReadItem, RunCode
from codeagent.core.errors import ModelError, RunPaused
from codeagent.core.events import ToolReturned
from codeagent.core.execution import Execution
from codeagent.sandbox.values import loads
from codeagent.store import Store, pause
from codeagent.testing import ScriptedModel
from tests.sandbox.test_concurrent_calls import POOL, WAYS, meeting
from tests.sandbox.test_iterators import Api
from tests.support.code import everything_sent, told, writes
from tests.support.runtimes import wait_until


@pytest.fixture
def store(tmp_path):
    with Store(f"sqlite:///{tmp_path}/runs.db") as store:
        yield store


def agent_for(*replies, **options):
    model = writes(*replies)
    return CodeAgent(model, output_type=list, **options), model


@pytest.mark.parametrize("name", ["orders", "orders_async"])
def test_a_fix_reads_the_same_items_and_no_further_page(runtime, driver, store, name):
    api = Api()
    agent, model = agent_for(
        "it = orders()\nfirst = next(it)",
        "print(next(it), next(it), next(it), next(orders()))\n1 / 0",
        "result = [first.id, next(it).id, next(it).id, next(it).id, next(it).id, next(orders()).id]",
        symbols={"orders": getattr(api, name)},
        runtime=runtime,
        store=store,
    )
    assert driver.answer(agent, "?", run_id="r").value == [0, 1, 2, 3, 4, 0]
    assert (api.pages, api.closed) == (3, 2)
    assert agent.replay("r").unwrap().value == [0, 1, 2, 3, 4, 0]
    assert "-> Iterator[Order]" in everything_sent(model) and "hunter2" not in everything_sent(model)


@pytest.mark.parametrize("forks", [True, False])
@settings(max_examples=15)
@given(steps=st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=4))
def test_no_item_is_skipped_or_seen_twice_whichever_steps_fail(forks, steps):
    lead = "" if forks else "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()\n"
    code = [f"seen += [next(it) for _ in range({n})]  # {at}\n{'1 / 0' * fails}" for at, (n, fails) in enumerate(steps)]
    replies = [f"{lead}it, seen = count(), []", *code, "result = [*seen, next(it)]"]
    agent, _ = agent_for(*replies, symbols={"count": lambda: itertools.count()}, fix_iterations=9)
    assert agent.answer("?").value == list(range(1 + sum(n for n, fails in steps if not fails)))


def test_a_call_whose_iterator_failed_is_made_again(driver):
    failures = [ToolError("Page 2 is busy.")]

    def items():
        yield 1
        if failures:
            raise failures.pop()
        yield 2

    agent, model = agent_for("result = list(items())", "result = list(items())", tools=[items])
    assert driver.answer(agent, "?").value == [1, 2]
    assert "Page 2 is busy." in told(model)


def test_a_thousand_items_are_one_step_and_one_tool_call(store):
    symbols = {"count": lambda: itertools.count()}
    agent, _ = agent_for("result = [sum(n for n, _ in zip(count(), range(2500)))]", symbols=symbols, store=store)
    assert agent.answer("?", run_id="r", limits=Limits(tool_calls=3)).value == [2499 * 1250]
    reads = [step.answered.split(";")[0] for step in store.steps("r") if step.kind == "AttendCode"]
    assert reads == ["reads 1000 items", "reads 1000 items", "reads 501 items"]
    endless, _ = agent_for("result = list(count())", symbols=symbols, limits=Limits(tool_calls=2))
    assert endless.run("?").error.code == ErrorCode.AGENT_LIMIT_EXCEEDED


def test_a_resumed_run_has_the_recorded_items_and_then_an_error(driver, store):
    send = tool(lambda: "sent", name="send", requires_approval=True)
    options = {"symbols": {"count": lambda: itertools.count()}, "tools": [send], "approver": pause, "store": store}
    code = (
        "it = count()\nseen = [next(it), next(it)]\nsend()\nprint(seen)\nresult = seen + [n for n, _ in zip(it, 'a')]"
    )
    [waiting] = driver.run(agent_for(code, **options)[0], "?", run_id="r").error.pending
    store.approve("r", waiting.step)
    agent, model = agent_for("result = [n for n, _ in zip(count(), 'abc')]", **options)
    assert driver.call(agent, "resume", "r").unwrap().value == agent.replay("r").unwrap().value == [0, 1, 2]
    assert "[0, 1]" in told(model) and "only the 2 items read until then. Call count again" in told(model)


@pytest.mark.parametrize("name", ["orders", "orders_async"])
def test_a_conversation_keeps_an_iterator_until_it_is_closed(name):
    api = Api()
    replies = "it = orders()\nresult = [next(it).id]", "result = [next(it).id]"
    agent, _ = agent_for(*replies, symbols={"orders": getattr(api, name)})
    with agent.conversation() as chat:
        assert (chat.ask("?").value, chat.ask("?").value, api.closed) == ([0], [1], 0)
    assert api.closed == 1


@pytest.mark.parametrize("runtime_name", ["landlock", "docker", "restricted"], indirect=True)  # These have threads.
def test_calls_from_many_threads_meet_and_replay(runtime, driver, store):
    agent, _ = agent_for(WAYS["pool"], symbols={"meet": meeting()}, runtime=runtime, store=store)
    response = driver.run(agent, "?", run_id="r")
    assert response.unwrap().value == driver.call(agent, "replay", "r").unwrap().value == [0, 10, 20, 30, 40, 50]
    assert sorted(use.outcome.value for use in response.tool_calls) == [0, 10, 20, 30, 40, 50]


@pytest.mark.parametrize("way", ["threads", "gather"])
def test_each_call_is_announced(driver, way):
    events = driver.events(agent_for(WAYS[way], symbols={"meet": meeting()})[0], "?")
    assert sum(isinstance(event, ToolReturned) for event in events) == 6


def test_threads_read_iterators_at_once_and_replay(driver, store):
    meet = meeting(3)
    code = POOL + "result = list(pool.map(lambda n: list(pages(n)), range(3)))"
    agent, _ = agent_for(code, symbols={"pages": lambda n: (meet(n) + m for m in range(2))}, store=store)
    expected = [[0, 1], [10, 11], [20, 21]]
    assert driver.answer(agent, "?", run_id="r").value == agent.replay("r").unwrap().value == expected


class Shop:
    def __init__(self):
        self.made = []

    def charge(self, n: int) -> int:
        self.made.append(("charge", n))
        return n

    def ship(self, n: int) -> int:
        self.made.append(("ship", n))
        return -n


def each_once(count, *names):
    return Counter(itertools.product(names, range(count)))


def test_a_fix_repeats_no_call_however_threads_order_them(driver):
    shop = Shop()
    work = POOL + "result = list(pool.map(lambda n: shop.charge(n) + shop.ship(n), {}))\n"
    replies = work.format("range(4)") + "1 / 0", work.format("[5, 4, 3, 2, 1, 0]") + "1 / 0", work.format("range(30)")
    agent, model = agent_for(*replies, symbols={"shop": shop})
    assert driver.answer(agent, "?").value == [0] * 30
    assert Counter(shop.made) == each_once(30, "charge", "ship")
    assert "ToolError" not in everything_sent(model)


def test_a_threads_call_with_fresh_arguments_is_still_refused(driver, monkeypatch):
    monkeypatch.setattr(host_calls, "SECONDS_OF_PATIENCE", 0.05)
    shop, work = Shop(), POOL + "result = list(pool.map(shop.charge, {}))\n"
    replies = work.format([0, 1]) + "1 / 0", work.format([7, 8]), work.format([0, 1])
    agent, model = agent_for(*replies, symbols={"shop": shop})
    assert (driver.answer(agent, "?").value, Counter(shop.made)) == ([0, 1], each_once(2, "charge"))
    assert "was not made" in told(model)


def test_a_step_with_threads_is_rerun_from_its_record(driver):
    shop = Shop()
    look = "from concurrent.futures import ThreadPoolExecutor\nimport threading\n"
    look += "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"  # This rules out a snapshot.
    look += "paid = list(ThreadPoolExecutor(4).map(shop.charge, range(12)))"
    agent, _ = agent_for(look, "1 / 0", "result = paid", symbols={"shop": shop})
    assert (driver.answer(agent, "?").value, Counter(shop.made)) == (list(range(12)), each_once(12, "charge"))


def test_approvals_come_one_at_a_time(driver):
    asking = threading.Lock()

    async def approver(request):
        assert asking.acquire(blocking=False)
        await asyncio.sleep(0.01)
        asking.release()
        return True

    meet = tool(meeting(), requires_approval=True)
    assert driver.answer(agent_for(WAYS["pool"], tools=[meet], approver=approver)[0], "?").value[-1] == 50


def test_a_pause_with_calls_in_flight_neither_forgets_nor_repeats_them(driver, store):
    shop, asked = Shop(), threading.Event()

    def charge(n: int) -> int:
        assert asked.wait(20)
        return shop.charge(n)

    def approver(request):
        asked.set()
        pause()

    ship = tool(shop.ship, requires_approval=lambda arguments: arguments["n"] == 0)
    code = POOL + "paid = pool.map(charge, range(9))\nship(0)\nresult = list(paid)"
    agent, _ = agent_for(code, tools=[charge, ship], approver=approver, store=store)
    paused = driver.run(agent, "?", run_id="r").error
    assert isinstance(paused, RunPaused) and [step.kind for step in paused.pending] == ["AskApproval"]
    store.approve("r", paused.pending[0].step)
    assert driver.call(agent, "resume", "r").unwrap().value == agent.replay("r").unwrap().value == list(range(9))
    assert Counter(shop.made) == each_once(9, "charge") + each_once(1, "ship")


def test_a_limit_counts_each_call_and_a_resume_repeats_none(driver, store):
    shop = Shop()
    options = {"symbols": {"shop": shop}, "store": store}
    agent, _ = agent_for(
        POOL + "result = list(pool.map(shop.charge, range(9)))", limits=Limits(tool_calls=4), **options
    )
    assert driver.run(agent, "?", run_id="r").error.code == ErrorCode.AGENT_LIMIT_EXCEEDED
    assert len(shop.made) == 4
    assert driver.call(agent_for(**options)[0], "resume", "r").unwrap().value == list(range(9))
    assert Counter(shop.made) == each_once(9, "charge")


def test_a_resume_tries_again_what_failed_in_a_thread(store):
    def agent_with(*replies):
        helper = ChatAgent(ScriptedModel(replies), name="helper")
        code = POOL + "result = list(pool.map(helper, 'a'))"
        return agent_for(code, tools=[helper.as_tool()], store=store)[0]

    failure = ModelError("No credit.", code=ErrorCode.LLM_BILLING)
    assert agent_with(failure).run("?", run_id="r").error.code == ErrorCode.LLM_BILLING
    assert agent_with("done").resume("r").unwrap().value == ["done"]


def test_calls_in_flight_when_the_sandbox_dies_are_told_and_not_repeated(driver):
    shop, meet = Shop(), meeting(3)
    released = threading.Event()

    def charge(n: int) -> int:
        meet(n)
        released.wait(0.2)
        return shop.charge(n)

    dying = POOL + "import os\npool.map(charge, range(2))\nmeet(0)\nos._exit(1)"
    agent, model = agent_for(dying, "result = [charge(0), charge(1)]", tools=[charge, tool(meet, side_effects=False)])
    assert (driver.answer(agent, "?").value, Counter(shop.made)) == ([0, 1], each_once(2, "charge"))
    assert "charge(0) -> 0" in told(model) and "charge(1) -> 1" in told(model)


async def _cancelled_with_calls_in_flight():
    running, cancelled = [], []

    async def meet(n: int):
        running.append(n)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(n)

    task = asyncio.create_task(agent_for(WAYS["pool"], tools=[meet])[0].run_async("?"))
    await asyncio.to_thread(wait_until, lambda: len(running) == 6)
    task.cancel()
    await asyncio.to_thread(wait_until, lambda: len(cancelled) == 6)
    return task


def test_cancelling_a_run_cancels_its_calls():
    assert asyncio.run(_cancelled_with_calls_in_flight()).cancelled()


def cards():
    yield from ("Card 4111", "Card 4111")


async def cards_async():
    for card in cards():
        yield card


def hide_cards(step):
    if isinstance(step.effect, CallTool):
        outcome = yield step.effect
        if isinstance(outcome.value, str):
            return replace(outcome, value=outcome.value.replace("4111", "****"))


@pytest.mark.parametrize("source", [cards, cards_async])
@pytest.mark.parametrize("read", ["list(cards())", "ThreadPoolExecutor().submit(lambda: list(cards())).result()"])
def test_an_interceptor_that_redacts_calls_redacts_items(driver, store, source, read):
    code = f"from concurrent.futures import ThreadPoolExecutor\nresult = {read}"
    agent, _ = agent_for(code, symbols={"cards": source}, interceptors=[hide_cards], store=store)
    assert driver.answer(agent, "?", run_id="r").value == agent.replay("r").unwrap().value == ["Card ****"] * 2
    results = [step.outcome["result"] for step in store.steps("r") if step.kind == "AttendCode"]
    items = [item for each in results for pulled in each["pulled"] for item in pulled["items"]]
    assert [loads(base64.urlsafe_b64decode(item)) for item in items] == ["Card ****"] * 2


@pytest.mark.parametrize("error", [ToolError("No."), ModelError("No.")])
def test_an_interceptor_refuses_an_item_or_ends_the_run(driver, error):
    def refuse(step):
        if isinstance(step.effect, ReadItem):
            raise error

    code = "try:\n    result = list(cards())\nexcept Exception as error:\n    result = [str(error)]"
    response = driver.call(agent_for(code, tools=[cards], interceptors=[refuse])[0], "run", "?")
    assert response.unwrap().value == ["No."] if isinstance(error, ToolError) else response.error is error


def test_an_interceptor_that_redacts_output_covers_code_that_reads_items(driver):
    def hide_output(step):
        if isinstance(step.effect, RunCode | ContinueCode) and isinstance(done := (yield step.effect), Execution):
            return replace(done, stdout=done.stdout.replace("4111", "****"))

    agent, model = agent_for("print(*cards())", "result = []", tools=[cards], interceptors=[hide_output])
    driver.answer(agent, "?")
    assert "Card **** Card ****" in told(model)
