"""Many runs at once: in threads, in tasks, or on the user's executor."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import queue
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from operator import length_hint
from typing import Any, TextIO, cast

from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Io, Publish, Steps
from codeagent.core.background import in_thread
from codeagent.core.cancel import CancelSignal, next_in
from codeagent.core.errors import AgentError, ErrorCode, InputError
from codeagent.core.events import Finished
from codeagent.core.response import Response
from codeagent.core.run import new_id
from codeagent.core.settings import checked_count
from codeagent.core.text import clip, printable
from codeagent.core.usage import NO_USAGE, Usage

DEFAULT_CONCURRENCY = 8
# While a streamed batch waits for a slow input, it goes on until this many times `concurrency` are held in memory.
READ_AHEAD = 32
SECONDS_TO_UNWIND = 2.0  # A cancelled run ends at once, unless it is inside a blocking tool.

# Every other input would meet these errors too.
FATAL_TO_ALL = {
    ErrorCode.CONFIGURATION_ERROR,
    ErrorCode.LLM_AUTHENTICATION_FAILED,
    ErrorCode.LLM_BILLING,
    ErrorCode.SANDBOX_UNAVAILABLE,
}


@dataclass(frozen=True, slots=True)
class Job:
    """How one input is run: `steps(input, run_id, cancel)`. Copies of a job are equal, even in other processes."""

    steps: Callable[[Any, str, CancelSignal], Steps[Response[Any]]] = field(compare=False)
    model: str = field(default="", compare=False)
    id: str = field(default_factory=new_id)

    def run(self, input: Any, run_id: str, cancel: CancelSignal) -> Response[Any]:
        return sync_driver.finish(self.steps(input, run_id, cancel), cancel)


def failed_response(cause: BaseException, model: str, run_id: str, usage: Usage = NO_USAGE) -> Response[Any]:
    """In a batch, even an unexpected exception is only the failure of its own input."""
    if isinstance(cause, AgentError):
        error = cause
    else:
        error = AgentError(clip(f"{type(cause).__name__}: {cause}", 2000), code=ErrorCode.UNEXPECTED_ERROR)
        error.__cause__ = cause
    error.response = Response(error=error, usage=usage, model=model, run_id=run_id)
    return error.response


@dataclass(frozen=True)
class Batch:
    """A job over inputs. At most `read_ahead` times `concurrency` inputs are started and not yet handed over.

    Without `in_order`, each response is handed over as soon as it is there.
    """

    job: Job
    inputs: Any
    concurrency: int = DEFAULT_CONCURRENCY
    read_ahead: float = math.inf
    in_order: bool = True
    run_id_of: Callable[[Any], str] = lambda _: new_id()
    executor: Executor | None = None
    title: str = ""
    progress: bool | None = False

    def __post_init__(self) -> None:
        is_iterable = any(hasattr(self.inputs, name) for name in ("__iter__", "__aiter__", "__getitem__"))
        # The others can be iterated, but give characters, keys or column names.
        if not is_iterable or isinstance(self.inputs, str | bytes | Mapping) or hasattr(self.inputs, "columns"):
            raise InputError(
                f"A batch takes an iterable of inputs, not one {type(self.inputs).__name__}. "
                'Give a list, a generator, a column such as df["text"], or the values() of a dict.'
            )
        checked_count("concurrency", self.concurrency, least=1)

    def responses(self) -> Generator[Response[Any], None, None]:
        """Closing the generator cancels what is running."""
        with closing(sync_driver.stream(self._schedule(_Threads(self)), CancelSignal())) as events:
            for event in events:
                yield cast("Finished[Any]", event).response

    async def responses_async(self) -> AsyncGenerator[Response[Any], None]:
        async with aclosing(async_driver.stream(self._schedule(_Tasks(self)), CancelSignal())) as events:
            async for event in events:
                yield cast("Finished[Any]", event).response

    def _schedule(self, workers: _Threads) -> Steps[None]:
        finished: dict[int, Response[Any]] = {}
        started = handed_over = 0
        asked = False
        end: _InputsEnded | None = None
        with _progress_bar(self.title, length_hint(self.inputs) or None, self.progress) as count:
            try:
                while end is None or handed_over < started:
                    if (due := handed_over if self.in_order else next(iter(finished), -1)) in finished:
                        yield Publish(Finished(finished.pop(due)))
                        handed_over += 1
                        continue
                    has_room = started - handed_over < self.concurrency * self.read_ahead
                    if has_room and not asked and len(workers.running) < self.concurrency:
                        workers.ask_for_input()
                        asked = True
                    match (yield from workers.next_news()):
                        case _NextInput(input):
                            workers.start(started, input)
                            started, asked = started + 1, False
                        case _RunEnded(position):
                            finished[position] = workers.collect(position)
                            count(finished[position].success)
                        case _InputsEnded() as end:
                            pass
            finally:
                yield from workers.stop()
        if end.error:  # Raised last, so that the work already paid for is handed over first.
            raise end.error


@dataclass(frozen=True, slots=True)
class _NextInput:
    input: Any


@dataclass(frozen=True, slots=True)
class _InputsEnded:
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class _RunEnded:
    position: int


_News = _NextInput | _InputsEnded | _RunEnded
_Pending = Future[Response[Any]] | asyncio.Future[Response[Any]]


@dataclass(frozen=True, slots=True)
class _Running:
    future: _Pending
    run_id: str
    cancel: CancelSignal


@lru_cache(maxsize=4)
def _first_copy(job: Job) -> Job:
    """An executor sends a copy of the agent with every input. Reusing the first keeps its sandboxes and rate limits."""
    return job


def _run_on_executor(job: Job, input: Any, run_id: str) -> Response[Any]:
    return _first_copy(job).run(input, run_id, CancelSignal())


class _Threads:
    """Reads inputs and starts runs when told to, and reports the outcome of both as news."""

    def __init__(self, batch: Batch) -> None:
        self.running: dict[int, _Running] = {}
        self._batch = batch
        self._news: Any = queue.SimpleQueue()

    @cached_property
    def _iterator(self) -> Iterator[Any]:
        return cast("Iterator[Any]", iter(self._batch.inputs))

    def ask_for_input(self) -> None:
        """The input is read in the caller's own thread, as a database cursor requires."""
        try:
            self._news.put_nowait(_NextInput(next(self._iterator)))
        except Exception as error:
            self._news.put_nowait(_InputsEnded(None if isinstance(error, StopIteration) else error))

    def start(self, position: int, input: Any) -> None:
        run_id, cancel = "", CancelSignal()
        try:
            run_id = self._batch.run_id_of(input)
            if self._batch.executor:
                # One opaque callable, since Dask looks for tasks and keys of its own among a call's arguments.
                future = self._adopt(
                    self._batch.executor.submit(partial(_run_on_executor, self._batch.job, input, run_id))
                )
            else:
                future = self._start_here(input, run_id, cancel)
        except Exception as error:
            future = Future()
            future.set_exception(error)
            future = self._adopt(future)
        self.running[position] = _Running(future, run_id, cancel)
        future.add_done_callback(lambda _: self._news.put_nowait(_RunEnded(position)))

    def collect(self, position: int) -> Response[Any]:
        ended = self.running.pop(position)
        try:
            return ended.future.result()
        except (Exception, asyncio.CancelledError) as error:
            return failed_response(error, self._batch.job.model, ended.run_id)

    def stop(self) -> Steps[None]:
        for each in self.running.values():
            each.cancel.set()
            each.future.cancel()
        if self.running and not self._batch.executor:
            futures: list[Any] = [each.future for each in self.running.values()]
            blocking = partial(concurrent.futures.wait, futures, SECONDS_TO_UNWIND)
            yield Io(blocking, partial(asyncio.wait, futures, timeout=SECONDS_TO_UNWIND))

    def next_news(self) -> Io[_News]:
        return Io(partial(next_in, self._news), self._news.get)

    def _start_here(self, input: Any, run_id: str, cancel: CancelSignal) -> _Pending:
        return in_thread(partial(self._batch.job.run, input, run_id, cancel))

    def _adopt(self, future: Future[Response[Any]]) -> _Pending:
        return future


