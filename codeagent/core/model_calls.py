"""Performing a model call: the gate, retries, the fallback, and streaming."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from codeagent.core.actions import Io, Steps, TimedOut, sleep
from codeagent.core.attachments import presented
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.events import ReasoningDelta, Retry, TextDelta
from codeagent.core.history import estimate_tokens
from codeagent.core.model import CallOptions, Delta, Model, ModelRequest, Reply
from codeagent.core.run import Run
from codeagent.core.usage import Usage

T = TypeVar("T")


def call_model(run: Run, role: str, request: ModelRequest) -> Steps[Reply]:
    model, fallback = run.model(role), run.models.get("fallback")
    try:
        return (yield from _ask(model, request, run))
    except ModelError as error:
        if fallback is None or fallback is model:
            raise
        yield from run.announce(Retry(f"{error.message} Trying {fallback.id}.", reset=True))
        run.log.failed_roles.add(role)
        return (yield from _ask(fallback, request, run))


def _ask(model: Model, request: ModelRequest, run: Run) -> Steps[Reply]:
    request = yield from presented(request, model)

    def attempt(options: CallOptions) -> Steps[Reply]:
        if run.session.streaming:
            return (yield from _pull_reply(model, request, options, run))
        return (
            yield from Io(partial(model.complete, request, options), partial(model.complete_async, request, options))
        )

    reply = yield from with_retries(model, run, attempt)
    if not reply.usage.total_tokens:
        estimate = Usage(estimate_tokens(request.messages), estimate_tokens([reply.message]))
        run.budget.presume(replace(estimate, cost=model.cost(estimate) if run.budget.counts_dollars else None))
    cost = model.cost(reply.usage) if reply.usage.cost is None else reply.usage.cost
    return Reply(reply.message, reply.finish, replace(reply.usage, model_calls=1, cost=cost), model.id)


def with_retries(model: Model, run: Run, attempt: Callable[[CallOptions], Steps[T]]) -> Steps[T]:
    attempts_made = 0
    while True:
        model.gate.check_breaker()
        try:
            result = yield from _in_turn(model, run, attempt)
        except ModelError as error:
            run.budget.check_time()
            model.gate.record(error)
            attempts_made += 1
            delay = model.policy.retry_delay(error, attempts_made)
            if delay is None or delay > run.budget.seconds_left():
                raise
            yield from run.announce(Retry(error.message, delay, reset=True))
            yield from sleep(delay, run.session.cancel)
        else:
            model.gate.record(None)
            return result


def _in_turn(model: Model, run: Run, attempt: Callable[[CallOptions], Steps[T]]) -> Steps[T]:
    cancel = run.session.cancel
    slot = model.gate.request_slot()
    try:
        if slot and not slot.done():
            yield from wait_for_slot(slot, run)
        delay = model.gate.reserve_start(within=run.budget.seconds_left())
        if delay is None:
            raise run.budget.out_of_time()
        if delay:
            yield from sleep(delay, cancel)
        return (yield from attempt(CallOptions(run.budget.seconds_left(), cancel)))
    finally:
        if slot:
            model.gate.release(slot)


def wait_for_slot(slot: Future[None], run: Run) -> Steps[None]:
    seconds = run.budget.seconds_left()

    def blocking() -> None:
        if not run.session.cancel.wait(seconds, or_until=slot):
            raise TimedOut

    async def awaitable() -> None:
        if not (await asyncio.wait([asyncio.wrap_future(slot)], timeout=seconds))[0]:
            raise TimedOut

    try:
        yield from Io(blocking, awaitable)
    except TimedOut:
        raise run.budget.out_of_time() from None


def _pull_reply(model: Model, request: ModelRequest, options: CallOptions, run: Run) -> Steps[Reply]:
    """The stream is opened in whichever form the driver first pulls."""
    stream: Generator[Delta | Reply, None, None] | None = None
    async_stream: AsyncGenerator[Delta | Reply, None] | None = None

    def blocking() -> Delta | Reply | None:
        nonlocal stream
        stream = stream or model.stream(request, options)
        return next(stream, None)

    async def awaitable() -> Delta | Reply | None:
        nonlocal async_stream
        async_stream = async_stream or model.stream_async(request, options)
        return await anext(async_stream, None)

    watcher = run.new_watcher() if run.new_watcher else None
    pull = Io(blocking, awaitable)
    try:
        while isinstance(piece := (yield from pull), Delta):
            yield from run.announce(ReasoningDelta(piece.text) if piece.reasoning else TextDelta(piece.text))
            if watcher and not piece.reasoning:
                for event in watcher(piece.text):
                    yield from run.announce(event)
    finally:
        if stream:
            stream.close()
        if async_stream:
            yield from Io(awaitable=async_stream.aclose)
    if piece is None:
        raise ModelError(f"The stream from {model.id} ended early.", code=ErrorCode.LLM_BAD_REPLY, retryable=True)
    return piece
