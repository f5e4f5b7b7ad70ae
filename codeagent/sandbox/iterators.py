"""The iterators that host functions return. They stay on the host, and the code pulls each item by its position.

An item is read only when the code asks for it, and is kept for code that asks again after a rollback.
"""

from __future__ import annotations

import asyncio
import os
import queue
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.background import background_loop, in_thread
from codeagent.core.errors import ToolError
from codeagent.core.execution import CallOutcome, Pulled
from codeagent.sandbox.values import dumps_for_guest, unsendable
from codeagent.tools.tool import failure
from codeagent_guest.wire.encode import is_data
from codeagent_guest.wire.types import Handle

_END = CallOutcome()
_SECONDS_TO_CLOSE = 5
_NEVER_LAZY = frozenset({str, int, float, bool, list, dict, type(None)})

Screen = Callable[[CallOutcome], CallOutcome]
_Work = tuple[Callable[[], None], futures.Future[None]]


class HostIterator:
    """What has been read of one iterator: its encoded items, and then its `ending`, which may be a failure.

    With no `source`, it holds only what a stored run recorded. Each item passes its `screen` before it is kept.
    """

    def __init__(self, name: str, source: Any = None, timeout: float | None = None) -> None:
        self.name = name
        self.readers = 1
        self.ending: CallOutcome | None = None
        self.screen: Screen | None = None
        self._screen_error: Exception | None = None
        self._items: list[bytes] = []
        self._first = 0  # The position of `_items[0]`.
        self._reported = 0
        self._source = source
        self._iterator: Any = None
        self._timeout = timeout
        self._is_async = isinstance(source, AsyncIterable) and not isinstance(source, Iterable)
        self._reading = threading.Lock()
        self._reading_async = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._home = _Home()

    def known(self, position: int) -> CallOutcome | None:
        """The answer to a pull, if it needs no reading."""
        if 0 <= position - self._first < len(self._items):
            return CallOutcome(self._items[position - self._first])
        return self.ending if position == self._count else self._lost()

    def read(self, position: int, seconds: float | None) -> Steps[CallOutcome]:
        if outcome := self.known(position):
            return outcome
        seconds = min((limit for limit in (seconds, self._timeout) if limit is not None), default=None)
        try:
            if self._is_async:
                yield from Io(awaitable=partial(self._read_async, position), seconds=seconds)
            else:
                work = partial(self._read, position)
                yield from Io(partial(self._home.run, work), partial(self._home.run_async, work), seconds)
        except TimedOut:
            message = f"The next item of {self.name} did not come in {seconds:.3g} s."
            self.ending = CallOutcome(error_type="TimeoutError", error_message=message)
        if error := self._screen_error:
            self._screen_error = None
            raise error
        return self.known(position) or self._lost()

    def forget_before(self, position: int) -> None:
        if self.readers == 1 and self._first < position <= self._count:
            del self._items[: position - self._first]
            self._first = position

    def news(self, key: str) -> Pulled:
        """What was read since the last time, for the journal."""
        ending = self.ending  # Taken first, so that no item before it is missed.
        pulled = Pulled(key, self._reported, self._items[self._reported - self._first :], ending)
        self._reported += len(pulled.items)
        return pulled

    def note(self, pulled: Pulled) -> None:
        """Take the items that a stored run recorded. A live iterator holds them already."""
        if self._source is None and pulled.first == self._count:
            self._items += pulled.items
            self._reported, self.ending = self._count, self.ending or pulled.ending

    def close(self) -> futures.Future[None] | None:
        """Start closing it, and give any future to wait for. A read in progress ends first, and is not awaited."""
        if self._source is None:
            return None
        self.ending = self.ending or self._lost()
        if not self._is_async:
            is_busy = self._reading.locked()
            closing = self._home.finish(self._close, may_block=not is_busy)
            return None if is_busy else closing
        loop = self._loop if self._loop and self._loop.is_running() else background_loop()
        return asyncio.run_coroutine_threadsafe(self._close_async(), loop)

    @property
    def _count(self) -> int:
        return self._first + len(self._items)

    def _read(self, position: int) -> None:
        with self._reading:
            if self.known(position) is None:
                try:
                    if self._iterator is None:
                        self._iterator = iter(self._open_source())
                    self._add(next(self._iterator))
                except BaseException as error:
                    self._stop(error, StopIteration)

    async def _read_async(self, position: int) -> None:
        self._loop = self._loop or asyncio.get_running_loop()
        if not self._loop.is_running():  # A loop closes its generators as it ends, and they would seem exhausted.
            self.ending = self.ending or self._lost()
        elif self._loop is not asyncio.get_running_loop():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._read_async(position), self._loop))
        else:
            async with self._reading_async:
                if self.known(position) is None:
                    try:
                        if self._iterator is None:
                            self._iterator = aiter(self._open_source())
                        self._add(await anext(self._iterator))
                    except BaseException as error:
                        self._stop(error, StopAsyncIteration)

    def _open_source(self) -> Any:
        if self._source is None:
            raise ToolError(self._lost().error_message)
        return self._source

    def _add(self, item: Any) -> None:
        if self.screen:
            try:
                outcome = self.screen(CallOutcome(item))
            except Exception as error:  # An interceptor's error ends the run, so the code must not catch it.
                outcome, self._screen_error = self._lost(), error
            if outcome.error_type:
                self.ending = self.ending or outcome
                return
            item = outcome.value
        try:
            encoded = dumps_for_guest(item)
        except Exception as error:
            self.ending = self.ending or unsendable(f"An item of {self.name}", error)
        else:
            if self.ending is None:
                self._items.append(encoded)

    def _stop(self, error: BaseException, end: type[Exception]) -> None:
        """The failure is kept, since a generator that has raised would seem exhausted the next time."""
        if not isinstance(error, Exception):
            self.ending = self.ending or self._lost()
            raise error
        self.ending = self.ending or (_END if isinstance(error, end) else failure(error, self.name))

    def _lost(self) -> CallOutcome:
        message = (
            f"The iterator from {self.name} was interrupted, as by a resume of the run, and has only the "
            f"{self._count:,} items read until then. Call {self.name} again to read from the start."
        )
        return CallOutcome(error_type="ToolError", error_message=message)

    def _close(self) -> None:
        with self._reading:
            for each in self._to_close("close"):
                with suppress(Exception):
                    each.close()

    async def _close_async(self) -> None:
        async with self._reading_async:
            for each in self._to_close("aclose"):
                with suppress(Exception):
                    await each.aclose()

    def _to_close(self, method: str) -> list[Any]:
        parts = [self._source] if self._iterator is self._source else [self._iterator, self._source]
        self._source = self._iterator = None
        return [each for each in parts if hasattr(each, method)]


