"""The batch methods of every agent."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import aclosing, closing
from operator import length_hint
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from codeagent.agents.batch.progress import progress_bar
from codeagent.agents.batch.schedule import in_order
from codeagent.agents.batch.workers import Job, Tasks, Threads, Workers
from codeagent.agents.options import RunOptions, reject_unknown
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.events import Finished
from codeagent.core.response import Response
from codeagent.core.run import new_id

if TYPE_CHECKING:
    from codeagent.agents.base import BaseAgent
    from codeagent.agents.batch.identity import RunIds

I = TypeVar("I")  # noqa: E741
R = TypeVar("R")

DEFAULT_CONCURRENCY = 8
# While a streamed batch waits for a slow item, it goes on until this many times `concurrency` are held in memory.
READ_AHEAD = 32


class BatchOptions(RunOptions, total=False):
    """`progress` shows a bar on stderr, by default only on a terminal. With a store, `batch` names the batch: a rerun
    reuses only the results made under the same name."""

    concurrency: int
    progress: bool | None
    executor: Executor | None
    batch: str | None


class Batching(Generic[I, R]):
    def run_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions]) -> list[Response[R]]:
        """A response for each input, in order. A failure of one input is its failed response."""
        return list(_responses(self._batch(inputs, options, Threads, math.inf)))

    async def run_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions]
    ) -> list[Response[R]]:
        return [response async for response in _responses_async(self._batch(inputs, options, Tasks, math.inf))]

    def iter_many(self, inputs: Iterable[I], **options: Unpack[BatchOptions]) -> Generator[Response[R], None, None]:
        """Like `run_many`, but one at a time and in flat memory. Dropping the iterator cancels what is running."""
        return _responses(self._batch(inputs, options, Threads, READ_AHEAD))

    def iter_many_async(
        self, inputs: Iterable[I] | AsyncIterable[I], **options: Unpack[BatchOptions]
    ) -> AsyncGenerator[Response[R], None]:
        return _responses_async(self._batch(inputs, options, Tasks, READ_AHEAD))

    def _batch(self, inputs: Any, options: BatchOptions, workers: type[Workers], read_ahead: float) -> Steps[None]:
        agent = cast("BaseAgent[I, R]", self)
        reject_unknown(options, BatchOptions, f"A batch of {agent.name}")
        _check_inputs(inputs)
        concurrency = options.pop("concurrency", DEFAULT_CONCURRENCY)
        if not isinstance(concurrency, int) or concurrency < 1:
            raise ConfigurationError(f"concurrency={concurrency!r} would run nothing; give a whole number, 1 or more.")
        if options.get("run_id"):
            raise ConfigurationError("Each input of a batch gets a run_id of its own. Name the batch with batch=.")
        bar = progress_bar(agent.name, length_hint(inputs) or None, options.pop("progress", None))
        executor, name = options.pop("executor", None), options.pop("batch", None)
        ids = _repeatable_ids(agent, options, name)
        crew = workers(Job(agent, options), inputs, ids or (lambda _: new_id()), executor)
        steps = in_order(crew, concurrency, concurrency * read_ahead, bar)
        return ids.during(steps) if ids else steps


def _repeatable_ids(agent: BaseAgent[Any, Any], options: RunOptions, name: str | None) -> RunIds | None:
    if agent.store is None and name is not None:
        raise ConfigurationError(f"batch={name!r} names results to reuse, but {agent.name} has no store=.")
    # A thread grows with each run, so the same question is never asked after the same history again.
    if agent.store is None or (options.get("thread") is not None and name is None):
        return None
    from codeagent.agents.batch.identity import RunIds

    return RunIds(agent, options, name)


def _check_inputs(inputs: object) -> None:
    # These can be iterated, but give characters, keys or column names.
    if isinstance(inputs, str | bytes | Mapping) or hasattr(inputs, "columns"):
        raise InputError(
            f"A batch takes an iterable of inputs, not one {type(inputs).__name__}. "
            'Give a list, a generator, a column such as df["text"], or the values() of a dict.'
        )


def _responses(steps: Steps[None]) -> Generator[Response[Any], None, None]:
    with closing(sync_driver.stream(steps, CancelSignal())) as events:
        for event in events:
            yield cast("Finished[Any]", event).response


async def _responses_async(steps: Steps[None]) -> AsyncGenerator[Response[Any], None]:
    async with aclosing(async_driver.stream(steps, CancelSignal())) as events:
        async for event in events:
            yield cast("Finished[Any]", event).response
