"""Where the runs of a batch happen: in threads, in tasks, or on the user's executor."""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

from codeagent.agents.options import RunOptions
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Io, Steps
from codeagent.core.background import in_thread
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ErrorCode
from codeagent.core.response import Response
from codeagent.core.run import new_id
from codeagent.core.text import clip
from codeagent.core.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from codeagent.agents.base import BaseAgent

SECONDS_TO_UNWIND = 2.0  # A cancelled run ends at once, unless it is inside a blocking tool.

# Every other input would meet these too.
FATAL_TO_ALL = {
    ErrorCode.CONFIGURATION_ERROR,
    ErrorCode.LLM_AUTHENTICATION_FAILED,
    ErrorCode.LLM_BILLING,
    ErrorCode.SANDBOX_UNAVAILABLE,
}


@dataclass(frozen=True, slots=True)
class NextInput:
    input: Any


@dataclass(frozen=True, slots=True)
class InputsEnded:
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class RunEnded:
    position: int


News = NextInput | InputsEnded | RunEnded
Pending = Future[Response[Any]] | asyncio.Future[Response[Any]]


@dataclass(frozen=True, slots=True)
class _Running:
    future: Pending
    run_id: str
    cancel: CancelSignal


@dataclass(frozen=True, slots=True)
class Job:
    """What all the runs of a batch share. Copies of it are equal, even in other processes."""

    agent: BaseAgent[Any, Any] = field(compare=False)
    options: RunOptions = field(compare=False)
    id: str = field(default_factory=new_id)

    def steps(self, input: Any, run_id: str, cancel: CancelSignal) -> Steps[Response[Any]]:
        run = self.agent.new_run(self.options | {"run_id": run_id})
        run.session.cancel = cancel
        try:
            return (yield from self.agent.steps(input, run))
        except Exception as error:
            return self.failure(error, run_id, run.budget.usage)

    def run(self, input: Any, run_id: str, cancel: CancelSignal) -> Response[Any]:
        return sync_driver.finish(self.steps(input, run_id, cancel), cancel)

    def failure(self, cause: BaseException, run_id: str, usage: Usage = NO_USAGE) -> Response[Any]:
        if isinstance(cause, AgentError):
            error = cause
        else:
            error = AgentError(clip(f"{type(cause).__name__}: {cause}", 2000), code=ErrorCode.UNEXPECTED_ERROR)
            error.__cause__ = cause
        error.response = Response(error=error, usage=usage, model=self.agent.model.id, run_id=run_id)
        return error.response


@lru_cache(maxsize=4)
def _first_copy(job: Job) -> Job:
    """An executor sends the agent with every input. Keeping to one copy keeps its sandboxes, servers and pace."""
    return job


def _run_on_executor(job: Job, input: Any, run_id: str) -> Response[Any]:
    return _first_copy(job).run(input, run_id, CancelSignal())


class Workers(ABC):
    """Reads inputs and starts runs when told to, and reports the outcome of both as news."""

    _news: queue.SimpleQueue[News] | asyncio.Queue[News]

    def __init__(self, job: Job, inputs: Any, run_id_of: Callable[[Any], str], executor: Executor | None) -> None:
        self.running: dict[int, _Running] = {}
        self._job = job
        self._inputs = inputs
        self._run_id_of = run_id_of
        self._executor = executor

    @cached_property
    def _iterator(self) -> Iterator[Any]:
        return iter(cast("Iterable[Any]", self._inputs))

    def ask_for_input(self) -> None:
        """It is read in the caller's own thread, as a database cursor requires."""
        try:
            self._news.put_nowait(NextInput(next(self._iterator)))
        except Exception as error:
            self._news.put_nowait(InputsEnded(None if isinstance(error, StopIteration) else error))

    def start(self, position: int, input: Any) -> None:
        run_id, cancel = "", CancelSignal()
        try:
            run_id = self._run_id_of(input)
            if self._executor:
                # One opaque callable, since Dask looks for tasks and keys of its own among a call's arguments.
                future = self._adopt(self._executor.submit(partial(_run_on_executor, self._job, input, run_id)))
            else:
                future = self._start_here(input, run_id, cancel)
        except Exception as error:
            future = Future()
            future.set_exception(error)
            future = self._adopt(future)
        self.running[position] = _Running(future, run_id, cancel)
        future.add_done_callback(lambda _: self._news.put_nowait(RunEnded(position)))

    def collect(self, position: int) -> Response[Any]:
        ended = self.running.pop(position)
        try:
            return ended.future.result()
        except (Exception, asyncio.CancelledError) as error:
            return self._job.failure(error, ended.run_id)

    def stop(self) -> Steps[None]:
        for each in self.running.values():
            each.cancel.set()
            each.future.cancel()
        if self.running and not self._executor:
            yield from self._wait([each.future for each in self.running.values()])

    @abstractmethod
    def next_news(self) -> Io[News]: ...

    @abstractmethod
    def _start_here(self, input: Any, run_id: str, cancel: CancelSignal) -> Pending: ...

    @abstractmethod
    def _adopt(self, future: Future[Response[Any]]) -> Pending: ...

    @abstractmethod
    def _wait(self, futures: list[Any]) -> Io[Any]: ...


class Threads(Workers):
    _news: queue.SimpleQueue[News]

    def __init__(self, job: Job, inputs: Any, run_id_of: Callable[[Any], str], executor: Executor | None) -> None:
        super().__init__(job, inputs, run_id_of, executor)
        self._news = queue.SimpleQueue()

    def next_news(self) -> Io[News]:
        return Io(self._news.get)

    def _start_here(self, input: Any, run_id: str, cancel: CancelSignal) -> Pending:
        return in_thread(partial(self._job.run, input, run_id, cancel))

    def _adopt(self, future: Future[Response[Any]]) -> Pending:
        return future

    def _wait(self, futures: list[Any]) -> Io[Any]:
        return Io(partial(concurrent.futures.wait, futures, SECONDS_TO_UNWIND))


class Tasks(Workers):
    _news: asyncio.Queue[News]

    def __init__(self, job: Job, inputs: Any, run_id_of: Callable[[Any], str], executor: Executor | None) -> None:
        super().__init__(job, inputs, run_id_of, executor)
        self._news = asyncio.Queue()
        self._wanted = asyncio.Semaphore(0)
        self._reader: asyncio.Task[None] | None = None

    def ask_for_input(self) -> None:
        if not isinstance(self._inputs, AsyncIterable):
            super().ask_for_input()
        elif self._reader:
            self._wanted.release()
        else:
            self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        """In a task of its own, so that a source with nothing to give holds up no response."""
        try:
            async for input in self._inputs:
                self._news.put_nowait(NextInput(input))
                await self._wanted.acquire()
        except Exception as error:
            self._news.put_nowait(InputsEnded(error))
        else:
            self._news.put_nowait(InputsEnded())

    def stop(self) -> Steps[None]:
        if self._reader:
            self._reader.cancel()
        return super().stop()

    def next_news(self) -> Io[News]:
        return Io(awaitable=self._news.get)

    def _start_here(self, input: Any, run_id: str, cancel: CancelSignal) -> Pending:
        return asyncio.create_task(async_driver.finish(self._job.steps(input, run_id, cancel), cancel))

    def _adopt(self, future: Future[Response[Any]]) -> Pending:
        return asyncio.wrap_future(future)

    def _wait(self, futures: list[Any]) -> Io[Any]:
        return Io(awaitable=partial(asyncio.wait, futures, timeout=SECONDS_TO_UNWIND))
