"""Text in, a validated value out."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.describer import Describer
from codeagent.agents.dialogue import converse
from codeagent.agents.document_input import DocumentInput, DocumentInputAgent
from codeagent.agents.examples import user_turn
from codeagent.agents.hooks import C, Validator, checked_hook, read_in_context, require_valid
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Compute, Emit, Flow, Within
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.events import Retry
from codeagent.core.jsonable import jsonable
from codeagent.core.messages import Image, Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.settings import checked_count
from codeagent.core.text import paragraphs
from codeagent.documents.needs import cites, has_lists, long_input_in
from codeagent.models import get_model
from codeagent.models.base import ProviderModel
from codeagent.typed.context import as_in_format
from codeagent.typed.envelope import ANSWER, Envelope, envelope_of
from codeagent.typed.output import OutputType
from codeagent.typed.output import output_type as to_output_type
from codeagent.typed.parser import fit
from codeagent.typed.streaming import ReplyWatcher

if TYPE_CHECKING:
    from codeagent.documents.cutting import Pages
    from codeagent.documents.long_input import LongInput, Plan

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
    return prompts.PARSED.format(description=description, no_answer=envelope_of(output).no_answer_key)


def example_reply(output: OutputType[T], value: object) -> Message:
    """The assistant's turn that gives `value`."""
    try:
        return Message.assistant(envelope_of(output).write(output.validate(value)))
    except ParseError as error:
        raise ConfigurationError(f"An example's result does not fit its type. {error}") from None


def quotable(output: OutputType[Any], messages: Sequence[Message]) -> Sequence[Pages]:
    """What a `Cited` may quote, if the type has one."""
    if not cites(output):
        return ()
    from codeagent.documents.cited import sources_in

    return sources_in(messages)


def ask_typed(
    run: Run,
    output: OutputType[T],
    messages: list[Message],
    *,
    retries: int,
    temperature: Callable[[int], float | None] = lambda attempt: None,
    role: str = "main",
    validate: Validator[T] | None = None,
    sources: Sequence[Pages] | None = None,
) -> Flow[ParsedResponse[T]]:
    """A valid value within `retries` more tries, and then as many on the fallback model. `messages` grows.

    `temperature` maps a model's attempt, counted from 0, to its temperature; None means the run's own.
    `sources` are what a `Cited` may quote, if that is not the input in `messages`.
    """
    sources = sources if sources and cites(output) else quotable(output, messages)
    ask = partial(_typed_reply, envelope_of(output), messages, validate, sources)
    mistakes: list[Message] = []

    def until_valid(role: str) -> Flow[ParsedResponse[T]]:
        for attempt in range(retries):
            try:
                return (yield from ask(run, role, temperature(attempt)))
            except ParseError as error:
                yield from Emit(Retry(error.message, reset=True))
                messages.append(Message.user(prompts.PARSED_RETRY.format(problems=error.message)))
                mistakes.extend(messages[-2:])
        last_run, model = run, run.model(role)
        if retries and isinstance(model, ProviderModel) and model.tools_displace_schema:
            last_run = run.child(tools={})  # On the last try, the right shape matters more than another tool call.
        return (yield from ask(last_run, role, temperature(retries)))

    try:
        return (yield from until_valid(role))
    except ParseError as error:
        if not run.has_fallback_for(role):
            raise
        yield from Emit(Retry(f"{error.message}\nTrying {run.model('fallback').id}.", reset=True))
    # Only the bad replies go. Tool calls and their results stay, so that the next model does not repeat their effects.
    forgotten = set(map(id, mistakes))
    messages[:] = [message for message in messages[:-1] if id(message) not in forgotten]
    return (yield from until_valid("fallback"))


