"""Performs actions on the running event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from codeagent.core.actions import Cancelled, Fork, Io, Publish, Steps, TimedOut
from codeagent.core.background import in_thread
from codeagent.core.cancel import CancelSignal
from codeagent.core.events import Event

T = TypeVar("T")
Publisher = Callable[[Event], Awaitable[None]]

MOST_UNREAD_EVENTS = 64


async def finish(steps: Steps[T], cancel: CancelSignal | None = None, publish: Publisher | None = None) -> T:
    """Cancelling the task cancels the work and cleans up."""
    cancel = cancel or CancelSignal()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            action = resume(value)
        except StopIteration as end:
            return cast("T", end.value)
        resume, value = steps.send, None
        try:
            if isinstance(action, Io):
                value = await _perform(action)
            elif isinstance(action, Fork):
                value = await _fork(action.branches, action.limit, cancel, publish)
            elif isinstance(action, Publish) and publish and not cancel.is_set():
                await publish(action.event)
        except BaseException as error:
            resume, value = steps.throw, Cancelled() if isinstance(error, GeneratorExit) else error
            if not isinstance(error, Exception):
                cancel.set()


async def stream(steps: Steps[Any], cancel: CancelSignal) -> AsyncGenerator[Event, None]:
    """Give the events as they come. Closing or dropping the generator cancels the work."""
    news: asyncio.Queue[Event | None] = asyncio.Queue()  # None: the work has ended.
    room = asyncio.Semaphore(MOST_UNREAD_EVENTS)

    async def publish(event: Event) -> None:
        await room.acquire()
        news.put_nowait(event)

    task = asyncio.create_task(finish(steps, cancel, publish))
    task.add_done_callback(lambda _: news.put_nowait(None))
    try:
        while (event := await news.get()) is not None:
            room.release()
            yield event
        task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])


async def _perform(io: Io[T]) -> T:
    if io.awaitable:
        work = io.awaitable()
    else:
        assert io.blocking
        work = asyncio.wrap_future(in_thread(io.blocking))
    if io.seconds is None:
        return await _outcome(work)
    try:
        async with asyncio.timeout(io.seconds) as timeout:
            return await _outcome(work)
    except TimeoutError:
        if timeout.expired():
            raise TimedOut from None
        raise


async def _outcome(work: Awaitable[T]) -> T:
    """If a tool awaits something that was cancelled, the tool has failed. Nobody has cancelled the run."""
    try:
        return await work
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and not task.cancelling():
            raise concurrent.futures.CancelledError from error  # An ordinary exception, as under the sync driver.
        raise


async def _fork(
    branches: Sequence[Steps[T]], limit: int | None, cancel: CancelSignal, publish: Publisher | None
) -> list[T]:
    if len(branches) == 1:
        return [await finish(branches[0], cancel, publish)]
    room = asyncio.Semaphore(limit or len(branches))

    async def in_turn(branch: Steps[T]) -> T:
        async with room:
            return await finish(branch, cancel, publish)

    tasks = [asyncio.create_task(in_turn(branch) if limit else finish(branch, cancel, publish)) for branch in branches]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
