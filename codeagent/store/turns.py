"""What a thread keeps of a run and shows to the next, whether its turns are in the store or in Redis."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from codeagent.core.actions import Steps
from codeagent.core.errors import AgentError, ErrorCode, RunPaused
from codeagent.core.history import Summary, Turn, Window, room_for_history
from codeagent.core.messages import Message
from codeagent.core.run import Layer, Run
from codeagent.core.text import clip
from codeagent.store.codec import from_json, to_json

I = TypeVar("I")  # noqa: E741
I_contra = TypeVar("I_contra", contravariant=True)
R = TypeVar("R")

# Each gives something of the turns from one number to another, in order.
ReadTurns = Callable[[int, int], list[Turn]]
ReadSizes = Callable[[int, int], Sequence[int]]

TURNS_PER_PAGE = 128
LONGEST_CACHED = 2000  # Characters of one turn's JSON.
MOST_TURNS_SUMMARISED = 500  # In one go. Only a thread from before summaries existed can have more waiting.

# What stands in a thread for the answer of a run that has none.
_UNANSWERED = "(This turn failed or was cancelled before it had an answer.)"
UNFINISHED = "(This turn has not ended, and may have made further calls.)"
_PAUSED = "(This turn is paused. It goes on once a person has decided on these, so do not ask for them again.)"


class Journallable(Protocol[I_contra, R]):
    """What a stored run needs of its agent. `BaseAgent` explains each member."""

    name: str
    prompt: str
    private: bool
    input_type: Any
    tracing: Layer | None

    def example_messages(self) -> Sequence[Message]: ...

    def input_messages(self, input: I_contra, run: Run) -> list[Message]: ...

    def input_from(self, messages: list[Message]) -> Any: ...

    def own_words(self, input: I_contra) -> str | None: ...

    def turn(self, asked: Turn, result: R, run: Run) -> Turn: ...

    def result_steps(
        self, input: I_contra, run: Run, messages: Sequence[Message] | None, asked: list[Message] | None
    ) -> Steps[R]: ...


def asked_turn(agent: Journallable[I, Any], input: I, run: Run, asked: list[Message] | None = None) -> Turn:
    messages = tuple(asked or agent.input_messages(input, run)) or (Message.user(""),)
    effects, speaker = run.session.effects(), run.log.speaker
    return Turn(messages, agent.own_words(input), effects=effects, private=agent.private, speaker=speaker)


def unanswered(asked: Turn, error: BaseException) -> Turn:
    if isinstance(error, AgentError) and error.code is ErrorCode.LLM_CONTENT_FILTERED:
        # Shown again, it would have every later turn refused too.
        asked = replace(asked, messages=(Message.user("(A message that a content filter stopped.)"),), question=None)
    if not isinstance(error, RunPaused):
        return asked.answered(_UNANSWERED)
    waiting = (each.effect.get("tool") or "code" if asked.private else clip(each.asked, 300) for each in error.pending)
    return asked.answered("\n".join([_PAUSED, *waiting]))


def room_for(agent: Journallable[I, Any], input: I, run: Run, asked: list[Message] | None = None) -> int:
    fixed = [Message.system(agent.prompt), *agent.example_messages(), *(asked or agent.input_messages(input, run))]
    return room_for_history(run.models.values(), fixed)


def fitted(last: int, stored: Summary, sizes: ReadSizes, read: ReadTurns, room: int) -> tuple[Window, Summary]:
    """The latest turns that fit in `room` tokens, and the stored summary with excerpts of any others added."""
    pages = (sizes(max(top - TURNS_PER_PAGE + 1, 1), top) for top in range(last, 0, -TURNS_PER_PAGE))
    backwards = (size for page in pages for size in reversed(page))
    window = Window.fitting(last, backwards, room, lambda at: read(at, at)[0], has_summary=False)
    return window, Summary() if window.first == 1 else extended(stored, window.first - 1, read)


def extended(summary: Summary, through: int, read: ReadTurns) -> Summary:
    if through <= summary.through:
        return summary
    start = max(summary.through, through - MOST_TURNS_SUMMARISED) + 1
    found = [*(read(1, 1) if start > 1 and not summary.through else []), *read(start, through)]
    return summary.extended(found, through) if found else summary  # The thread may just have been deleted.


def turns_from_rows(rows: Iterable[Sequence[Any]], private: bool) -> list[Turn]:
    """A row is a turn's number, messages and facts."""
    found = [
        _short_turn(number, messages, facts) if len(messages) < LONGEST_CACHED else _turn(messages, facts)
        for number, messages, facts in rows
    ]
    return [turn.for_private_agent() for turn in found] if private else found


def turn_row(turn: Turn) -> dict[str, Any]:
    facts = to_json(turn, Turn)
    messages = json.dumps(facts.pop("messages"))
    if not turn.speaker:  # Only a team's turns have one.
        del facts["speaker"]
    has_facts = turn.question is not None or any(facts.values())
    return {"tokens": turn.tokens, "messages": messages, "facts": json.dumps(facts) if has_facts else None}


def _turn(messages: str, facts: str | None) -> Turn:
    turn: Turn = from_json({"messages": json.loads(messages), **json.loads(facts or "{}")}, Turn)
    return turn


@lru_cache(maxsize=4096)
def _short_turn(number: int, messages: str, facts: str | None) -> Turn:
    """Each run reads hundreds of these again. `number` keeps equal turns apart, as messages are told by identity."""
    return _turn(messages, facts)