def _typed_reply(
    envelope: Envelope[T],
    messages: list[Message],
    validate: Validator[T] | None,
    sources: Sequence[Pages],
    run: Run,
    role: str,
    temperature: float | None,
) -> Flow[ParsedResponse[T]]:
    watcher: ReplyWatcher | None = None  # That of the latest reply.

    def new_watcher() -> ReplyWatcher:
        nonlocal watcher
        watcher = ReplyWatcher(envelope, run.session.context)
        return watcher

    asking = converse(run, messages, role=role, output=envelope.schema, temperature=temperature)
    reply = yield from Within(run.child(new_watcher=new_watcher), asking) if run.session.streaming else asking
    parsed = yield from read_in_context(envelope.output, partial(envelope.read, reply.text), run)
    if sources:
        from codeagent.documents.cited import require_quotes

        yield from Compute(partial(as_in_format, run.session.journal_format, require_quotes, parsed.value, sources))
    yield from require_valid(validate, parsed.value, run)
    if run.session.streaming:
        for event in (watcher or new_watcher()).finish(parsed):
            yield from Emit(event)
    return ParsedResponse(parsed.value, reply.text, parsed.repairs)


def ask_whole_or_in_parts(
    ask: Callable[..., Flow[ParsedResponse[Any]]],
    run: Run,
    output: OutputType[T],
    messages: list[Message],
    input: LongInput | None,
    *,
    retries: int,
    validate: Validator[T] | None,
) -> Flow[ParsedResponse[T]]:
    """`ask` is like `ask_typed`. It is called once, or else for each part of an `input` that is too long."""
    whole = ask(run, output, messages, retries=retries, validate=validate)
    if input is None:
        return (yield from whole)
    in_parts = partial(_ask_in_parts, ask, run, output, input, retries, validate)
    return (yield from input.read(run, whole, in_parts, reply_grows=has_lists(output)))


def _ask_in_parts(
    ask: Callable[..., Flow[ParsedResponse[Any]]],
    run: Run,
    output: OutputType[T],
    input: LongInput,
    retries: int,
    validate: Validator[T] | None,
    plan: Plan,
) -> Flow[ParsedResponse[T]]:
    from codeagent.documents.partial import Place, partial_type
    from codeagent.documents.parts import ValueReader

    def ask_part(run: Run, messages: list[Message], pages: Pages) -> Flow[Any]:
        return (yield from ask(run, partial_type(output), messages, retries=retries, sources=[pages])).obj

    def validated(merged: Any) -> Flow[ParsedResponse[T]]:
        data = yield from Compute(partial(Place.of(output).completed, merged))
        parsed = yield from read_in_context(output, partial(fit, output, data), run, is_slow=True)
        yield from require_valid(validate, parsed.value, run)
        for event in ReplyWatcher(envelope_of(output)).finish(parsed) if run.session.streaming else ():
            yield from Emit(event)
        return ParsedResponse(parsed.value, json.dumps({ANSWER: data}, ensure_ascii=False), parsed.repairs)

    quotable(output, input.messages)  # This refuses a scan before any part is paid for.
    reader = ValueReader(input, plan.passages, ask_part, retries, Place.of(output))
    merged = yield from reader.merged(plan.spans, run)
    try:
        return (yield from validated(merged))
    except ParseError as error:
        if not retries:
            raise
        yield from Emit(Retry(error.message, reset=True))
        merged = yield from reader.merged(plan.spans, run, f"With the other excerpts it gave: {error.message}")
    return (yield from validated(merged))


I = TypeVar("I")  # noqa: E741


class ParsedOptions(AgentOptions[C], Generic[T, C], total=False):
    validate: Validator[T, C] | None
    retries: int
    single_stage: bool
    parser_model: Model | str | None
    parser_prompt: str | None
    examples: Sequence[tuple[Any, Any]]


