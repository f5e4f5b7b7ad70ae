"""How a run uses an agent's `memory=`, `history=`, `insights=` and `prompts=`.

`codeagent.memory` and `codeagent.learning` have the classes that do the keeping.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from codeagent.batch import FATAL_TO_ALL
from codeagent.core.actions import Steps, call_function
from codeagent.core.effects import Compute, Flow
from codeagent.core.errors import AgentError, ModelError, NeedsClarification, SandboxError
from codeagent.core.history import SHORTEST_TEXT, History, Turn, clipped_to_tokens, room_for_history, text_tokens
from codeagent.core.hooks import LEARN, LEARN_FROM_FAILURE, call_hook
from codeagent.core.interpreter import interpret
from codeagent.core.limits import Budget, Limits
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import ANONYMOUS, Layer, Recalled, Run, RunContext, Session
from codeagent.core.text import paragraphs, printable
from codeagent.core.usage import Usage

if TYPE_CHECKING:
    from codeagent.agents.tuning import Tuning

_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<\u2028\u2029"}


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


@dataclass(frozen=True, slots=True)
class Experience:
    """One agent's part in a run. `messages` followed the question, and `mistakes` end with the `error`, if it was one.

    `layers` are its interceptors and tracing.
    """

    agent: str
    topic: str
    question: str
    lesson_ids: Sequence[int]
    messages: Sequence[Message]
    mistakes: Sequence[str]
    called_tools: bool
    error: Exception | None
    model: Model | None
    layers: Sequence[Layer]


@runtime_checkable
class LessonKeeper(Protocol):
    def lessons(self, scope: str | None) -> Sequence[Any]: ...

    def recall(self, topic: str, question: str, run: Run, room: int) -> Recalled: ...

    def learn(self, experience: Experience, run: Run) -> Flow[None]: ...


@runtime_checkable
class VersionKeeper(Protocol):
    name: str

    def in_force(self, scope: str | None) -> object:
        """Data that is equal as long as the scope's runs get the same instructions and examples."""

    def choose(self, context: RunContext[Any], *, records: bool) -> str | None:
        """Names the run's version, unless that is the agent as it is built."""

    @property
    def tuning(self) -> Callable[[str], Tuning]: ...

    def ended(self, session: Session, success: bool) -> None: ...


# Before the agent's flow.


def chosen_version(prompts: VersionKeeper, run: Run) -> Flow[Tuning | None]:
    def choose(context: RunContext[Any], seconds: float | None) -> Steps[str | None]:
        return call_function(partial(prompts.choose, context, records=not run.session.is_fork), seconds)

    chosen = yield from call_hook(run, "version", choose)
    return None if chosen is None else (yield from Compute(partial(prompts.tuning, chosen)))


def with_recalled(
    memory: LongTermMemory | None, insights: LessonKeeper | None, topic: str, question: Turn, run: Run
) -> Flow[Run]:
    """Each may take a quarter of the room for history. A lesson may quote data, so a private agent gets none."""
    room, (text, ids) = room_for_history(run.models.values()) // 4, run.recalled
    if memory:
        text = paragraphs(text, (yield from _step("recall", partial(memory.recall, question, run, room), run)) or "")
    if insights and not question.private:
        found = yield from _step("lessons", lambda: json.dumps(insights.recall(topic, question.asked, run, room)), run)
        lessons = Recalled(*json.loads(found or "[]"))
        text, ids = paragraphs(text, lessons.text), (*ids, *lessons.lesson_ids)
    return run.child(recalled=Recalled(text, ids))


def ending_system_prompt(opening: list[Message], recalled: str) -> list[Message]:
    """No thread keeps the system prompt."""
    if opening and opening[0].role == "system":
        return [Message.system(paragraphs(opening[0].text, recalled)), *opening[1:]]
    return [Message.system(recalled), *opening]


