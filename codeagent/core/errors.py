"""Every error the library raises, sorted by who can fix it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from codeagent.core.error_codes import ErrorCode as ErrorCode

if TYPE_CHECKING:
    from codeagent.core.response import Response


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

    def for_calling_model(self, agent: str) -> str | None:
        """What a model is told when `agent`, used as its tool, fails with this. None ends the model's run too."""
        return self.message if isinstance(self, ParseError | ReplyCutOff | ReplyRefused) else None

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
    is_private = False  # Whether the reason may quote data that no model is to see.

    def __init__(self, reason: str, *, is_private: bool = False) -> None:
        super().__init__(f"The model found no answer in the input: {reason}")
        self.reason, self.is_private = reason, is_private

    def for_calling_model(self, agent: str) -> str:
        return f"{agent} found no answer in its data." if self.is_private else self.message


class NeedsClarification(AgentError):
    """The model cannot answer before the user has answered its `question`."""

    code = ErrorCode.NEEDS_CLARIFICATION

    def __init__(self, question: str) -> None:
        super().__init__(f"The model needs to know: {question}")
        self.question = question

    def for_calling_model(self, agent: str) -> str:
        return self.message


class ToolError(AgentError):
    """Raise it from a tool to tell the model what went wrong. Of other exceptions only the type is passed on."""

    code = ErrorCode.TOOL_EXECUTION_FAILED


class SandboxError(AgentError):
    """No sandbox could be started."""

    code = ErrorCode.SANDBOX_UNAVAILABLE


class ForkUnsafe(SandboxError):
    """A fork of this sandbox would not be a true, independent copy, so none was made."""


class SandboxLost(AgentError):
    """An effect named a sandbox that is gone, as all are when a run is resumed."""

    code = ErrorCode.SANDBOX_CRASHED


class LimitExceeded(AgentError):
    """The run used up one of its `Limits`."""

    code = ErrorCode.AGENT_LIMIT_EXCEEDED


class StoreError(AgentError):
    """The database failed, has no such run, or holds one that cannot be used in this way now."""

    code = ErrorCode.STORE_UNAVAILABLE


class PauseWanted(ConfigurationError):
    """Raised within a step, for the journal to catch. The caller sees this error only if the run has no journal."""


class PendingStep(Protocol):
    """A step that waits for a decision, as the store records it."""

    @property
    def step(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def effect(self) -> dict[str, Any]: ...
    @property
    def asked(self) -> str: ...


class RunPaused(AgentError):
    """The run waits for each step in `pending`: an approval, a call whose outcome is unknown, or a time."""

    code = ErrorCode.APPROVAL_PENDING

    def __init__(self, message: str, pending: tuple[PendingStep, ...] = (), *, code: ErrorCode | None = None) -> None:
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


RUN_STOPPERS = (RunPaused, RunDiverged, StoreError)  # These are the run's, and not the failure of a step or a task.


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
