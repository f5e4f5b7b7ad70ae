"""A method's agent as a Python method of the declared kind: plain, async, or an iterator of either sort."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing
from functools import update_wrapper
from typing import Any, Self

from codeagent.agents.proxy.method import Arguments
from codeagent.agents.proxy.method_agents import MethodAgent
from codeagent.agents.proxy.metrics import MethodMetrics
from codeagent.core.errors import ParseError
from codeagent.core.events import Event, Finished, ListItem


def as_function(agent: MethodAgent) -> Callable[..., Any]:
    method = agent.method

    def plain(self: object, /, *args: Any, **kwargs: Any) -> Any:
        arguments = method.bind(args, kwargs)
        return _items(agent, arguments) if method.is_iterator else agent.answer(arguments)

    async def coroutine(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = await agent.answer_async(method.bind(args, kwargs))
        return (item for item in result) if method.is_iterator else result

    def async_iterator(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return _AsyncItems(_items_async(agent, method.bind(args, kwargs)))

    function = async_iterator if method.is_async_iterator else coroutine if method.is_coroutine else plain
    return update_wrapper(function, method.function, updated=())  # Its `__dict__` may mark it as abstract.


def _items(agent: MethodAgent, arguments: Arguments) -> Generator[Any, None, None]:
    if not agent.streams_items:
        yield from agent.answer(arguments)
        return
    handover = _Handover(agent)
    with closing(agent.stream(arguments)) as events:
        for event in events:
            yield from handover.new_items(event)


async def _items_async(agent: MethodAgent, arguments: Arguments) -> AsyncGenerator[Any, None]:
    if not agent.streams_items:
        for item in await agent.answer_async(arguments):
            yield item
        return
    handover = _Handover(agent)
    async with aclosing(agent.stream_async(arguments)) as events:
        async for event in events:
            for item in handover.new_items(event):
                yield item


class _Handover:
    """An item cannot be taken back. So a later attempt goes on from there only if it begins with the same items."""

    def __init__(self, agent: MethodAgent) -> None:
        self._agent = agent
        self._given: list[Any] = []  # As JSON data, since the caller may change the items themselves.
        self._agrees = True

    def new_items(self, event: Event) -> list[Any]:
        if isinstance(event, ListItem) and event.depth == 0:
            return [event.value] if self._is_next(event) else []
        if isinstance(event, Finished) and event.depth == 0:
            self._confirm(event)
        return []

    def _is_next(self, item: ListItem) -> bool:
        data = self._agent.method.output.dump([item.value])
        self._agrees = self._agrees or item.index == 0
        if item.index < len(self._given):
            self._agrees = self._agrees and data == self._given[item.index]
            return False
        if self._agrees:
            self._given.append(data)
        return self._agrees

    def _confirm(self, end: Finished[list[Any]]) -> None:
        if len(end.response.unwrap()) == len(self._given) and self._agrees:
            return
        self._agent.meter.add(MethodMetrics(failures=1))
        error = ParseError(
            f"{self._agent.name} had given {len(self._given)} items when the model changed its answer, so discard "
            "them. The final list is in this error's `response.content`. To get only final items, return a list."
        )
        error.response = end.response
        raise error


class _AsyncItems(AsyncGenerator[Any, None]):
    """It can also be awaited: type checkers require that where the stub is an `async def` without a `yield`."""

    def __init__(self, items: AsyncGenerator[Any, None]) -> None:
        self._items = items

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self

    async def asend(self, value: None) -> Any:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> Any:
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        await self._items.aclose()
