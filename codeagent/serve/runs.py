"""A client's run, over any transport: the checks before it starts, its reply, and its failure."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, get_args
from uuid import UUID

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_json

from codeagent.agents.base import BaseAgent
from codeagent.agents.options import RunOptions
from codeagent.core.background import in_thread
from codeagent.core.errors import AgentError, ConfigurationError, NeedsClarification, NoAnswer, RunPaused, StoreError
from codeagent.core.errors import ErrorCode as Code
from codeagent.core.events import Activity, Event, Finished
from codeagent.core.response import Response
from codeagent.core.run import ANONYMOUS, Approver, new_id
from codeagent.core.text import clip, printable
from codeagent.core.usage import Usage
from codeagent.typed.context import with_context
from codeagent.typed.keys import key_shapes, merged_keys_in
from codeagent.typed.problems import describe_problems
from codeagent.typed.shape import Shape

if TYPE_CHECKING:
    from codeagent.store import StepRecord

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")
Detail = Literal["tools", "code", "reasoning", "drafts"]

log = logging.getLogger("codeagent.serve")

CLIENT_TIMEOUT_SECONDS = 60  # To send a body or take an event. Without it, idle clients could hold every slot.
KEEPING_SECONDS = 2  # The longest that a reply waits to be written to the store.
MOST_PROBLEMS_SHOWN = 5

# An error's own text may hold a URL, a path or a provider's words, so a client gets one of these instead.
_SERVER_FAULT = 500, "The server failed. Its log has the cause."
_MODEL_FAULT = 502, "The model could not be used. The server's log has the cause."
_STATUS_AND_MESSAGE = {
    Code.INVALID_INPUT: (
        422,
        "The agent cannot use this input. An image must be a whole file of a common format. A PDF must be whole and "
        "have no password, and some models cannot read a scan.",
    ),
    Code.NO_ANSWER: (422, "The input does not hold the answer."),
    Code.NEEDS_CLARIFICATION: (422, "The model needs to know more."),
    Code.SWARM_CONSENSUS_FAILED: (502, "The model's attempts disagreed, so there is no answer."),
    Code.WORKFLOW_CYCLE_DETECTED: (502, "The plan's tasks wait for each other."),
    Code.WORKFLOW_TASK_FAILED: (502, "A task of the plan failed."),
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
    Code.RUN_WAITING: (409, "The run is paused until a time."),
    Code.RUN_NOT_FOUND: (404, "There is no such run. It may have been deleted."),
    Code.RUN_DIVERGED: (409, "The agent has changed since the run was recorded."),
    Code.RUN_CONFLICT: (409, "The run is going on elsewhere, or what it works on was changed or deleted."),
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
        return failure_by_code(Code.UNEXPECTED_ERROR, run_id)
    log.warning("Run %s failed with %s: %s", run_id, error.code, printable(error.message))
    if isinstance(error, NeedsClarification):  # The question is for the client to answer.
        return Failure(422, error.code, clip(error.question, 2000), run_id=run_id)
    return failure_by_code(error.code, run_id, retry_after=error.retry_after)


def failure_by_code(code: Code, run_id: str | None, more: str = "", *, retry_after: float | None = None) -> Failure:
    status, message = _STATUS_AND_MESSAGE.get(code, _SERVER_FAULT)
    return Failure(status, code, f"{message} {more}".strip(), retry_after=retry_after, run_id=run_id)


@contextmanager
def as_failure(run_id: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise failure_of(error, run_id) from None


class Capacity:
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


def known_id(given: object, option: str) -> str:
    """The id that a dependency gave. A doubtful value is refused, or strangers might share it."""
    if not isinstance(given, str | int | UUID | None) or isinstance(given, bool):
        log.error("%s= must give a str, an int or a UUID, and gave a %s.", option, type(given).__name__)
    elif given not in (None, "", ANONYMOUS):
        return str(given)
    raise Failure(401, "UNAUTHORIZED", "The server does not know who is calling.")


@dataclass(frozen=True, slots=True)
class Admission:
    """What every request to one router needs: a known caller, a free slot in `runs`, and a valid body."""

    runs: Capacity
    max_body_bytes: int
    has_identity: bool

    def scope(self, identity: object) -> str:
        return known_id(identity, "identity") if self.has_identity else ANONYMOUS

    def parse(self, model: type[M], body: bytes | bytearray, context: Any = None) -> M:
        if len(body) > self.max_body_bytes:
            message = (
                f"The request is over the limit of {self.max_body_bytes:,} bytes, and base64 makes a file a third "
                "larger. Send less, or have the server started with a larger max_body_bytes (--max-body-bytes)."
            )
            raise Failure(413, "REQUEST_TOO_LARGE", message)
        return read_json(model, body, context)


def read_json(model: type[M], body: str | bytes | bytearray, context: Any = None, advice: str = "") -> M:
    with as_failure():  # The user's own validator may raise anything.
        try:
            request = model.model_validate_json(body, strict=True, context=context)
        except ValidationError as error:
            raise invalid(advice + describe_problems(error, whole="body", most=MOST_PROBLEMS_SHOWN)) from None
        if shapes := _key_shapes(model):
            for problem in with_context(context, list, merged_keys_in(from_json(body), shapes, as_json=True)):
                raise invalid(f"{advice}{problem}")
        return request


@lru_cache(maxsize=512)
def _key_shapes(model: type[BaseModel]) -> list[Shape]:
    return key_shapes(model.__pydantic_core_schema__)


@dataclass(frozen=True, slots=True)
class Policy:
    """What the developer lets callers see, and who may decide on approvals."""

    show: Collection[str]
    callers_approve: bool
    has_staff: bool

    def __post_init__(self) -> None:
        for name in self.show:
            if name not in get_args(Detail):
                raise ConfigurationError(f"{name!r} cannot be shown. Choose from: {', '.join(get_args(Detail))}.")
        if not isinstance(self.callers_approve, bool):
            raise ConfigurationError(f"callers_approve={self.callers_approve!r} must be True or False.")

    @property
    def has_deciders(self) -> bool:
        return self.callers_approve or self.has_staff


def sendable(data: Any) -> Any:
    """JSON data with its lone surrogates written as escapes. Code can make one, and UTF-8 cannot hold it."""
    match data:
        case str():
            return data.encode(errors="backslashreplace").decode()
        case dict():
            return {sendable(key): sendable(value) for key, value in data.items()}
        case list():
            return [sendable(each) for each in data]
    return data


class Pending(BaseModel):
    """A step that waits. What it would do is told only to those who may decide on it."""

    step: str
    reason: Literal["approval", "outcome_unknown", "wait"]
    until: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    code: str | None = None

    @classmethod
    def of(cls, step: StepRecord, *, in_full: bool) -> Pending:
        if step.kind == "WaitUntil":
            return cls(step=step.step, reason="wait", until=step.effect["time"])
        bare = cls(step=step.step, reason="approval" if step.kind == "AskApproval" else "outcome_unknown")
        if not in_full:
            return bare
        if (code := step.effect.get("code")) is not None:
            return bare.model_copy(update={"code": sendable(code)})
        tool = step.effect.get("tool") or step.effect.get("name")
        return bare.model_copy(update={"tool": tool, "arguments": sendable(step.arguments)})


class Unfinished(BaseModel):
    status: Literal["paused", "running", "interrupted"]
    run_id: str
    usage: Usage
    thread: str | None = None
    pending: list[Pending] = Field(description="Empty once all are decided, and while the run is not paused.")


@dataclass(frozen=True, slots=True)
class Reply:
    data: Any
    json: bytes

    @classmethod
    def of(cls, data: Any) -> Reply:
        return cls(data, to_json(data, inf_nan_mode="null"))

    @property
    def is_finished(self) -> bool:
        return not isinstance(self.data, Unfinished)


async def no_context(scope: str | None) -> None:
    return None


# Gives the context for a run in a scope. Every route of a router sets it before the route's own code runs.
context_source: ContextVar[Callable[[str | None], Awaitable[Any]]] = ContextVar("context_source", default=no_context)


@dataclass(frozen=True, slots=True)
class Call:
    """One run of an agent. A client never names a new run, since a known id would replay that run's journal.

    The methods that give a reply raise `Failure`.
    """

    agent: BaseAgent[Any, Any]
    input: Any
    reply_to: Callable[[Response[Any], str | None], Any]
    policy: Policy
    scope: str | None
    thread: str | None = None
    is_heavy: bool = False
    run_id: str = field(default_factory=new_id)

    async def reply(self) -> Reply:
        with as_failure(self.run_id):
            return await self._reply_to(await self.agent.run_async(self.input, **await self._options()))

    async def stream(self, ask_caller: Approver | None = None) -> AsyncGenerator[Event | Reply, None]:
        """The agent's own events and the activity of a team's members, then its reply."""
        with as_failure(self.run_id):
            async with aclosing(self.agent.stream_async(self.input, **await self._options(ask_caller))) as events:
                async for event in events:
                    if not event.depth or isinstance(event, Activity):
                        yield await self._reply_to(event.response) if isinstance(event, Finished) else event

    async def resume(self, results: Mapping[str, Any], rerun: Collection[str]) -> Reply:
        """A run that has succeeded is only replayed."""
        with as_failure(self.run_id):
            context = await context_source.get()(self.scope)
            response = await self.agent.resume_async(
                self.run_id, context=context, scope=self.scope, approver=self._approver(), results=results, rerun=rerun
            )
            return await self._reply_to(response)

    def unfinished(self, status: Any, usage: Usage, waiting: Sequence[StepRecord]) -> Reply:
        pending = [Pending.of(step, in_full=self.policy.callers_approve) for step in waiting]
        return Reply.of(Unfinished(status=status, run_id=self.run_id, usage=usage, thread=self.thread, pending=pending))

    async def _options(self, ask_caller: Approver | None = None) -> RunOptions:
        approver, context = self._approver(ask_caller), await context_source.get()(self.scope)
        return {
            "context": context,
            "scope": self.scope,
            "thread": self.thread,
            "run_id": self.run_id,
            "approver": approver,
        }

    def _approver(self, ask_caller: Approver | None = None) -> Approver | None:
        """None denies."""
        if self.agent.approver:
            return self.agent.approver
        if ask_caller and self.policy.callers_approve:
            return ask_caller
        if not (self.agent.store and self.policy.has_deciders):
            return None
        from codeagent.store import pause  # The store is an extra of its own.

        return pause

    async def _reply_to(self, response: Response[Any]) -> Reply:
        store, error = self.agent.store, response.error
        if store and isinstance(error, RunPaused):
            return self.unfinished("paused", response.usage, cast("Sequence[StepRecord]", error.pending))
        if isinstance(error, NoAnswer) and "reasoning" in self.policy.show:
            raise failure_by_code(error.code, self.run_id, clip(error.reason, 500))

        def encode() -> Reply:
            return Reply.of(self.reply_to(response, self.thread))

        # Encoding a table or an image on the event loop would stall every other run.
        reply = await off_the_loop(encode) if self.is_heavy else encode()
        if store:
            keep = partial(store.run_rows.keep_reply, self.run_id, self.scope, reply.json.decode())
            with suppress(StoreError, TimeoutError):  # The caller still gets the answer, and a replay gives it again.
                await asyncio.wait_for(off_the_loop(keep), KEEPING_SECONDS)
        return reply


async def off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_thread(work))


async def in_store(work: Callable[[], T]) -> T:
    with as_failure():
        return await off_the_loop(work)
