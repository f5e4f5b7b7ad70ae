"""Chat Completions, as vLLM, llama.cpp and many hosts speak it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from codeagent.core.messages import Image, Message, Part, Pdf, Reasoning, Text, ToolCall
from codeagent.core.model import Delta, Finish, ModelRequest
from codeagent.models import schemas
from codeagent.models.dialects import (
    Encoded,
    Json,
    ReplyDecoder,
    arguments_text,
    data_url,
    function_tool,
    native,
    new_call_id,
    openai_usage,
    pdf_name,
    present,
    result_text,
    results_as_text,
    string,
    system_text,
)
from codeagent.models.providers import Settings
from codeagent.models.receiver import ReportedFailure

_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation"), "filtered"),
    "refusal": "refusal",
}
_FAILED_FINISHES = ("error", "abort", "canceled", "insufficient_system_resource")


def encode(model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded:
    body = present(
        model=model,
        messages=encode_messages(request),
        tools=[function_tool(tool) for tool in request.tools],
        temperature=settings.temperature_for(request),
        max_tokens=settings.max_tokens,
        top_p=settings.top_p,
        seed=settings.seed,
        stop=settings.stop,
        reasoning_effort=settings.reasoning_effort,
    )
    if schema := schemas.native_schema(request, schemas.GRAMMAR):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": schemas.NAME, "schema": schema}}
    if streaming:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return Encoded("/chat/completions", body)


def encode_messages(request: ModelRequest) -> list[Json]:
    # Some chat templates refuse a system message that is not the first and only one.
    system = [{"role": "system", "content": text}] if (text := system_text(request)) else []
    return system + [turn for message in request.messages if message.role != "system" for turn in _turns(message)]


def _turns(message: Message) -> Iterator[Json]:
    if message.role == "assistant":
        yield _assistant_turn(message)
        return
    results, others = results_as_text(message)
    for result in results:
        yield {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
    content = [_content(part) for part in others if isinstance(part, Text | Image | Pdf)]
    if any("text" not in item for item in content):
        yield {"role": "user", "content": content}
    elif content:
        yield {"role": "user", "content": "\n\n".join(item["text"] for item in content)}


def _content(part: Text | Image | Pdf) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Pdf):
        return {"type": "file", "file": {"filename": pdf_name(part), "file_data": data_url(part)}}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def _assistant_turn(message: Message) -> Json:
    turn: Json = {"role": "assistant", "content": message.text}
    if calls := message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | (native(call, "chat") or {})
            for call in calls
        ]
        # Reasoning that led to a tool call goes back, in the field that this server used for it.
        turn |= {
            native(part, "chat"): part.text
            for part in message.parts
            if isinstance(part, Reasoning) and native(part, "chat")
        }
    return turn


@dataclass(slots=True)
class _Call:
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Json | None = None


class Decoder(ReplyDecoder):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._partial_calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._refused = False
        self._reasoning_field: str | None = None

    def feed(self, event: Json) -> Iterable[Delta]:
        self.model = event.get("model") or self.model
        if usage := event.get("usage"):
            self.usage = openai_usage(usage, "prompt_tokens", "completion_tokens")
        for choice in (event.get("choices") or ())[:1]:
            whole = choice.get("message")
            yield from self._read(choice.get("delta") or whole or {}, streamed=not whole)
            reason = string(choice.get("finish_reason") or "").lower()  # Gateways pass on any vendor's spelling.
            if reason in _FAILED_FINISHES:
                raise ReportedFailure({"error": f"The server gave up on the reply ({reason})."})
            if reason or whole:
                self.finish = "refusal" if self._refused else _FINISHES.get(reason, "stop")

    def _read(self, message: Json, streamed: bool) -> Iterable[Delta]:
        for name in ("reasoning_content", "reasoning"):
            if message.get(name):
                self._reasoning_field = name
                yield from self.gather(message[name], reasoning=True)
                break
        content = message.get("content")
        for piece in content if isinstance(content, list) else [{"text": content}]:
            yield from self.gather(piece.get("text"))
        if refusal := message.get("refusal"):
            self._refused = True
            yield from self.gather(refusal)
        for piece in message.get("tool_calls") or ():
            self._read_call(piece, streamed)

    def _read_call(self, piece: Json, streamed: bool) -> None:
        # Some servers leave out the index, or give every call the same one; a new id still starts a new call.
        call = self._call_at.get(piece.get("index")) if streamed else None
        if call is None or (piece.get("id") and piece["id"] != call.id):
            call = self._call_at[piece.get("index")] = _Call(piece.get("id"))
            self._partial_calls.append(call)
        function = piece.get("function") or {}
        call.name = function.get("name") or call.name
        call.extra_content = piece.get("extra_content") or call.extra_content
        if arguments := function.get("arguments"):
            call.arguments.append(arguments_text(arguments))

    def parts(self) -> Iterable[Part]:
        for part in super().parts():
            yield Reasoning(part.text, {"chat": self._reasoning_field}) if isinstance(part, Reasoning) else part
        for call in self._partial_calls:
            replay = {"chat": {"extra_content": call.extra_content}} if call.extra_content else None
            yield ToolCall(string(call.id or new_call_id()), string(call.name), "".join(call.arguments) or "{}", replay)