class _Home:
    """Reads an iterator in one thread, as an SQLite cursor needs: the one that made it if possible, else a new one."""

    def __init__(self) -> None:
        self._maker = threading.current_thread()
        self._queue: queue.SimpleQueue[_Work | None] | None = None
        self._lock = threading.RLock()

    def run(self, work: Callable[[], None]) -> None:
        if self._queue is None and threading.current_thread() is self._maker:
            work()
        else:
            self._submit(work).result()

    async def run_async(self, work: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._submit(work))

    def finish(self, work: Callable[[], None], *, may_block: bool) -> futures.Future[None] | None:
        """Do the last work, and let the thread end."""
        with self._lock:
            if self._queue or not may_block:
                done = self._submit(work)
                assert self._queue
                self._queue.put(None)
                self._queue = None
                return done
        work()
        return None

    def _submit(self, work: Callable[[], None]) -> futures.Future[None]:
        done: futures.Future[None] = futures.Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            if self._queue is None:
                self._queue = queue.SimpleQueue()
                in_thread(partial(_work_through, self._queue))
                weakref.finalize(self, self._queue.put, None)
            self._queue.put((work, done))
        return done


def _work_through(waiting: queue.SimpleQueue[_Work | None]) -> None:
    while task := waiting.get():
        try:
            task[0]()
            task[1].set_result(None)
        except BaseException as error:
            task[1].set_exception(error)
        del task  # It would keep the iterator alive.


class Iterators:
    """The iterators of one sandbox, or of all the sandboxes of a run, by the keys that the code knows them by.

    Unless it `keeps_items`, an item is dropped once the code is past it and no fork may want it.
    """

    def __init__(self, *, keeps_items: bool) -> None:
        self.keeps_items = keeps_items
        self._by_key: dict[str, HostIterator] = {}
        self._closing: list[futures.Future[None]] = []
        self._owner = os.getpid()

    def __getitem__(self, key: str) -> HostIterator:
        return self._by_key.get(key) or HostIterator("that function")

    def adopt(self, outcome: CallOutcome, name: str, timeout: float | None = None) -> CallOutcome:
        """The outcome with a handle in place of an iterator."""
        if type(value := outcome.value) in _NEVER_LAZY or not _is_lazy(value):
            return outcome
        self._by_key[key := os.urandom(8).hex()] = HostIterator(name, value, timeout)
        return CallOutcome(Handle(key))

    def expect(self, handle: Handle, name: str, screen: Screen | None) -> None:
        """Set an iterator's screen. One from the journal also needs a place for its recorded items."""
        self._by_key.setdefault(handle.key, HostIterator(name)).screen = screen

    def shared(self) -> Iterators:
        """The same iterators, for a fork. Each is closed with the last sandbox that has it."""
        other = Iterators(keeps_items=self.keeps_items)
        with _counting:
            other._by_key = self._by_key.copy()
            for iterator in other._by_key.values():
                iterator.readers += 1
        return other

    def close(self) -> None:
        """Start closing them. `closed` waits for that."""
        if self._owner != os.getpid():  # In a fork of the host, their connections are the parent's.
            return
        with _counting:
            held, self._by_key = self._by_key.values(), {}
            for iterator in held:
                iterator.readers -= 1
            unread = [iterator for iterator in held if not iterator.readers]
        self._closing += filter(None, [iterator.close() for iterator in unread])

    def closed(self) -> Steps[None]:
        closing, self._closing = self._closing, []
        if closing:
            yield from Io(partial(futures.wait, closing, _SECONDS_TO_CLOSE))

    def wait_unless_on_a_loop(self) -> None:
        """An async iterator may need that very loop to close."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            sync_driver.finish(self.closed())

    async def wait_async(self) -> None:
        await async_driver.finish(self.closed())


_counting = threading.RLock()


def _is_lazy(value: Any) -> bool:
    """An iterator, or what has no length and can only be iterated, such as an API's pager."""
    if isinstance(value, Iterator | AsyncIterator):
        return True
    return isinstance(value, Iterable | AsyncIterable) and not (isinstance(value, Sized) or is_data(value))
