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
_DETAILS = "reasoning_details"  # OpenRouter's field for the signed or encrypted reasoning of the vendor behind it.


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
    schema, strict_form = schemas.native_schemas(request, schemas.GRAMMAR, schemas.OPENAI)
    if schema:
        # Groq, Azure and OpenAI enforce only a strict schema, and refuse as strict one that has optional fields.
        described = present(name=schemas.NAME, schema=schema, strict=schema == strict_form or None)
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if streaming:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return Encoded("/chat/completions", body)


def encode_messages(request: ModelRequest) -> list[Json]:
    # Some chat templates refuse a system message that is not the first and only one.
    system = [{"role": "system", "content": text}] if (text := system_text(request)) else []
    others = (message for message in request.messages if message.role != "system")
    return system + [turn for message in others for turn in _turns(message, bool(request.tools))]


def _turns(message: Message, has_tools: bool) -> Iterator[Json]:
    if message.role == "assistant":
        yield _assistant_turn(message, has_tools)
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


def _assistant_turn(message: Message, has_tools: bool) -> Json:
    turn: Json = {"role": "assistant", "content": message.text}
    if calls := message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | (native(call, "chat") or {})
            for call in calls
        ]
    for part in message.parts:
        if isinstance(part, Reasoning):
            # It goes back in the field that this server used for it, if it led to a call. DeepSeek wants it from
            # every turn once there are tools.
            if (name := native(part, "chat")) and (calls or (has_tools and name == "reasoning_content")):
                turn[name] = part.text
            turn |= present(reasoning_details=native(part, _DETAILS))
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
        self._details: list[list[Json]] = []  # The pieces of each.

    def feed(self, event: Json) -> Iterable[Delta]:
        self.model = event.get("model") or self.model
        if usage := event.get("usage"):
            self.usage = openai_usage(usage, "prompt_tokens", "completion_tokens")
        for choice in (event.get("choices") or ())[:1]:
            whole = choice.get("message")
            yield from self._read(choice.get("delta") or whole or {}, streamed=not whole)
            reason = string(choice.get("finish_reason") or "").lower()  # Gateways pass on any vendor's spelling.
            if reason in _FAILED_FINISHES:
                raise ReportedFailure({"error": choice.get("error") or f"The server gave up on the reply ({reason})."})
            if reason or whole:
                self.finish = "refusal" if self._refused else _FINISHES.get(reason, "stop")

    def _read(self, message: Json, streamed: bool) -> Iterable[Delta]:
        for name in ("reasoning_content", "reasoning"):
            if message.get(name):
                self._reasoning_field = name
                yield from self.gather(message[name], reasoning=True)
                break
        for piece in message.get(_DETAILS) or ():
            self._read_detail(dict(piece), streamed)
        content = message.get("content")
        for piece in content if isinstance(content, list) else [{"text": content}]:
            yield from self.gather(piece.get("text"))
        if refusal := message.get("refusal"):
            self._refused = True
            yield from self.gather(refusal)
        for piece in message.get("tool_calls") or ():
            self._read_call(piece, streamed)

    def _read_detail(self, piece: Json, streamed: bool) -> None:
        """A text or a summary comes in pieces, and its signature last. Different details may share an index."""
        last = self._details[-1][-1] if streamed and self._details else {}
        is_same = last and all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if is_same and not last.get("signature") and "data" not in piece:
            self._details[-1].append(piece)
        else:
            self._details.append([piece])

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
        if kept := present(chat=self._reasoning_field, **{_DETAILS: list(map(_joined, self._details))}):
            yield Reasoning("".join(self._reasoning), kept)
        yield from (part for part in super().parts() if not isinstance(part, Reasoning))
        for call in self._partial_calls:
            replay = {"chat": {"extra_content": call.extra_content}} if call.extra_content else None
            yield ToolCall(string(call.id or new_call_id()), string(call.name), "".join(call.arguments) or "{}", replay)


def _joined(pieces: list[Json]) -> Json:
    detail = pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}
    texts = (key for key in ("text", "summary") if detail.get(key))
    return detail | {key: "".join(piece.get(key) or "" for piece in pieces) for key in texts}
