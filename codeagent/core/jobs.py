"""Steps that go on in the background, in a thread or a task according to the driver, while their starter continues."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from concurrent import futures
from functools import partial
from typing import Any, Generic, TypeVar

from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Cancelled, Io, Publish, Steps
from codeagent.core.background import in_thread
from codeagent.core.cancel import CancelSignal
from codeagent.core.events import Event

T = TypeVar("T")

_SECONDS_BETWEEN_CHECKS = 0.05  # The sync driver notices a cancellation only between actions.


class Job(Generic[T]):
    """The `cancel` signal ends it. Its events are published when its result is taken."""

    def __init__(self, steps: Steps[T], cancel: CancelSignal) -> None:
        self._steps = steps
        self._cancel = cancel
        self._events: list[Event] = []
        self._future: futures.Future[T] = futures.Future()
        self._task: Any = None

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def start(self) -> Steps[Job[T]]:
        yield from Io(self._start_thread, self._start_task)
        return self

    def result(self) -> Steps[T]:
        while not self.is_done:
            yield from wait_for_any([self], _SECONDS_BETWEEN_CHECKS)
        for event in self._events:
            yield Publish(event)
        return self._future.result()

    def _start_thread(self) -> None:
        self._future = in_thread(partial(sync_driver.finish, self._steps, self._cancel, self._events.append))

    async def _start_task(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        async def publish(event: Event) -> None:
            self._events.append(event)

        try:
            if self._cancel.is_set():
                raise Cancelled
            with self._cancel.calling(partial(asyncio.get_running_loop().call_soon_threadsafe, self._task.cancel)):
                self._future.set_result(await async_driver.finish(self._steps, self._cancel, publish))
        except BaseException as error:
            self._future.set_exception(error)


def wait_for_any(jobs: Collection[Job[Any]], seconds: float) -> Io[Any]:
    """There must be at least one job."""
    return Io(
        lambda: futures.wait([job._future for job in jobs], seconds, futures.FIRST_COMPLETED),
        lambda: asyncio.wait([job._task for job in jobs], timeout=seconds, return_when=asyncio.FIRST_COMPLETED),
    )
