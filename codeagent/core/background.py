"""Work that cannot run where its caller is: blocking calls go to a thread, and coroutines to one shared loop."""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id: a fork does not inherit the loop's thread.


def in_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread each, not a pool: work that hangs must not hold up other work or the program's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # An asyncio future cannot hold it, and would never finish.
            failure = RuntimeError("the function raised StopIteration")
            failure.__cause__ = error
            future.set_exception(failure)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="codeagent", daemon=True).start()
    return future


def background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        fresh = asyncio.new_event_loop()
        loop = _loops.setdefault(os.getpid(), fresh)
        if loop is fresh:
            threading.Thread(target=loop.run_forever, name="codeagent-loop", daemon=True).start()
        else:
            fresh.close()
    return loop


def on_background_loop(work: Callable[[], Awaitable[T]]) -> Future[T]:
    async def run() -> T:
        return await work()

    return asyncio.run_coroutine_threadsafe(run(), background_loop())