class BaseParsedAgent(BaseAgent[I, ParsedResponse[T], C], Generic[I, T, C]):
    """A `ParsedAgent` for any kind of input. A subclass writes `input_messages`."""

    needs_model = True

    def __init__(
        self,
        output_type: object,
        model: Model | str | None = None,
        *,
        validate: Validator[T, C] | None = None,
        retries: int = 2,
        single_stage: bool = True,
        parser_model: Model | str | None = None,
        parser_prompt: str | None = None,
        examples: Sequence[tuple[Any, Any]] = (),
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        self.output: OutputType[T] = to_output_type(output_type)
        super().__init__(model, **options)
        if single_stage and (parser_model or parser_prompt):
            raise ConfigurationError("parser_model and parser_prompt are for the second stage: add single_stage=False.")
        self.validator = checked_hook("validate", validate, "value", "ctx")
        self.retries = checked_count("retries", retries)
        self.single_stage = single_stage
        self.parser_model = None if parser_model is None else get_model(parser_model)
        pairs = list(examples)
        asked = self.example_inputs([input for input, _ in pairs])
        if not single_stage and any(isinstance(part, Image) for turn in asked for part in turn.parts):
            raise ConfigurationError(
                "With single_stage=False the examples go to the second stage, which reads only prose, so they cannot "
                "hold images. Give prose for their inputs, or use one stage."
            )
        replies = (example_reply(self.output, value) for _, value in pairs)
        self._examples = tuple(turn for pair in zip(asked, replies, strict=True) for turn in pair)
        typed = reply_instructions(self.output, self.describer)
        self._parser_instructions = paragraphs(parser_prompt or prompts.PARSED_PARSER, typed)
        draft = prompts.PARSED_DRAFT.format(description=self.describer.describe_type(self.output))
        self._instructions = paragraphs(self.prompt, typed if single_stage else draft)

    def instructions(self, run: Run) -> str:
        return self._instructions

    def example_inputs(self, inputs: Sequence[object]) -> list[Message]:
        return [user_turn(each) for each in inputs]

    def example_messages(self) -> Sequence[Message]:
        return self._examples if self.single_stage else ()

    def example_reply(self, output: Any, run: Run) -> Message:
        return example_reply(self.output, output) if self.single_stage else super().example_reply(output, run)

    def models_by_role(self) -> dict[str, Model | None]:
        return super().models_by_role() | {"parser": self.parser_model}

    def plain_value(self, result: ParsedResponse[T]) -> T:
        return result.obj

    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[ParsedResponse[T]]:
        ask = ask_typed if self.single_stage else self._ask_in_two_stages
        long_input = long_input_in(messages)
        return ask_whole_or_in_parts(
            ask, run, self.output, messages, long_input, retries=self.retries, validate=self.validator
        )

    def _ask_in_two_stages(
        self, run: Run, output: OutputType[U], messages: list[Message], **options: Any
    ) -> Flow[ParsedResponse[U]]:
        if "sources" not in options:
            options["sources"] = quotable(output, messages)
        draft = (yield from converse(run, messages)).text
        run = run.child(tools={})  # The second stage only rewrites the first one's answer.
        messages = [Message.system(self._parser_instructions), *self._examples, Message.user(draft)]
        role = "parser" if self.parser_model else "main"
        response = yield from ask_typed(run, output, messages, role=role, **options)
        return replace(response, text=draft)


class ParsedAgent(BaseParsedAgent[DocumentInput, T, C], DocumentInputAgent[ParsedResponse[T], C]):
    """Answers with a value of `output_type`: anything that pydantic validates, or a JSON Schema as a dict.

    A reply that fails goes back with its errors, up to `retries` times (2 by default). `examples` are pairs of a text
    and its value. With `single_stage=False` the model answers in prose, which `parser_model` turns into the value.
    `validate(value, ctx)` is a further check, sync or async, whose `ValueError` goes back to the model.
    A text or a `Document` that is too long for the model is read in parts, whose values are merged.
    """

    @overload
    def __init__(
        self, output_type: TypeForm[T], model: Model | str | None = None, **options: Unpack[ParsedOptions[T, C]]
    ) -> None: ...
    @overload
    def __init__(
        self: ParsedAgent[Any, C],
        output_type: object,
        model: Model | str | None = None,
        **options: Unpack[ParsedOptions[Any, C]],
    ) -> None: ...
    def __init__(
        self, output_type: object, model: Model | str | None = None, **options: Unpack[ParsedOptions[Any, C]]
    ) -> None:
        super().__init__(output_type, model, **options)
