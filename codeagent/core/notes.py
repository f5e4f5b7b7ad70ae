"""Steps that do nothing but stand in the journal, to say which part of a workflow or a plan the other steps are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from codeagent.core.actions import Steps
from codeagent.core.effects import Effect, Flow, Within
from codeagent.core.errors import AgentError, ErrorCode, RunPaused
from codeagent.core.interpreter import perform
from codeagent.core.run import Run, Step

T = TypeVar("T")


class Note(Effect[None]):
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class StartAgent(Note):
    """A sub-agent's first step. It keeps the recorded replies from going to another agent, or to another input."""

    agent: str
    input: Any


@dataclass(frozen=True, slots=True)
class StartPlan(Note):
    """Each task's `name`, `agent` and `after`. The flow's next step has a branch for each, in this order."""

    tasks: list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class EndTask(Note):
    task: str


@dataclass(frozen=True, slots=True)
class Failure(Note):
    """The last step of a sub-agent or a task that failed. It tells a resumed run what to try again."""

    type: str
    error_code: str


@dataclass(frozen=True, slots=True)
class Recovery(Note):
    """The last step of a workflow, or of its branch, that caught a failure. A resumed run leaves that one as it is."""


@perform.register(Note)
def _note(effect: Note, step: Step) -> Steps[None]:
    yield from ()


def noting_failure(flow: Flow[T], caller: Run) -> Flow[T]:
    """The note is the caller's step, since the flow's own run may be out of time."""
    try:
        return (yield from flow)
    except RunPaused:
        raise
    except Exception as error:
        code = error.code if isinstance(error, AgentError) else ErrorCode.UNEXPECTED_ERROR
        yield from Within(caller, iter(Failure(type(error).__name__, code.value)))
        raise


def noted(flow: Flow[T], agent: str, input: Any, caller: Run) -> Flow[T]:
    yield from StartAgent(agent, input)
    return (yield from noting_failure(flow, caller))
