"""The base classes of the built-in models."""

from __future__ import annotations

import queue
import threading
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from codeagent.core.cancel import CancelSignal, next_in
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.gate import CallPolicy
from codeagent.core.messages import Pdf
from codeagent.core.model import CallOptions, Delta, Model, ModelRequest, Reply
from codeagent.models.prices import listed_context_window
from codeagent.models.providers import Provider, Settings

Items = Generator[Delta | Reply, None, None]
AsyncItems = AsyncGenerator[Delta | Reply, None]
_Delivery = Delta | Reply | BaseException
Deliver = Callable[[_Delivery], object]


class ProviderModel(Model):
    """A model holds only its settings. Connections, weights and keys from the environment belong to the process."""

    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        self.provider = provider.name
        self.name = name
        self.settings = settings
        self.policy = policy
        self.image_limits = provider.image_limits
        self.reads_images = provider.is_vendor if settings.reads_images is None else settings.reads_images
        reads_pdfs = provider.is_vendor if settings.reads_pdfs is None else settings.reads_pdfs
        self.pdf_limits = provider.pdf_limits if reads_pdfs else None
        self.tools_displace_schema = provider.tools_displace_schema
        self._provider = provider

    @cached_property
    def context_window(self) -> int | None:
        is_listed = self.settings.context_window is None and self._provider.is_vendor
        return listed_context_window(self.provider, self.name) if is_listed else self.settings.context_window

    def complete(self, request: ModelRequest, options: CallOptions) -> Reply:
        *_, reply = self._items(self._sendable(request), options, streaming=False)
        return cast(Reply, reply)

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply:
        *_, reply = [item async for item in self._items_async(self._sendable(request), options, streaming=False)]
        return cast(Reply, reply)

    def stream(self, request: ModelRequest, options: CallOptions) -> Items:
        return self._items(self._sendable(request), options, streaming=True)

    def stream_async(self, request: ModelRequest, options: CallOptions) -> AsyncItems:
        return self._items_async(self._sendable(request), options, streaming=True)

    @abstractmethod
    def _items(self, request: ModelRequest, options: CallOptions, streaming: bool) -> Items:
        """Make one call, and yield its deltas and then its reply."""

    @abstractmethod
    def _items_async(self, request: ModelRequest, options: CallOptions, streaming: bool) -> AsyncItems: ...

    def _sendable(self, request: ModelRequest) -> ModelRequest:
        """The request without its output schema, if the provider cannot take one beside tools."""
        pdfs = (part for message in request.messages for part in message.parts if isinstance(part, Pdf))
        if self.pdf_limits is None and (pdf := next(pdfs, None)):
            raise ModelError(
                f"{self.id} does not read PDFs, and the conversation holds {pdf.name!r}. Use a model that does.",
                code=ErrorCode.LLM_BAD_REQUEST,
            )
        return replace(request, output=None) if request.tools and self.tools_displace_schema else request

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._provider, self.name, self.settings, self.policy)


class ThreadedModel(ProviderModel):
    """A model whose work blocks inside another library. It works on a thread, so that the caller can stop waiting."""

    @abstractmethod
    def generate(self, request: ModelRequest, streaming: bool, stop: CancelSignal, deliver: Deliver) -> Reply:
        """Deliver each delta, and return the reply. Once `stop` is set, end soon: the outcome is ignored."""

    def _items(self, request: ModelRequest, options: CallOptions, streaming: bool) -> Items:
        items: queue.SimpleQueue[_Delivery] = queue.SimpleQueue()
        with self._working(request, options, streaming, items.put) as seconds_left:
            while isinstance(item := next_in(items, seconds_left()), Delta):
                yield item
        yield _checked(item)

    async def _items_async(self, request: ModelRequest, options: CallOptions, streaming: bool) -> AsyncItems:
        import asyncio

        loop = asyncio.get_running_loop()
        items: asyncio.Queue[_Delivery] = asyncio.Queue()

        def deliver(item: _Delivery) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(items.put_nowait, item)

        with self._working(request, options, streaming, deliver) as seconds_left:
            while True:
                async with asyncio.timeout(seconds_left()):
                    item = await items.get()
                if not isinstance(item, Delta):
                    break
                yield item
        yield _checked(item)

    @contextmanager
    def _working(
        self, request: ModelRequest, options: CallOptions, streaming: bool, deliver: Deliver
    ) -> Iterator[Callable[[], float]]:
        """Run `generate` on a thread until the block ends. The block gets a function that gives the seconds left."""
        stop = CancelSignal()
        deadline = time.monotonic() + options.seconds

        def seconds_left() -> float:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            return min(left, threading.TIMEOUT_MAX)

        def cancel() -> None:
            deliver(ModelError(f"The call to {self.id} was cancelled."))
            stop.set()

        def work() -> None:
            try:
                deliver(self.generate(request, streaming, stop, deliver))
            except BaseException as error:  # A panic in Rust is not an Exception.
                deliver(error)

        try:
            with options.cancel.calling(cancel):
                threading.Thread(target=work, name=self.id, daemon=True).start()
                yield seconds_left
        except (TimeoutError, queue.Empty):
            message = f"{self.id} had not finished its reply after {options.seconds:.1f} seconds."
            raise ModelError(message, code=ErrorCode.LLM_TIMEOUT, retryable=True) from None
        finally:
            stop.set()


def _checked(item: Reply | BaseException) -> Reply:
    if isinstance(item, BaseException):
        raise item
    return item
