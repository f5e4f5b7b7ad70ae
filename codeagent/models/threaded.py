"""A model whose work blocks inside another library. It runs on a thread, so that the caller can always leave."""

from __future__ import annotations

import queue
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import cast

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.model import CallOptions, Delta, ModelRequest, Reply
from codeagent.models.base import ProviderModel

_Item = Delta | Reply | BaseException
_Work = Callable[[CancelSignal], Generator[Delta | Reply, None, None]]


class ThreadedModel(ProviderModel):
    @abstractmethod
    def generate(
        self, request: ModelRequest, streaming: bool, stop: CancelSignal
    ) -> Generator[Delta | Reply, None, None]:
        """Give deltas and then the reply. It is closed at its next delta once `stop` is set."""

    def complete(self, request: ModelRequest, options: CallOptions) -> Reply:
        *_, reply = self._items(request, options, streaming=False)
        return cast(Reply, reply)

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply:
        return cast(Reply, [item async for item in self._items_async(request, options, streaming=False)][-1])

    def stream(self, request: ModelRequest, options: CallOptions) -> Generator[Delta | Reply, None, None]:
        return self._items(request, options, streaming=True)

    def stream_async(self, request: ModelRequest, options: CallOptions) -> AsyncGenerator[Delta | Reply, None]:
        return self._items_async(request, options, streaming=True)

    def _items(
        self, request: ModelRequest, options: CallOptions, streaming: bool
    ) -> Generator[Delta | Reply, None, None]:
        items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        with self._working(partial(self.generate, request, streaming), options, items.put) as seconds_left:
            item = None
            while not isinstance(item, Reply):
                yield (item := _checked(items.get(timeout=seconds_left())))

    async def _items_async(
        self, request: ModelRequest, options: CallOptions, streaming: bool
    ) -> AsyncGenerator[Delta | Reply, None]:
        import asyncio

        loop = asyncio.get_running_loop()
        items: asyncio.Queue[_Item] = asyncio.Queue()

        def deliver(item: _Item) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(items.put_nowait, item)

        with self._working(partial(self.generate, request, streaming), options, deliver) as seconds_left:
            item = None
            while not isinstance(item, Reply):
                async with asyncio.timeout(seconds_left()):
                    item = _checked(await items.get())
                yield item

    @contextmanager
    def _working(
        self, generate: _Work, options: CallOptions, deliver: Callable[[_Item], object]
    ) -> Iterator[Callable[[], float]]:
        """Keep a worker going for as long as the block lasts."""
        stop = CancelSignal()
        deadline = time.monotonic() + options.seconds

        def seconds_left() -> float:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            return min(left, threading.TIMEOUT_MAX)

        def cancel() -> None:
            stop.set()
            deliver(ModelError(f"The call to {self.id} was cancelled."))

        try:
            with options.cancel.calling(cancel):
                threading.Thread(target=_work, args=(generate, stop, deliver), name=self.id, daemon=True).start()
                yield seconds_left
        except (TimeoutError, queue.Empty):
            message = f"{self.id} had not finished its reply after {options.seconds:.1f} seconds."
            raise ModelError(message, code=ErrorCode.LLM_TIMEOUT, retryable=True) from None
        finally:
            stop.set()


def _work(generate: _Work, stop: CancelSignal, deliver: Callable[[_Item], object]) -> None:
    try:
        with closing(generate(stop)) as items:
            for item in items:
                if stop.is_set():
                    return
                deliver(item)
    except BaseException as error:  # A panic in Rust is not an Exception.
        deliver(error)


def _checked(item: _Item) -> Delta | Reply:
    if isinstance(item, BaseException):
        raise item
    return item
