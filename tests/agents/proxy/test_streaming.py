import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Protocol
from uuid import UUID, uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from codeagent import ParseError, ProxyAgent
from tests.support.model_server import Cut, ModelServer, Stall
from tests.support.proxies import answer, answers


class Ticket(BaseModel):
    tags: list[str]
    id: UUID = Field(default_factory=uuid4)


class Numbers(Protocol):
    def items(self, topic: str = "") -> Iterator[int]: ...
    def items_async(self, topic: str = "") -> AsyncIterator[int]: ...
    async def awaited(self) -> AsyncIterator[int]: ...
    def tickets(self) -> Iterator[Ticket]: ...


def gather(proxy, into):
    for item in proxy.items():
        into.append(item)
    return into


def gather_async(proxy, into):
    async def main():
        async for item in proxy.items_async():
            into.append(item)
        return into

    return asyncio.run(main())


both_kinds = pytest.mark.parametrize("collect", [gather, gather_async])


def test_an_item_arrives_before_the_reply_ends_and_closing_hangs_up():
    async def first(proxy):
        items = proxy.items_async()
        item = await anext(items)
        await items.aclose()
        return item

    with ModelServer(Stall('{"answer": [1, 2, 3, 4, 5, 6, 7, 8')) as server:
        agent = ProxyAgent(Numbers, server.model())
        items = agent.create().items()
        assert next(items) == 1
        items.close()
        assert asyncio.run(first(agent.create())) == 1
        server.wait_for_hangups(2)
    assert (agent.metrics["items"].requests, agent.metrics["items"].failures) == (1, 0)


@both_kinds
def test_a_retry_goes_on_after_the_items_already_given(collect):
    assert collect(ProxyAgent(Numbers, answers([1, 2, "x"], [9, "x"], [1, 2, 3])).create(), []) == [1, 2, 3]


@both_kinds
def test_a_broken_stream_repeats_no_item(collect):
    whole = answer(list(range(40)))
    with ModelServer(Cut(whole), whole) as server:
        assert collect(ProxyAgent(Numbers, server.model()).create(), []) == list(range(40))
        assert len(server.requests) == 2


@both_kinds
@pytest.mark.parametrize("final", [[1, 5, 3], [2, 1], [1], []])
def test_a_retry_that_contradicts_the_items_given_is_an_error(collect, final):
    agent, given_out = ProxyAgent(Numbers, answers([1, 2, "x"], final)), []
    with pytest.raises(ParseError, match="changed its answer") as caught:
        collect(agent.create(), given_out)
    assert (given_out, caught.value.response.content) == ([1, 2], final)
    assert sum(each.failures for each in agent.metrics.values()) == 1


@both_kinds
@given(attempts=st.lists(st.lists(st.integers(0, 1), max_size=3), min_size=1, max_size=3))
def test_items_that_end_without_an_error_are_exactly_the_final_answer(collect, attempts):
    *failed, final = attempts
    proxy = ProxyAgent(Numbers, answers(*([*each, "x"] for each in failed), final)).create()
    try:
        assert collect(proxy, []) == final
    except ParseError:
        assert any(each != final[: len(each)] for each in failed)


def test_changing_an_item_does_not_disturb_the_rest():
    tags = []
    for ticket in ProxyAgent(Numbers, answers([{"tags": ["a"]}, {"tags": ["b"]}])).create().tickets():
        tags.append(ticket.tags.pop())
    assert tags == ["a", "b"]


def test_an_async_def_works_with_or_without_await():
    async def main(proxy):
        return [item async for item in proxy.awaited()], [item async for item in await proxy.awaited()]

    assert asyncio.run(main(ProxyAgent(Numbers, answers([1], [2])).create())) == ([1], [2])


@pytest.mark.parametrize("name", ["items", "items_async"])
def test_wrong_arguments_are_refused_before_the_first_item_is_asked_for(name):
    with pytest.raises(TypeError):
        getattr(ProxyAgent(Numbers, answers()).create(), name)(3)
