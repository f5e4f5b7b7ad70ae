"""Anthropic's Messages API."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from codeagent.core.messages import Image, Part, Pdf, Reasoning, Text, ToolCall, ToolResult
from codeagent.core.model import Delta, Finish, ModelRequest
from codeagent.core.usage import Usage
from codeagent.models import schemas
from codeagent.models.dialects import (
    Encoded,
    Json,
    ReplyDecoder,
    alternating_turns,
    arguments_object,
    arguments_text,
    count,
    declaration,
    native,
    present,
    string,
    system_text,
    whole_deltas,
)
from codeagent.models.flat_tools import flat_tool
from codeagent.models.providers import Settings
from codeagent.models.receiver import ReportedFailure

VERSION = "2026-10-21"
VERSION_WITH_SAMPLING = "2023-06-01"  # The last API version that takes temperature and top_p.
DEFAULT_MAX_TOKENS = 16_384  # The API requires a limit, and thinking counts toward it.

_DIALECT = "anthropic"
_CACHED = {"type": "ephemeral"}
_FINISHES: dict[str, Finish] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json")


def encode(model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded:
    turns = [{"role": role, "content": blocks} for role, blocks in alternating_turns(request, _block, _result)]
    system, schema = system_text(request), schemas.native_schema(request, schemas.ANTHROPIC)
    effort = None if settings.reasoning_effort == "none" else settings.reasoning_effort
    sampling = present(temperature=settings.temperature_for(request), top_p=settings.top_p)
    body = sampling | present(
        model=model,
        max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
        system=system and [{"type": "text", "text": system, "cache_control": _CACHED}],
        messages=turns,
        # Writing to the cache costs extra, so the messages go there only when a further turn is likely.
        cache_control=_CACHED if request.tools or len(turns) > 1 else None,
        tools=[declaration(flat_tool(tool), "input_schema") for tool in request.tools],
        stop_sequences=settings.stop,
        thinking=settings.reasoning_effort and {"type": "adaptive" if effort else "disabled"},
        output_config=present(effort=effort, format=schema and {"type": "json_schema", "schema": schema}),
        stream=streaming or None,
    )
    return Encoded("/v1/messages", body, {"anthropic-version": VERSION_WITH_SAMPLING if sampling else VERSION})


def _block(part: Part) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text} if part.text.strip() else None
        case Image():
            return {"type": "image", "source": _source(part)}
        case Pdf():
            return present(type="document", source=_source(part), title=part.name[:500] or None)
        case ToolCall():
            arguments = arguments_object(part.arguments)
            return {"type": "tool_use", "id": _call_id(part.id), "name": part.name, "input": arguments}
    return native(part, _DIALECT) or None


def _source(file: Image | Pdf) -> Json:
    return {"type": "base64", "media_type": file.media_type, "data": file.base64}


def _result(result: ToolResult, images: list[Image]) -> Json:
    parts: list[Part] = [Text(result.content), *images]
    content = [block for part in parts if (block := _block(part))] if images else result.content
    fields = {"tool_use_id": _call_id(result.call_id), "content": content, "is_error": result.is_error}
    return {"type": "tool_result", **fields}


def _call_id(call_id: str) -> str:
    """A call made by another provider's model may have an id that this API refuses."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id)


class Decoder(ReplyDecoder):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._counts: Json = {}
        self._stop_reason: str | None = None

    def feed(self, event: Json) -> Iterable[Delta]:
        match event["type"]:
            case "message":
                self._update(event, event.get("usage"))
                self._blocks = dict(enumerate(event["content"]))
                self._close()
                yield from whole_deltas(self.parts())
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
                yield from whole_deltas([_part(event["content_block"])])
            case "content_block_delta":
                yield from self._extend(event["index"], event["delta"])
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self._close()

    def _update(self, message: Json, usage: Json | None) -> None:
        self.model = message.get("model") or self.model
        self._stop_reason = message.get("stop_reason") or self._stop_reason
        self._counts |= present(**usage or {})

    def _extend(self, index: int, delta: Json) -> Iterable[Delta]:
        for name in _DELTA_FIELDS:
            if piece := delta.get(name):
                self._pieces[index][name].append(string(piece))
                if name in ("text", "thinking"):
                    yield Delta(piece, reasoning=name == "thinking")

    def _close(self) -> None:
        if self._stop_reason not in _FINISHES:
            raise ReportedFailure({"error": f"The reply was abandoned ({self._stop_reason})."})
        for index, fields in self._pieces.items():
            block = self._blocks[index]
            block |= {name: block.get(name, "") + "".join(pieces) for name, pieces in fields.items()}
        self.finish = _FINISHES[self._stop_reason]
        read, written = (count(self._counts, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        self.usage = Usage(
            input_tokens=count(self._counts, "input_tokens") + read + written,
            output_tokens=count(self._counts, "output_tokens"),
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=count(self._counts.get("output_tokens_details"), "thinking_tokens"),
        )

    def parts(self) -> Iterable[Part]:
        return [_part(block) for block in self._blocks.values()]


def _part(block: Json) -> Part:
    if block["type"] == "text":
        return Text(string(block["text"]))
    if block["type"] == "tool_use":
        arguments = arguments_text(block.get("partial_json") or block.get("input"))
        return ToolCall(string(block["id"]), string(block["name"]), arguments)
    is_thought = block["type"] in ("thinking", "redacted_thinking")
    return Reasoning(string(block.get("thinking", "")), {_DIALECT: block} if is_thought else None)
