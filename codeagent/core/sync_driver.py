"""Performs actions by blocking. It uses no event loop of the caller's, so it also works inside a running one."""

from __future__ import annotations

import asyncio
import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar, cast

from codeagent.core.actions import Cancelled, Fork, Io, Publish, Steps, TimedOut
from codeagent.core.background import background_loop, in_thread, on_background_loop
from codeagent.core.cancel import CancelSignal, next_in
from codeagent.core.events import Event

T = TypeVar("T")

MOST_THREADS_PER_FORK = 32  # Unless it has a limit of its own.


def finish(steps: Steps[T], cancel: CancelSignal | None = None, publish: Callable[[Event], object] = id) -> T:
    events = stream(steps, cancel or CancelSignal())
    try:
        while True:
            publish(next(events))
    except StopIteration as end:
        return cast("T", end.value)
    finally:
        events.close()


def stream(steps: Steps[T], cancel: CancelSignal) -> Generator[Event, None, T]:
    """Give the events as they come. Closing the generator, or Ctrl-C, cancels the work and cleans up."""
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    unwinding = dropped = False
    while True:
        try:
            action = resume(value)
        except StopIteration as end:
            return cast("T", end.value)
        except Cancelled:
            if dropped:
                raise GeneratorExit from None
            raise
        resume, value = steps.send, None
        try:
            if isinstance(action, Io):
                value = _perform(action, CancelSignal() if unwinding else cancel)
            elif isinstance(action, Fork):
                value = yield from _fork(action.branches, action.limit or MOST_THREADS_PER_FORK, cancel)
            elif isinstance(action, Publish) and not unwinding:
                yield action.event
        except BaseException as error:
            dropped = dropped or isinstance(error, GeneratorExit)
            resume, value = steps.throw, Cancelled() if isinstance(error, GeneratorExit) else error
            if not isinstance(error, Exception):
                unwinding = True
                cancel.set()
        if cancel.is_set() and not unwinding:
            resume, value, unwinding = steps.throw, Cancelled(), True


def _perform(io: Io[T], cancel: CancelSignal) -> T:
    if io.blocking and io.seconds is None:
        return io.blocking()
    if io.blocking:
        return _await(in_thread(io.blocking), io.seconds, cancel)
    assert io.awaitable
    if _on_background_loop():
        raise RuntimeError("An async tool made a blocking agent call, which would hang. Use the `_async` method.")
    return _await(on_background_loop(io.awaitable), io.seconds, cancel)


def _on_background_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is background_loop()
    return False


def _await(future: Future[T], seconds: float | None, cancel: CancelSignal) -> T:
    try:
        cancel.wait(seconds, or_until=future)
        if not future.done():
            raise Cancelled if cancel.is_set() else TimedOut
        return future.result()
    finally:
        future.cancel()


def _fork(branches: Sequence[Steps[T]], limit: int, cancel: CancelSignal) -> Generator[Event, None, list[T]]:
    if len(branches) == 1:
        return [(yield from stream(branches[0], cancel))]
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    waiting = deque(enumerate(branches))
    news: queue.SimpleQueue[Event | None] = queue.SimpleQueue()  # None: a branch has ended.

    def work() -> None:
        with suppress(IndexError):
            while True:
                number, branch = waiting.popleft()
                try:
                    if cancel.is_set():
                        raise Cancelled
                    results[number] = finish(branch, cancel, news.put)
                except BaseException as error:
                    errors[number] = error
                news.put(None)

    for _ in range(min(len(branches), limit)):
        in_thread(work)
    for _ in branches:
        while (event := next_in(news)) is not None:
            yield event
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(branches))]
