"""Ask, parse, and send the errors back: the flow of every agent that answers with a typed value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from codeagent.agents.describer import Describer
from codeagent.agents.dialogue import converse, prompt_text
from codeagent.core.effects import Emit, Flow
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.events import Retry
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import Message
from codeagent.core.run import Run
from codeagent.models.base import ProviderModel
from codeagent.typed.envelope import Envelope, envelope_of
from codeagent.typed.output import OutputType
from codeagent.typed.streaming import ReplyWatcher

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class ParsedResponse(Generic[T]):
    """The validated `obj`, the `text` that the model wrote, and a line for each repair between the two."""

    obj: T
    text: str
    repairs: tuple[str, ...] = ()

    def map(self, function: Callable[[T], U]) -> ParsedResponse[U]:
        return ParsedResponse(function(self.obj), self.text, self.repairs)

    def to_dict(self) -> dict[str, Any]:
        return {"obj": jsonable(self.obj), "text": self.text, "repairs": list(self.repairs)}


def reply_instructions(output: OutputType[Any], describer: Describer) -> str:
    """The part of a system prompt that `ask_typed` relies on. Make it once per agent."""
    # The prompt shows no sample of "no answer", and mentions it first: a small model copies the last form it read.
    description = describer.describe_type(output)
    return prompt_text("parsed").format(description=description, no_answer=envelope_of(output).no_answer_key)


def example_reply(output: OutputType[T], value: object) -> Message:
    """The assistant's turn that gives `value`."""
    try:
        return Message.assistant(envelope_of(output).write(output.validate(value)))
    except ParseError as error:
        raise ConfigurationError(f"An example's result does not fit its type. {error}") from None


def checked_retries(retries: int) -> int:
    if type(retries) is not int or retries < 0:
        raise ConfigurationError(f"retries must be a whole number, 0 or more; got {retries!r}.")
    return retries


def ask_typed(
    run: Run,
    output: OutputType[T],
    messages: list[Message],
    *,
    retries: int,
    temperature: Callable[[int], float | None] = lambda attempt: None,
    role: str = "main",
) -> Flow[ParsedResponse[T]]:
    """A valid value within `retries` more tries, and then as many on the fallback model. `messages` grows.

    `temperature` maps a model's attempt, counted from 0, to its temperature; None means the run's own.
    """
    asking = _Asking(run, envelope_of(output), messages)
    try:
        return (yield from asking.until_valid(role, retries, temperature))
    except ParseError as error:
        fallback = run.models.get("fallback")
        if fallback is None or fallback is run.models[role]:
            raise
        yield from Emit(Retry(f"{error.message}\nTrying {fallback.id}.", reset=True))
    asking.forget_bad_replies()
    return (yield from asking.until_valid("fallback", retries, temperature))


class _Asking(Generic[T]):
    def __init__(self, run: Run, envelope: Envelope[T], messages: list[Message]) -> None:
        self._run = run
        self._envelope = envelope
        self._messages = messages
        self._mistakes: list[Message] = []
        self._watcher: ReplyWatcher | None = None

    def until_valid(
        self, role: str, retries: int, temperature: Callable[[int], float | None]
    ) -> Flow[ParsedResponse[T]]:
        for attempt in range(retries):
            try:
                return (yield from self._attempt(role, temperature(attempt)))
            except ParseError as error:
                yield from Emit(Retry(error.message, reset=True))
                self._messages.append(Message.user(prompt_text("parsed_retry").format(problems=error.message)))
                self._mistakes += self._messages[-2:]
        model, tools = self._run.models[role], self._run.tools
        if retries and isinstance(model, ProviderModel) and model.tools_displace_schema:
            self._run.tools = {}  # On the last try, the right shape matters more than another tool call.
        try:
            return (yield from self._attempt(role, temperature(retries)))
        finally:
            self._run.tools = tools

    def forget_bad_replies(self) -> None:
        """Tool calls and their results stay, so that the next model does not repeat their effects."""
        mistakes = set(map(id, self._mistakes))
        self._messages[:] = [message for message in self._messages[:-1] if id(message) not in mistakes]

    def _attempt(self, role: str, temperature: float | None) -> Flow[ParsedResponse[T]]:
        run, self._watcher = self._run, None
        run.new_watcher = self._new_watcher
        try:
            schema = self._envelope.schema
            reply = yield from converse(run, self._messages, role=role, output=schema, temperature=temperature)
        finally:
            run.new_watcher = None
        parsed = self._envelope.read(reply.text)
        if run.session.streaming:
            for event in (self._watcher or self._new_watcher()).finish(parsed):
                yield from Emit(event)
        return ParsedResponse(parsed.value, reply.text, parsed.repairs)

    def _new_watcher(self) -> ReplyWatcher:
        self._watcher = ReplyWatcher(self._envelope)
        return self._watcher
