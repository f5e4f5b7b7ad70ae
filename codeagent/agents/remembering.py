"""How a run uses an agent's `memory=` and `history=`. `codeagent.memory` has the classes that do the keeping."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, runtime_checkable

from codeagent.core.actions import Steps, call_function
from codeagent.core.effects import Flow
from codeagent.core.history import History, Turn, room_for_history
from codeagent.core.hooks import call_hook
from codeagent.core.messages import Message
from codeagent.core.run import ANONYMOUS, Run, RunContext
from codeagent.core.text import paragraphs


@runtime_checkable
class LongTermMemory(Protocol):
    def recall(self, question: Turn, run: Run, room: int) -> str | None:
        """What to tell the model, in at most `room` tokens."""

    def remember(self, question: str, answer: str, run: Run) -> None:
        """Doing it again for the same words of the same run adds nothing."""


@runtime_checkable
class ThreadKeeper(Protocol):
    def history_for(self, agent: Any, input: Any, run: Run) -> History: ...

    def steps(self, agent: Any, input: Any, run: Run, messages: Sequence[Message] | None) -> Steps[Any]:
        """The agent's `result_steps`, as the next turn of the run's thread."""

    def is_of(self, agent: Any, thread: str, scope: str | None) -> bool | None:
        """Whether this served agent took the thread's last turn, or None if there is no such thread."""


def with_recalled(memory: LongTermMemory, question: Turn, opening: list[Message], run: Run) -> Flow[list[Message]]:
    """Memories end the system prompt, which no thread keeps. They may take a quarter of the room for history."""
    room = room_for_history(run.models.values()) // 4
    if not (recalled := (yield from _step("recall", partial(memory.recall, question, run, room), run))):
        return opening
    if opening and opening[0].role == "system":
        return [Message.system(paragraphs(opening[0].text, recalled)), *opening[1:]]
    return [Message.system(recalled), *opening]


def remember(memory: LongTermMemory, question: Turn, turn: Turn, run: Run) -> Flow[None]:
    """A fork only tries something out, and a private turn's answer may hold the data."""
    if not run.session.is_fork:
        answer = "" if turn.private else turn.answer or turn.messages[-1].text
        yield from _step("remember", partial(memory.remember, question.asked, answer, run), run)


def _step(name: str, work: Callable[[], str | None], run: Run) -> Flow[str | None]:
    def hook(_context: RunContext[Any], seconds: float | None) -> Steps[str | None]:
        return call_function(work, seconds)

    if run.session.scope == ANONYMOUS:
        _warn_once(run.agent)
        return None
    return (yield from call_hook(run, name, hook))


@cache
def _warn_once(agent: str) -> None:
    message = "%s uses no memory for callers without an identity, who would all share one. Serve it with identity=."
    logging.getLogger("codeagent").warning(message, agent)
