"""One module for each wire dialect, with no I/O: `encode` makes a request, and `Decoder` reads the reply."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from codeagent.core.messages import Image, Message, Part, Pdf, Reasoning, Text, ToolCall, ToolResult
from codeagent.core.model import Delta, Finish, ModelRequest, Reply, ToolSpec
from codeagent.core.usage import Usage

Json = dict[str, Any]


class Encoded(NamedTuple):
    path: str
    body: Json
    headers: Mapping[str, str] | None = None


class ReplyDecoder(ABC):
    """Gathers events into a reply. A reply that was not streamed is a single event."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.finish: Finish | None = None
        self.usage = Usage()
        self.calls: list[ToolCall] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []

    @abstractmethod
    def feed(self, event: Json) -> Iterable[Delta]: ...

    def feed_to(self, deliver: Callable[[Delta], object], event: Json) -> None:
        for delta in self.feed(event):
            deliver(delta)

    def end(self) -> Reply:
        if self.finish is None:
            raise ValueError("it ended with no finish marker")
        return Reply(Message("assistant", tuple(self.parts())), self.finish, self.usage, string(self.model))

    def gather(self, text: str | None, *, reasoning: bool = False) -> Iterable[Delta]:
        """Keep a piece of text for `parts`, and return its delta."""
        if not text:
            return ()
        (self._reasoning if reasoning else self._text).append(string(text))
        return (Delta(text, reasoning),)

    def parts(self) -> Iterable[Part]:
        if self._reasoning:
            yield Reasoning("".join(self._reasoning))
        if self._text:
            yield Text("".join(self._text))
        yield from self.calls


def present(**fields: Any) -> Json:
    """The fields that are not None, an empty list or an empty dict."""
    return {name: value for name, value in fields.items() if value is not None and value != [] and value != {}}


def string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a {type(value).__name__} stands where text belongs")
    return value


def count(fields: Json | None, name: str) -> int:
    return max(int((fields or {}).get(name) or 0), 0)


def openai_usage(usage: Json, input_key: str, output_key: str) -> Usage:
    """OpenAI's two APIs report usage alike, but for the names of the two totals."""
    return Usage(
        input_tokens=count(usage, input_key),
        output_tokens=count(usage, output_key),
        cached_tokens=count(usage.get(f"{input_key}_details"), "cached_tokens"),
        cache_write_tokens=count(usage.get(f"{input_key}_details"), "cache_write_tokens"),
        reasoning_tokens=count(usage.get(f"{output_key}_details"), "reasoning_tokens"),
    )


def native(part: Part, dialect: str) -> Any:
    """The provider's own data that must go back with the part, if the part came from that dialect."""
    return None if isinstance(part, ToolResult | Pdf) or not part.native else part.native.get(dialect)


def data_url(file: Image | Pdf) -> str:
    return f"data:{file.media_type};base64,{file.base64}"


def pdf_name(pdf: Pdf) -> str:
    """OpenAI tells a file's type by its name."""
    return (pdf.name[:-4] if pdf.name.lower().endswith(".pdf") else pdf.name or "document") + ".pdf"


def split_results(message: Message) -> tuple[list[tuple[ToolResult, list[Image]]], list[Part]]:
    """The message's tool results, each with the images that directly follow it, and its other parts."""
    results: list[tuple[ToolResult, list[Image]]] = []
    others: list[Part] = []
    images: list[Any] = others
    for part in message.parts:
        if isinstance(part, ToolResult):
            results.append((part, images := []))
        elif isinstance(part, Image):
            images.append(part)
        else:
            others.append(part)
            images = others
    return results, others


def results_as_text(message: Message) -> tuple[list[ToolResult], list[Part]]:
    """For an API whose results hold only text: the results, and the parts of a user's message to follow them."""
    results, others = split_results(message)
    shown: list[Part] = []
    for number, (result, images) in enumerate(results, 1):
        if images:
            shown += [Text(f"Result {number} above, of the tool {result.name}, shows this:"), *images]
    return [result for result, _ in results], shown + others


def system_text(request: ModelRequest) -> str | None:
    return "\n\n".join(message.text for message in request.messages if message.role == "system") or None


def declaration(tool: ToolSpec, schema_key: str = "parameters") -> Json:
    return {"name": tool.name, "description": tool.description, schema_key: tool.parameters}


def function_tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": declaration(tool)}


def result_text(result: ToolResult) -> str:
    """A tool's result as text, for dialects that have no field to mark a failure."""
    return f"Error: {result.content}" if result.is_error else result.content


def arguments_object(arguments: str) -> Json:
    """A call's arguments as an object. Malformed ones become empty: the call's result has already reported them."""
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


def alternating_turns(
    request: ModelRequest,
    encode: Callable[[Part], Json | None],
    encode_result: Callable[[ToolResult, list[Image]], Json],
) -> list[tuple[str, list[Json]]]:
    """The messages as non-empty turns that alternate between user and assistant. Tool results count as the user's."""
    turns: list[tuple[str, list[Json]]] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        results, others = split_results(message)
        pieces = [encode_result(*each) for each in results] + [piece for part in others if (piece := encode(part))]
        if message.role != "system" and pieces:
            if not turns or turns[-1][0] != role:
                turns.append((role, []))
            turns[-1][1].extend(pieces)
    return turns
