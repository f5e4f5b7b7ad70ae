"""Text in, text out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import TextInput, converse
from codeagent.agents.images.input import ImageInput, example_turns
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run


class ChatAgent(BaseAgent[TextInput, str]):
    """`examples` are pairs of a user's turn, which may hold images, and the wanted reply."""

    needs_model = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        examples: Sequence[tuple[ImageInput | Message, str]] = (),
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        self.examples = tuple(examples)
        if wrong := [reply for _, reply in self.examples if not isinstance(reply, str)]:
            raise ConfigurationError(f"An example's reply must be text, not a {type(wrong[0]).__name__}.")
        asked = example_turns([input for input, _ in self.examples], filter(None, (self.model, self.fallback_model)))
        replies = (Message.assistant(reply) for _, reply in self.examples)
        self._examples = tuple(turn for pair in zip(asked, replies, strict=True) for turn in pair)

    def example_messages(self) -> list[Message]:
        return list(self._examples)

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[str]:
        return (yield from converse(run, messages)).text
