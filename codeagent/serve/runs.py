"""A client's run, over any transport: the checks before it starts, its reply, and its failure."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from uuid import UUID

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import RunOptions
from codeagent.core.errors import AgentError, NoAnswer
from codeagent.core.errors import ErrorCode as Code
from codeagent.core.events import Event, Finished
from codeagent.core.response import Response
from codeagent.core.run import Approver, new_id
from codeagent.core.text import clip, printable
from codeagent.typed.problems import describe_problems

M = TypeVar("M", bound=BaseModel)

log = logging.getLogger("codeagent.serve")

ANONYMOUS = "anonymous"  # The scope of callers with no identity, so that they cannot read the app's own threads.
CLIENT_TIMEOUT_SECONDS = 60  # To send a body or take an event. Without it, idle clients could hold every slot.
MOST_PROBLEMS_SHOWN = 5

# An error's own text may hold a URL, a path or a provider's words, so a client gets one of these instead.
_SERVER_FAULT = 500, "The server failed. Its log has the cause."
_MODEL_FAULT = 502, "The model could not be used. The server's log has the cause."
_STATUS_AND_MESSAGE = {
    Code.INVALID_INPUT: (422, "The agent cannot use this input. An image must be a whole file of a common format."),
    Code.NO_ANSWER: (422, "The input does not hold the answer."),
    Code.VALIDATION_ERROR: (502, "The model gave no valid answer."),
    Code.LLM_AUTHENTICATION_FAILED: _MODEL_FAULT,
    Code.LLM_BILLING: _MODEL_FAULT,
    Code.LLM_BAD_REQUEST: _MODEL_FAULT,
    Code.LLM_BAD_REPLY: (502, "The model's reply could not be used."),
    Code.LLM_RATE_LIMITED: (429, "The model is getting too many requests. Try again later."),
    Code.LLM_UNAVAILABLE: (503, "The model is unavailable. Try again later."),
    Code.LLM_TIMEOUT: (504, "The model did not answer in time."),
    Code.LLM_CONTEXT_LENGTH_EXCEEDED: (413, "The input is too long for the model. Send less."),
    Code.LLM_CONTENT_FILTERED: (422, "The model's content filter stopped the reply."),
    Code.LLM_REFUSED: (422, "The model declined to answer."),
    Code.LLM_REPLY_CUT_OFF: (502, "The model's reply was cut off. Ask for less."),
    Code.SANDBOX_UNAVAILABLE: (503, "No sandbox could be started."),
    Code.SANDBOX_TIMEOUT: (504, "The model's code ran out of time."),
    Code.SANDBOX_OOM: (502, "The model's code ran out of memory."),
    Code.SANDBOX_LIMIT_EXCEEDED: (502, "The model's code went over a limit of the sandbox."),
    Code.SANDBOX_CRASHED: (502, "The model's code crashed."),
    Code.SANDBOX_EXECUTION_FAILED: (502, "The model's code failed."),
    Code.TOOL_INVALID_ARGS: (502, "The model called a tool wrongly."),
    Code.TOOL_EXECUTION_FAILED: (502, "A tool failed."),
    Code.TOOL_TIMEOUT: (504, "A tool did not answer in time."),
    Code.APPROVAL_DENIED: (403, "A step needed an approval and did not get it."),
    Code.APPROVAL_PENDING: (409, "The run is paused until a step is approved."),
    Code.TOOL_OUTCOME_UNKNOWN: (409, "The run is paused, since a tool's outcome is unknown."),
    Code.RUN_NOT_FOUND: (404, "There is no such run. It may have been deleted."),
    Code.RUN_DIVERGED: (409, "The agent has changed since the run was recorded."),
    Code.RUN_CONFLICT: (409, "The run is going on elsewhere."),
    Code.AGENT_MAX_ITERATIONS: (502, "The model did not reach an answer."),
    Code.AGENT_LIMIT_EXCEEDED: (422, "The run went over the agent's limits. Ask for less."),
    Code.AGENT_TIMEOUT: (504, "The run took too long."),
    Code.STORE_UNAVAILABLE: (503, "The store is unavailable. Try again later."),
}


class Problem(BaseModel):
    code: str
    message: str
    run_id: str | None = None


class ErrorBody(BaseModel):
    error: Problem


class Failure(Exception):
    """An error that is safe to show to a client."""

    def __init__(
        self, status: int, code: str, message: str, *, retry_after: float | None = None, run_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.problem = Problem(code=code, message=printable(message), run_id=run_id)
        self.retry_after = retry_after

    def response(self) -> JSONResponse:
        headers = {} if self.retry_after is None else {"Retry-After": str(math.ceil(self.retry_after))}
        return JSONResponse({"error": self.problem.model_dump(exclude_none=True)}, self.status, headers)


def invalid(message: str) -> Failure:
    return Failure(422, Code.INVALID_INPUT, message)


def failure_of(error: Exception, run_id: str | None = None) -> Failure:
    """Log the whole error, and give what the client may see of it."""
    if isinstance(error, Failure):
        return error
    if not isinstance(error, AgentError):
        log.error("Run %s failed.", run_id, exc_info=error)
        return Failure(_SERVER_FAULT[0], Code.UNEXPECTED_ERROR, _SERVER_FAULT[1], run_id=run_id)
    log.warning("Run %s failed with %s: %s", run_id, error.code, printable(error.message))
    status, message = _STATUS_AND_MESSAGE.get(error.code, _SERVER_FAULT)
    if isinstance(error, NoAnswer):  # The model's reason is no more private than its answer would be.
        message = f"{message} {clip(error.reason, 500)}"
    return Failure(status, error.code, message, retry_after=error.retry_after, run_id=run_id)


@contextmanager
def as_failure(run_id: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise failure_of(error, run_id) from None


class Slots:
    """A limit on concurrent uses. It has no queue, so that a refused client can try another server at once."""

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
class Admission:
    """What every request to one router needs: a known caller, a free slot in `runs`, and a valid body."""

    runs: Slots
    max_body_bytes: int
    has_identity: bool

    def scope(self, identity: object) -> str:
        """The scope for what the `identity` dependency gave. A doubtful value is refused, or callers might share it."""
        if not self.has_identity:
            return ANONYMOUS
        if not isinstance(identity, str | int | UUID | None) or isinstance(identity, bool):
            log.error("identity= must give a str, an int or a UUID, and gave a %s.", type(identity).__name__)
        elif identity not in (None, "", ANONYMOUS):
            return str(identity)
        raise Failure(401, "UNAUTHORIZED", "The server does not know who is calling.")

    def parse(self, model: type[M], body: bytes | bytearray) -> M:
        if len(body) > self.max_body_bytes:
            message = f"The request is over the limit of {self.max_body_bytes:,} bytes. Send less."
            raise Failure(413, "REQUEST_TOO_LARGE", message)
        with as_failure():  # The user's own validator may raise anything.
            try:
                return model.model_validate_json(body, strict=True)
            except ValidationError as error:
                raise invalid(describe_problems(error, whole="body", most=MOST_PROBLEMS_SHOWN)) from None


@dataclass(frozen=True, slots=True)
class Reply:
    data: Any
    json: bytes


@dataclass(frozen=True, slots=True)
class Call:
    """One run of an agent. A client never chooses `run_id`, since a known id would replay that run's journal."""

    agent: BaseAgent[Any, Any]
    input: Any
    reply_to: Callable[[Response[Any], str | None], Any]
    scope: str
    thread: str | None = None
    is_heavy: bool = False
    run_id: str = field(default_factory=new_id)

    async def reply(self) -> Reply:
        """Raises `Failure`."""
        with as_failure(self.run_id):
            return await self._reply_to(await self.agent.run_async(self.input, **self._options()))

    async def stream(self, approver: Approver | None = None) -> AsyncGenerator[Event | Reply, None]:
        """The agent's own events, then its reply. Raises `Failure`. `approver` is used if the agent has none."""
        options = self._options() | {"approver": self.agent.approver or approver}
        with as_failure(self.run_id):
            async with aclosing(self.agent.stream_async(self.input, **options)) as events:
                async for event in events:
                    if not event.depth:
                        yield await self._reply_to(event.response) if isinstance(event, Finished) else event

    def _options(self) -> RunOptions:
        return {"scope": self.scope, "thread": self.thread, "run_id": self.run_id}

    async def _reply_to(self, response: Response[Any]) -> Reply:
        def encode() -> Reply:
            data = self.reply_to(response, self.thread)
            return Reply(data, to_json(data, inf_nan_mode="null"))

        # Encoding a table or an image on the event loop would stall every other run.
        return await asyncio.to_thread(encode) if self.is_heavy else encode()
