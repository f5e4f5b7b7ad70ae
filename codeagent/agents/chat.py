"""Text in, text out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from codeagent.agents.dialogue import converse
from codeagent.agents.document_input import DocumentInput, DocumentInputAgent
from codeagent.agents.hooks import C, Validator, checked_hook, require_valid
from codeagent.agents.images.input import ImageInput, example_turns
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Emit, Flow
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.events import Retry
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.documents.needs import long_input_in

if TYPE_CHECKING:
    from codeagent.documents.long_input import Plan

RETRIES = 2


class ChatAgent(DocumentInputAgent[str, C]):
    """`examples` are pairs of a user's turn, which may hold images, and the wanted reply.

    `validate(text, ctx)` checks each reply. Its `ValueError` goes back to the model, up to twice.
    A `Document` that is too long for the model is read in parts, and the reply is written from notes on them.
    """

    needs_model = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        examples: Sequence[tuple[ImageInput | Message, str]] = (),
        validate: Validator[str, C] | None = None,
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        super().__init__(model, **options)
        self.validator = checked_hook("validate", validate, "text", "ctx")
        self.examples = tuple(examples)
        if wrong := [reply for _, reply in self.examples if not isinstance(reply, str)]:
            raise ConfigurationError(f"An example's reply must be text, not a {type(wrong[0]).__name__}.")
        asked = example_turns([input for input, _ in self.examples], filter(None, (self.model, self.fallback_model)))
        replies = (Message.assistant(reply) for _, reply in self.examples)
        self._examples = tuple(turn for pair in zip(asked, replies, strict=True) for turn in pair)

    def example_messages(self) -> list[Message]:
        return list(self._examples)

    def example_reply(self, output: Any, run: Run) -> Message:
        if not isinstance(output, str):
            raise ConfigurationError(f"An example's reply must be text, not a {type(output).__name__}.")
        return Message.assistant(output)

    def flow(self, input: DocumentInput, messages: list[Message], run: Run) -> Flow[str]:
        long_input = long_input_in(messages)
        # The question may be anywhere in a lone text, and most parts would be read without it.
        if long_input is None or long_input.is_lone_text:
            return (yield from self._answer(messages, run))

        def from_notes(plan: Plan) -> Flow[str]:
            from codeagent.documents.parts import NoteReader

            reader = NoteReader(long_input, plan.passages, _notes, retries=0)
            return (yield from self._answer((yield from reader.opening_with_notes(plan.spans, run)), run))

        return (yield from long_input.read(run, self._answer(messages, run), from_notes, reply_grows=False))

    def _answer(self, messages: list[Message], run: Run) -> Flow[str]:
        for _ in range(RETRIES if self.validator else 0):
            try:
                return (yield from self._valid_reply(messages, run))
            except ParseError as error:
                yield Emit(Retry(error.message, reset=True))
                messages.append(Message.user(f"{error.message}\nReply again, in full."))
        return (yield from self._valid_reply(messages, run))

    def _valid_reply(self, messages: list[Message], run: Run) -> Flow[str]:
        text = (yield from converse(run, messages)).text
        yield from require_valid(self.validator, text, run)
        return text


def _notes(run: Run, messages: list[Message], pages: object) -> Flow[str]:
    return (yield from converse(run, messages)).text
