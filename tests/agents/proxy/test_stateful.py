import asyncio
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Protocol

import pytest

from codeagent import ConfigurationError, LimitExceeded, Limits, NoAnswer, ProxyAgent
from tests.support.model_server import ModelServer, Stall
from tests.support.proxies import answer, answers
from tests.support.tool_runs import calling, results


class Store(Protocol):
    def put(self, key: str, value: int) -> None:
        """Overwrites."""

    def get(self, key: str) -> int | None: ...
    async def get_async(self, key: str) -> int | None: ...
    def names(self) -> Iterator[str]: ...


def turns(model):
    return [message.text for message in model.requests[-1].messages[1:]]


def test_the_model_sees_the_calls_that_this_object_answered():
    model = answers("oops", None, {"no_answer": "Full"}, 1, None)
    agent = ProxyAgent(Store, model, stateful=True)
    store = agent.create()
    assert store.put("a", 1) is None
    assert "returns nothing" in model.requests[0].messages[0].text
    with pytest.raises(NoAnswer):
        store.put("b", 2)
    assert store.get("a") == 1
    assert turns(model) == [
        '{"method": "put", "arguments": {"key": "a", "value": 1}}',
        answer(None),
        '{"method": "get", "arguments": {"key": "a"}}',
    ]
    assert "Overwrites." in model.requests[-1].messages[0].text
    assert agent.create().get("a") is None and len(turns(model)) == 1


def test_an_example_is_marked_as_no_part_of_the_state():
    model = answers(None)
    ProxyAgent(Store, model, stateful=True).add_example(5, lambda p: p.get("z")).create().get("z")
    assert turns(model)[0].startswith("Only an example")


def test_a_loop_over_items_can_call_the_same_object():
    store = ProxyAgent(Store, answers(["a", "b"], 1, 2), stateful=True).create()
    assert [store.get(name) for name in store.names()] == [1, 2]


def test_concurrent_calls_each_see_all_before_them():
    async def tasks(store):
        return await asyncio.gather(*(store.get_async("a") for _ in range(10)))

    with ModelServer(lambda request: answer(len(request.body["messages"]) // 2)) as server:
        store = ProxyAgent(Store, server.model(), stateful=True).create()
        with ThreadPoolExecutor(6) as pool:
            from_tasks = pool.submit(asyncio.run, tasks(store))
            from_threads = list(pool.map(store.get, "a" * 10))
    assert sorted(from_threads + from_tasks.result()) == list(range(1, 21))


def test_waiting_for_a_turn_never_hangs():
    async def main(server):
        agent = ProxyAgent(Store, server.model(), stateful=True)
        store, methods = agent.create(), agent.method_agents()
        running = [asyncio.create_task(each) for each in (store.get_async("a"), methods["get"].run_async({"key": "a"}))]
        await asyncio.to_thread(server.wait_for_requests, 2)
        with pytest.raises(ConfigurationError, match="unfinished call"):
            store.get("a")
        with pytest.raises(LimitExceeded):
            await methods["get"].answer_async({"key": "a"}, limits=Limits(seconds=0.05))
        for task in running:
            task.cancel()
        return await store.get_async("a")

    with ModelServer(Stall(), Stall(), answer(1)) as server:
        assert asyncio.run(main(server)) == 1


def test_calls_by_another_agent_take_turns_too(driver):
    with ModelServer(lambda request: answer(len(request.body["messages"]) // 2)) as server:
        get = ProxyAgent(Store, server.model(), stateful=True).method_agents()["get"].as_tool()
        response = driver.run(calling([get], *(("get", {"key": key}) for key in "abcd")), "Go")
    assert sorted(results(response)) == ["1", "2", "3", "4"]


def test_a_copy_in_another_process_is_refused():
    get = ProxyAgent(Store, answers(1), stateful=True).method_agents()["get"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (response,) = get.run_many([{"key": "a"}], executor=pool)
    assert "made in another process" in response.error.message