class _Tasks(_Threads):
    """The same on an event loop, which can also read an async iterable."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self._news = asyncio.Queue()
        self._wanted = asyncio.Semaphore(0)
        self._reader: asyncio.Task[None] | None = None

    def ask_for_input(self) -> None:
        if not isinstance(self._batch.inputs, AsyncIterable):
            super().ask_for_input()
        elif self._reader:
            self._wanted.release()
        else:
            self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        """Runs as a task of its own, so that waiting for an input holds up no response."""
        try:
            async for input in self._batch.inputs:
                self._news.put_nowait(_NextInput(input))
                await self._wanted.acquire()
        except Exception as error:
            self._news.put_nowait(_InputsEnded(error))
        else:
            self._news.put_nowait(_InputsEnded())

    def stop(self) -> Steps[None]:
        if self._reader:
            self._reader.cancel()
        return super().stop()

    def _start_here(self, input: Any, run_id: str, cancel: CancelSignal) -> _Pending:
        return asyncio.create_task(async_driver.finish(self._batch.job.steps(input, run_id, cancel), cancel))

    def _adopt(self, future: Future[Response[Any]]) -> _Pending:
        return asyncio.wrap_future(future)


@contextmanager
def _progress_bar(title: str, total: int | None, wanted: bool | None) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call with the success of each finished input."""
    if not (_is_terminal(sys.stderr) if wanted is None else wanted):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failed]} failed"),
        progress.TimeRemainingColumn(elapsed_when_finished=True) if total else progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        # Rich moves what is printed to above the bar, on stderr: wrong if stdout goes to a file or a pipe.
        redirect_stdout=_is_terminal(sys.stdout),
    )
    task = bar.add_task(printable(title), total=total, failed=0)
    failed = 0

    def count(success: bool) -> None:
        nonlocal failed
        failed += not success
        bar.update(task, advance=1, failed=failed)

    with bar:
        yield count


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()
