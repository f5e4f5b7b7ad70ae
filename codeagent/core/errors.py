"""Every error the library raises, sorted by who can fix it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codeagent.core.response import Response
    from codeagent.store.records import StepRecord


class ErrorCode(StrEnum):
    CONFIGURATION_ERROR = "CONFIGURATION_ERROR"
    INVALID_INPUT = "INVALID_INPUT"
    VALIDATION_ERROR = "VALIDATION_ERROR"
    NO_ANSWER = "NO_ANSWER"

    LLM_AUTHENTICATION_FAILED = "LLM_AUTHENTICATION_FAILED"
    LLM_BILLING = "LLM_BILLING"
    LLM_BAD_REQUEST = "LLM_BAD_REQUEST"
    LLM_BAD_REPLY = "LLM_BAD_REPLY"
    LLM_RATE_LIMITED = "LLM_RATE_LIMITED"
    LLM_UNAVAILABLE = "LLM_UNAVAILABLE"
    LLM_TIMEOUT = "LLM_TIMEOUT"
    LLM_CONTEXT_LENGTH_EXCEEDED = "LLM_CONTEXT_LENGTH_EXCEEDED"
    LLM_CONTENT_FILTERED = "LLM_CONTENT_FILTERED"
    LLM_REFUSED = "LLM_REFUSED"
    LLM_REPLY_CUT_OFF = "LLM_REPLY_CUT_OFF"

    SANDBOX_UNAVAILABLE = "SANDBOX_UNAVAILABLE"
    SANDBOX_TIMEOUT = "SANDBOX_TIMEOUT"
    SANDBOX_OOM = "SANDBOX_OOM"
    SANDBOX_LIMIT_EXCEEDED = "SANDBOX_LIMIT_EXCEEDED"
    SANDBOX_CRASHED = "SANDBOX_CRASHED"
    SANDBOX_EXECUTION_FAILED = "SANDBOX_EXECUTION_FAILED"

    TOOL_INVALID_ARGS = "TOOL_INVALID_ARGS"
    TOOL_EXECUTION_FAILED = "TOOL_EXECUTION_FAILED"
    TOOL_TIMEOUT = "TOOL_TIMEOUT"
    APPROVAL_DENIED = "APPROVAL_DENIED"

    AGENT_MAX_ITERATIONS = "AGENT_MAX_ITERATIONS"
    AGENT_LIMIT_EXCEEDED = "AGENT_LIMIT_EXCEEDED"
    AGENT_TIMEOUT = "AGENT_TIMEOUT"
    UNEXPECTED_ERROR = "UNEXPECTED_ERROR"

    APPROVAL_PENDING = "APPROVAL_PENDING"
    TOOL_OUTCOME_UNKNOWN = "TOOL_OUTCOME_UNKNOWN"
    RUN_NOT_FOUND = "RUN_NOT_FOUND"
    RUN_CONFLICT = "RUN_CONFLICT"
    RUN_DIVERGED = "RUN_DIVERGED"
    STORE_UNAVAILABLE = "STORE_UNAVAILABLE"


class AgentError(Exception):
    """The base of all errors. `response` holds the transcript and spend up to the failure."""

    code: ErrorCode = ErrorCode.CONFIGURATION_ERROR
    response: Response[Any] | None = None

    def __init__(
        self, message: str, *, code: ErrorCode | None = None, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.retryable = retryable
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, so unpickling must not go through __init__.
        return _blank, (type(self), self.args), self.__dict__

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": self.code.value,
            "message": self.message,
            "retryable": self.retryable,
            "retry_after": self.retry_after,
        }


def _blank(kind: type[AgentError], args: tuple[Any, ...]) -> AgentError:
    return kind.__new__(kind, *args)


class ConfigurationError(AgentError):
    """The developer has to change a setting or install something."""


class InputError(AgentError):
    """The input (a file, an image, a message) cannot be used as it is."""

    code = ErrorCode.INVALID_INPUT


class ModelError(AgentError):
    """The provider failed, or the way to it did."""

    code = ErrorCode.LLM_UNAVAILABLE


class ReplyRefused(AgentError):
    """The model, or the provider's filter, declined to answer."""

    code = ErrorCode.LLM_REFUSED


class ReplyCutOff(AgentError):
    """The reply ended at the token limit, so it is not an answer."""

    code = ErrorCode.LLM_REPLY_CUT_OFF


class ParseError(AgentError):
    """A reply or a value has no single reading as the requested type."""

    code = ErrorCode.VALIDATION_ERROR


class NoAnswer(AgentError):
    """The model says that the input does not hold the answer."""

    code = ErrorCode.NO_ANSWER

    def __init__(self, reason: str) -> None:
        super().__init__(f"The model found no answer in the input: {reason}")
        self.reason = reason


class ToolError(AgentError):
    """Raise it from a tool to tell the model what went wrong. Of other exceptions only the type is passed on."""

    code = ErrorCode.TOOL_EXECUTION_FAILED


class SandboxError(AgentError):
    """No sandbox could be started."""

    code = ErrorCode.SANDBOX_UNAVAILABLE


class LimitExceeded(AgentError):
    """The run used up one of its `Limits`."""

    code = ErrorCode.AGENT_LIMIT_EXCEEDED


class StoreError(AgentError):
    """The database failed, has no such run, or holds one that cannot be used in this way now."""

    code = ErrorCode.STORE_UNAVAILABLE


class RunPaused(AgentError):
    """The run waits for a decision on each step in `pending`: an approval, or a call whose outcome is unknown."""

    code = ErrorCode.APPROVAL_PENDING

    def __init__(self, message: str, pending: tuple[StepRecord, ...] = (), *, code: ErrorCode | None = None) -> None:
        super().__init__(message, code=code)
        self.pending = pending

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"pending": [{"step": each.step, **each.effect} for each in self.pending]}


class RunDiverged(AgentError):
    """At `step`, the agent did not do what the journal says it did."""

    code = ErrorCode.RUN_DIVERGED

    def __init__(self, run_id: str, step: str, difference: str) -> None:
        super().__init__(
            f"Run {run_id} diverged at step {step}: {difference}\n"
            "Use the agent and the symbols that it was recorded with, or go on from there with agent.fork()."
        )
        self.step = step


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an extra, so that a missing one is an error with the install command."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise ConfigurationError(
            f"{purpose} needs the package {missing.name!r}, which comes with the `{extra}` extra. "
            f'In your clone of codeagent, run: pip install ".[{extra}]"'
        ) from missing
