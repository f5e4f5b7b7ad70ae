"""The earlier turns of a thread or a conversation, and the rule for how many of them a model is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from codeagent.core.messages import Image, Message, Part, Text, ToolCall, ToolResult, with_text
from codeagent.core.model import Model

ASSUMED_CONTEXT_WINDOW = 32_000
BYTES_PER_TOKEN = 3  # Fewer than in most text, so that an estimate errs on the high side.
TOKENS_PER_PART = 8
TOKENS_PER_IMAGE = 1600


@dataclass(frozen=True)
class Turn:
    """One question and all that came of it, so that a cut between turns never parts a call from its result.

    `messages` are what a model is shown. The other fields say the same for programs: the `code` that the model wrote,
    the `answer` that this code gave, and a line for each call that had side `effects`.
    """

    messages: tuple[Message, ...]
    code: str = ""
    answer: str = ""
    effects: tuple[str, ...] = ()

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(self.messages)

    def abridged(self) -> Turn:
        """With only its question and the text of its last reply."""
        if len(self.messages) < 2:
            return self
        question, *_, reply = self.messages
        said = tuple(part for part in reply.parts if isinstance(part, Text))
        return replace(self, messages=(question, Message(reply.role, said)))


@dataclass(frozen=True, slots=True)
class Window:
    """Turns `first` to `last`, counted from 1. With `abridged`, the first has only its question and its answer."""

    first: int
    last: int
    abridged: bool = False

    @classmethod
    def fitting(cls, last: int, sizes: Iterable[int], room: int, turn: Callable[[int], Turn]) -> Window:
        """The latest turns that fit in `room` tokens. `sizes` go back from turn `last`, and are read only as needed."""
        for number, tokens in zip(range(last, 0, -1), sizes, strict=False):
            if tokens > room:
                abridged = turn(number).abridged().tokens <= room
                return cls(number if abridged else number + 1, last, abridged)
            room -= tokens
        return cls(1, last)

    def history(self, turns: Iterable[Turn]) -> History:
        """`turns` are those from `first` to `last`."""
        shown = list(turns)
        if self.abridged and shown:
            shown[0] = shown[0].abridged()
        return History(tuple(shown))


@dataclass(frozen=True)
class History:
    """`preface` tells the model what it should know of the turns before these."""

    turns: tuple[Turn, ...] = ()
    preface: str = ""

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        messages = [message for turn in self.turns for message in turn.messages]
        if self.preface and messages:
            messages[:1] = with_text(messages[:1], f"{self.preface}\n\n", "")
        return tuple(messages)

    @property
    def tokens(self) -> int:
        return sum(turn.tokens for turn in self.turns)

    def latest(self, room: int) -> History:
        turns = self.turns
        window = Window.fitting(len(turns), (each.tokens for each in reversed(turns)), room, lambda at: turns[at - 1])
        return replace(window.history(turns[window.first - 1 :]), preface=self.preface)


def room_for_history(models: Iterable[Model], fixed: Iterable[Message] = ()) -> int:
    """Half of the context, less the `fixed` messages. The other half is left for the tools' traffic and the reply."""
    windows = [model.context_window or ASSUMED_CONTEXT_WINDOW for model in models]
    return min(windows, default=ASSUMED_CONTEXT_WINDOW) // 2 - estimate_tokens(fixed)


def estimate_tokens(messages: Iterable[Message]) -> int:
    return sum(TOKENS_PER_PART + _tokens(part) for message in messages for part in message.parts)


def _tokens(part: Part) -> int:
    if isinstance(part, Image):
        return TOKENS_PER_IMAGE
    text = part.arguments if isinstance(part, ToolCall) else part.content if isinstance(part, ToolResult) else part.text
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN
