"""A client's run, whatever carries it: whether it may start, whose it is, and what comes of it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from pydantic_core import to_json

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import RunOptions
from codeagent.core.events import Event, Finished
from codeagent.core.response import Response
from codeagent.core.run import Approver, new_id
from codeagent.serve.contracts import Contract, ImageRequest, TextRequest
from codeagent.serve.failures import Failure, failure_of, log

ANONYMOUS = "anonymous"  # The scope of callers with no identity. It keeps them from what the app stored itself.


class Slots:
    """A cap with no queue: a client that is refused at once can go elsewhere."""

    def __init__(self, count: int, noun: str) -> None:
        self._free = count
        self._refusal = f"The server is at its limit of {count:,} {noun}. Try again shortly."

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free:
            raise Failure(429, "SERVER_BUSY", self._refusal, retry_after=1)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1


@dataclass(frozen=True, slots=True)
class Call:
    """One run. Its id is the server's own, since a run that is given a known id replays that run's journal."""

    agent: BaseAgent[Any, Any]
    input: Any
    reply_to: Callable[[Response[Any], str | None], Any]
    scope: str
    thread: str | None = None
    is_heavy: bool = False
    run_id: str = field(default_factory=new_id)

    async def reply(self) -> Replied:
        """Raises `Failure`."""
        with self._guarded():
            return await self._reply_to(await self.agent.run_async(self.input, **self._options()))

    async def stream(self, approver: Approver | None = None) -> AsyncGenerator[Event | Replied, None]:
        """The agent's own events and then its reply, or a `Failure`. `approver` serves an agent that has none."""
        options = self._options() | {"approver": self.agent.approver or approver}
        with self._guarded():
            async with aclosing(self.agent.stream_async(self.input, **options)) as events:
                async for event in events:
                    if not event.depth:
                        yield await self._reply_to(event.response) if isinstance(event, Finished) else event

    def _options(self) -> RunOptions:
        return {"scope": self.scope, "thread": self.thread, "run_id": self.run_id}

    async def _reply_to(self, response: Response[Any]) -> Replied:
        def encode() -> Replied:
            data = self.reply_to(response, self.thread)
            return Replied(data, to_json(data, inf_nan_mode="null"))

        # A table or an image would hold up every other run.
        return await asyncio.to_thread(encode) if self.is_heavy else encode()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise failure_of(error, self.run_id) from None


@dataclass(frozen=True, slots=True)
class Replied:
    data: Any
    json: bytes


class Service:
    """Makes calls of one agent out of clients' requests."""

    def __init__(self, agent: BaseAgent[Any, Any]) -> None:
        self.agent = agent
        self.contract = Contract(agent)

    async def call_for(self, request: TextRequest | ImageRequest, scope: str) -> Call:
        """An agent with a store starts a thread, unless the request names one."""
        thread: str | None = getattr(request, "thread", None)
        if thread and scope == ANONYMOUS:
            await self._require_thread(thread)
        return self.call(request.agent_input(), scope, thread or (new_id() if self.agent.store else None))

    def call(self, input: Any, scope: str, thread: str | None) -> Call:
        return Call(self.agent, input, self.contract.reply_to, scope, thread, self.contract.is_heavy)

    async def _require_thread(self, thread: str) -> None:
        """Only the server names an anonymous thread, and at random, so to know the name is to own the thread."""
        assert self.agent.store
        try:
            found = await asyncio.to_thread(self.agent.store.thread_rows.find, thread, ANONYMOUS)
        except Exception as error:
            raise failure_of(error) from None
        if found is None:
            message = "There is no such thread. Leave `thread` out to start one, and send back the name in the reply."
            raise Failure(404, "THREAD_NOT_FOUND", message)


def scope_of(identity: object) -> str:
    """What the user's dependency gave, as a scope. Anything doubtful is refused, lest two callers share one."""
    if not isinstance(identity, str | int | UUID | None) or isinstance(identity, bool):
        log.error("identity= must give a str, an int or a UUID, and gave a %s.", type(identity).__name__)
    elif identity not in (None, "", ANONYMOUS):
        return str(identity)
    raise Failure(401, "UNAUTHORIZED", "The server does not know who is calling.")
