"""One module for each wire dialect, with no I/O: `encode` makes a request, and `Decoder` reads the reply."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from codeagent.core.messages import Image, Message, Part, Reasoning, Text, ToolResult
from codeagent.core.model import Delta, Finish, ModelRequest, Reply, ToolSpec
from codeagent.core.usage import Usage
from codeagent.models.settings import Settings

Json = dict[str, Any]


class Encoded(NamedTuple):
    path: str
    body: Json
    headers: Mapping[str, str] | None = None


class Dialect(Protocol):
    Decoder: type[ReplyDecoder]

    def encode(self, model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded: ...


class ReplyDecoder(ABC):
    """Gathers events into a reply. A reply that was not streamed is a single event."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.finish: Finish | None = None
        self.usage = Usage()
        self._text: list[str] = []
        self._reasoning: list[str] = []

    @abstractmethod
    def feed(self, event: Json) -> Iterable[Delta]: ...

    @abstractmethod
    def parts(self) -> Iterable[Part]: ...

    def end(self) -> Reply:
        if self.finish is None:
            raise ValueError("it ended with no finish marker")
        return Reply(Message("assistant", tuple(self.parts())), self.finish, self.usage, string(self.model))

    def gather(self, text: str | None, *, reasoning: bool = False) -> Iterable[Delta]:
        """Keep a piece of text for `gathered`, and give its delta."""
        if not text:
            return ()
        (self._reasoning if reasoning else self._text).append(string(text))
        return (Delta(text, reasoning),)

    def gathered(self) -> Iterable[Part]:
        if self._reasoning:
            yield Reasoning("".join(self._reasoning))
        if self._text:
            yield Text("".join(self._text))


def present(**fields: Any) -> Json:
    """The fields that have something to say."""
    return {name: value for name, value in fields.items() if value is not None and value != [] and value != {}}


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a {type(value).__name__} stands where text belongs")
    return value


def count(fields: Json | None, name: str) -> int:
    return max(int((fields or {}).get(name) or 0), 0)


def native(part: Part, dialect: str) -> Any:
    """What that dialect asked to have sent back with the part, if the part came from it."""
    return None if isinstance(part, ToolResult) or not part.native else part.native.get(dialect)


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def system_text(request: ModelRequest) -> str | None:
    return "\n\n".join(message.text for message in request.messages if message.role == "system") or None


def function_tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def result_text(result: ToolResult) -> str:
    """For dialects that have no mark for a failed tool."""
    return f"Error: {result.content}" if result.is_error else result.content


def arguments_object(arguments: str) -> Json:
    """For dialects that replay a call's arguments as an object. The call's result has told the model if they broke."""
    try:
        parsed = json.loads(arguments, parse_constant=str)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def arguments_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def new_call_id() -> str:
    return f"call_{os.urandom(8).hex()}"


def whole_deltas(parts: Iterable[Part]) -> Iterable[Delta]:
    """The deltas of parts that arrived in one piece."""
    for part in parts:
        if isinstance(part, Text | Reasoning) and part.text:
            yield Delta(part.text, reasoning=isinstance(part, Reasoning))


def alternating_turns(request: ModelRequest, encode: Callable[[Part], Json | None]) -> list[tuple[str, list[Json]]]:
    """For dialects with two roles that take turns, none of them empty. Tool results are the user's."""
    turns: list[tuple[str, list[Json]]] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role != "system" and (pieces := [piece for part in message.parts if (piece := encode(part))]):
            if not turns or turns[-1][0] != role:
                turns.append((role, []))
            turns[-1][1].extend(pieces)
    return turns
