"""Text in, a validated value out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar, Unpack, overload

from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import TextInput, converse, prompt_text
from codeagent.agents.options import AgentOptions
from codeagent.agents.parsed_flow import ParsedResponse, ask_typed, checked_retries, example_reply, reply_instructions
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.models import get_model
from codeagent.typed.output import OutputType
from codeagent.typed.output import output_type as to_output_type

__all__ = ["BaseParsedAgent", "ParsedAgent", "ParsedOptions", "ParsedResponse"]

I = TypeVar("I")  # noqa: E741
T = TypeVar("T")


class ParsedOptions(AgentOptions, total=False):
    retries: int
    single_stage: bool
    parser_model: Model | str | None
    parser_prompt: str | None
    examples: Sequence[tuple[str, Any]]


class BaseParsedAgent(BaseAgent[I, ParsedResponse[T]], Generic[I, T]):
    """A `ParsedAgent` for any kind of input. A subclass writes `input_messages`."""

    def __init__(
        self,
        output_type: object,
        model: Model | str | None = None,
        *,
        retries: int = 2,
        single_stage: bool = True,
        parser_model: Model | str | None = None,
        parser_prompt: str | None = None,
        examples: Sequence[tuple[str, Any]] = (),
        **options: Unpack[AgentOptions],
    ) -> None:
        self.output: OutputType[T] = to_output_type(output_type)
        super().__init__(model, **options)
        if single_stage and (parser_model or parser_prompt):
            raise ConfigurationError("parser_model and parser_prompt are for the second stage: add single_stage=False.")
        self.retries = checked_retries(retries)
        self.single_stage = single_stage
        self.parser_model = None if parser_model is None else get_model(parser_model)
        self._examples = tuple(
            turn for text, value in examples for turn in (Message.user(text), example_reply(self.output, value))
        )
        typed = reply_instructions(self.output, self.describer)
        self._parser_instructions = paragraphs(parser_prompt or prompt_text("parsed_parser"), typed)
        draft = prompt_text("parsed_draft").format(description=self.describer.describe_type(self.output))
        self._instructions = paragraphs(self.prompt, typed if single_stage else draft)

    def instructions(self, run: Run) -> str:
        return self._instructions

    def example_messages(self) -> Sequence[Message]:
        return self._examples if self.single_stage else ()

    def prepare(self, run: Run) -> None:
        if self.parser_model:
            run.models["parser"] = self.parser_model

    def plain_value(self, result: ParsedResponse[T]) -> T:
        return result.obj

    def flow(self, input: I, messages: list[Message], run: Run) -> Flow[ParsedResponse[T]]:
        if self.single_stage:
            return (yield from ask_typed(run, self.output, messages, retries=self.retries))
        draft = (yield from converse(run, messages)).text
        run.tools = {}  # The second stage only rewrites the first one's answer.
        messages = [Message.system(self._parser_instructions), *self._examples, Message.user(draft)]
        role = "parser" if self.parser_model else "main"
        response = yield from ask_typed(run, self.output, messages, retries=self.retries, role=role)
        return replace(response, text=draft)


class ParsedAgent(BaseParsedAgent[TextInput, T]):
    """Answers with a value of `output_type`: anything that pydantic validates, or a JSON Schema as a dict.

    A reply that fails goes back with its errors, up to `retries` times (2 by default). `examples` are pairs of a text
    and its value. With `single_stage=False` the model answers in prose, which `parser_model` turns into the value.
    """

    @overload
    def __init__(
        self, output_type: type[T], model: Model | str | None = None, **options: Unpack[ParsedOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: ParsedAgent[Any], output_type: object, model: Model | str | None = None, **options: Unpack[ParsedOptions]
    ) -> None: ...
    def __init__(self, output_type: object, model: Model | str | None = None, **options: Unpack[ParsedOptions]) -> None:
        super().__init__(output_type, model, **options)
