"""A conversation, in no provider's dialect. All of it is plain data that pydantic can write as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from codeagent.core.errors import InputError

Role = Literal["system", "user", "assistant", "tool"]

# What a provider wants back unchanged (signatures, encrypted reasoning), under the name of its dialect.
Native = dict[str, Any]

# A store may hold an input whose image files were all encoded anew. To compare with it, an input is written that way.
encodes_as_png = ContextVar("encodes_as_png", default=False)


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    native: Native | None = field(default=None, repr=False)
    kind: Literal["text"] = field(default="text", repr=False)


@dataclass(frozen=True, slots=True)
class Image:
    base64: str = field(repr=False)
    media_type: str = "image/png"
    native: Native | None = field(default=None, repr=False)
    kind: Literal["image"] = field(default="image", repr=False)


@dataclass(frozen=True, slots=True)
class Pdf:
    """A PDF, or the pages of one from `first_page` on. `scans` are the numbers of those whose words are in a picture.

    One that has the `texts` of its pages is sent to each model in a form that it reads, and needs no `base64` for
    that form to be text. One without is only for a model whose `pdf_limits` allow it.
    """

    base64: str = field(repr=False)
    name: str = "document.pdf"
    pages: int = 1
    texts: tuple[str, ...] = field(default=(), repr=False)
    scans: tuple[int, ...] = ()
    first_page: int = 1
    kind: Literal["pdf"] = field(default="pdf", repr=False)

    @property
    def media_type(self) -> str:
        return "application/pdf"


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    native: Native | None = field(default=None, repr=False)
    kind: Literal["reasoning"] = field(default="reasoning", repr=False)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is the JSON text as the model wrote it, which may be broken."""

    id: str
    name: str
    arguments: str
    native: Native | None = field(default=None, repr=False)
    kind: Literal["tool_call"] = field(default="tool_call", repr=False)


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    name: str
    content: str
    is_error: bool = False
    kind: Literal["tool_result"] = field(default="tool_result", repr=False)


Part = Text | Image | Pdf | Reasoning | ToolCall | ToolResult


@dataclass(frozen=True, slots=True)
class Message:
    """A `tool` message holds the results of all the calls in the message before it, each followed by its images."""

    role: Role
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        for part in self.parts:
            if not isinstance(part, Part):  # No provider would be sent it.
                raise InputError(
                    f"A Message cannot hold this {type(part).__name__}. Write Message.user(text), and give an image to "
                    "an image agent as ImageAndText(text, image), with no Message around it."
                )

    @classmethod
    def system(cls, text: str) -> Message:
        return cls("system", (Text(text),))

    @classmethod
    def user(cls, *content: str | Part) -> Message:
        return cls("user", _parts(content))

    @classmethod
    def assistant(cls, *content: str | Part) -> Message:
        return cls("assistant", _parts(content))

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


def with_text(messages: list[Message], before: str, after: str) -> list[Message]:
    """Put text around the last message, and not beside it: some chat templates refuse two user messages in a row."""
    last = messages[-1]
    parts = (Text(before), *last.parts, Text(after))
    if all(isinstance(part, Text) for part in parts):
        parts = (Text(before + last.text + after),)
    return [*messages[:-1], Message(last.role, tuple(part for part in parts if part != Text("")))]


def _parts(content: tuple[str | Part, ...]) -> tuple[Part, ...]:
    return tuple(Text(item) if isinstance(item, str) else item for item in content)


def input_start(messages: Sequence[Message]) -> int:
    """Where the user's closing messages begin."""
    return next((at for at in range(len(messages), 0, -1) if messages[at - 1].role != "user"), 0)