def quoted_lines(entries: Sequence[Mapping[str, Any]], frame: str, tokens: int) -> dict[int, str]:
    """By position, the entries that fit in `tokens` beside their `frame`. Each is one line of JSON, in which no text
    can close the list or pass for a chat template's tag."""
    left = tokens - text_tokens(frame) - 1
    longest, lines = max(left // 3, SHORTEST_TEXT), dict[int, str]()
    for at, entry in enumerate(entries):
        text = clipped_to_tokens(printable(entry["text"]), longest)
        line = json.dumps({**entry, "text": text}, ensure_ascii=False).translate(_ESCAPES)
        if text_tokens(line) < left:
            lines[at] = line
            left -= text_tokens(line) + 1
    return lines


# After it.


def remember(memory: LongTermMemory, question: Turn, turn: Turn, run: Run) -> Flow[None]:
    """A fork only tries something out, and a private turn's answer may hold the data."""
    if not run.session.is_fork:
        answer = "" if turn.private else turn.answer or turn.messages[-1].text
        yield from _step("remember", partial(memory.remember, question.asked, answer, run), run)


def note_outcome(prompts: VersionKeeper, run: Run, error: Exception | None) -> None:
    if not _is_outage(error):
        _defer(run, prompts.name, lambda _: iter(Compute(partial(prompts.ended, run.session, not error))), bool(error))


def _is_outage(error: Exception | None) -> bool:
    """A provider or sandbox that is down, or a bad key, says nothing of a version or a lesson."""
    return isinstance(error, ModelError | SandboxError) and (error.retryable or error.code in FATAL_TO_ALL)


def note_experience(
    insights: LessonKeeper, topic: str, question: Turn, opening: Sequence[Message], run: Run, error: Exception | None
) -> None:
    if isinstance(error, ModelError) or _is_outage(error):
        return
    log, session = run.log, run.session
    error = None if isinstance(error, NeedsClarification) else error  # To ask is no mistake, and only the user knows.
    failures = [use for use in log.tool_uses if use.outcome and use.outcome.error_type]
    mistakes = [*log.mistakes, *(f"{use.name}: {use.outcome and use.outcome.error_message}" for use in failures)]
    if error:  # The text of an error that is not ours may hold a secret.
        mistakes.append(error.message if isinstance(error, AgentError) else type(error).__name__)
    messages = [each for each in log.transcript if each not in opening and each.role != "system"]
    layers, model, ids = _unjournalled(run), run.models.get("main"), run.recalled.lesson_ids
    experience = Experience(
        run.agent, topic, question.asked, ids, messages, mistakes, bool(log.tool_uses), error, model, layers
    )

    def learn(aside: Run) -> Flow[None]:
        if not session.private_agents and session.scope != ANONYMOUS:
            yield from insights.learn(experience, aside)

    _defer(run, (id(insights), topic), learn, bool(mistakes))


def _unjournalled(run: Run) -> list[Layer]:
    journal = getattr(run.session.outermost, "__self__", None)
    return [each for each in run.layers if each is not journal]


def _defer(run: Run, key: Hashable, work: Callable[[Run], Flow[None]], went_badly: bool) -> None:
    """An agent that is called many times in a run counts once: by a call that went badly, if any did."""
    if not run.session.is_fork and (went_badly or key not in run.session.afterwards):
        run.session.afterwards[key] = work


def learn_from(run: Run, error: Exception | None) -> Flow[None]:
    """Do what the run's agents have deferred, as its last step. So it can take from no agent's limits, the journal has
    it done once, and nothing that goes wrong in it touches the answer."""
    before = run.budget.usage

    def hook(_context: RunContext[Any], _seconds: float | None) -> Steps[str | None]:
        session = replace(run.session, streaming=False, outermost=None, journal_format=None, afterwards={})
        budget, log, layers = Budget(Limits(), run.budget), run.log.part(), _unjournalled(run)
        aside = run.child(session=session, budget=budget, log=log, layers=layers, listeners=(), notes_subagents=False)
        for work in run.session.afterwards.values():
            try:
                yield from interpret(work(aside), aside, "0")
            except Exception as failure:
                message = "%s could not learn from run %s: %s"
                logging.getLogger("codeagent").warning(message, run.agent, session.run_id, printable(str(failure)))
        return json.dumps(asdict(budget.usage)) if budget.usage.model_calls else None

    with suppress(Exception):
        untimed = run.child(budget=Budget(Limits()))  # The run may be out of time.
        spent = yield from call_hook(untimed, LEARN_FROM_FAILURE if error else LEARN, hook)
        if spent and run.budget.usage == before:  # The journal has answered.
            run.budget.spend(Usage(**json.loads(spent)))


def _step(name: str, work: Callable[[], str | None], run: Run) -> Flow[str | None]:
    def hook(_context: RunContext[Any], seconds: float | None) -> Steps[str | None]:
        return call_function(work, seconds)

    if run.session.scope == ANONYMOUS:
        _warn_once(run.agent)
        return None
    return (yield from call_hook(run, name, hook))


@cache
def _warn_once(agent: str) -> None:
    message = (
        "%s uses no memory or lessons for callers without an identity, who would share them all. "
        "Set CODEAGENT_TOKENS for `codeagent serve`, or give agent_router an identity=."
    )
    logging.getLogger("codeagent").warning(message, agent)
