"""Text in, text out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import TextInput, converse
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Flow
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run


class ChatAgent(BaseAgent[TextInput, str]):
    """`examples` are pairs of a user's turn and the wanted reply."""

    needs_model = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        examples: Sequence[tuple[str, str]] = (),
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        self.examples = tuple(examples)

    def example_messages(self) -> list[Message]:
        return [turn for asked, reply in self.examples for turn in (Message.user(asked), Message.assistant(reply))]

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[str]:
        return (yield from converse(run, messages)).text
