"""OpenAI's Responses API, with nothing stored on its servers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from codeagent.core.messages import Image, Message, Part, Pdf, Reasoning, Text, ToolCall
from codeagent.core.model import Delta, Finish, ModelRequest
from codeagent.models import schemas
from codeagent.models.dialects import (
    Encoded,
    Json,
    ReplyDecoder,
    data_url,
    declaration,
    native,
    openai_usage,
    pdf_name,
    present,
    result_text,
    split_results,
    string,
    system_text,
    whole_deltas,
)
from codeagent.models.providers import Settings
from codeagent.models.receiver import ReportedFailure

_DIALECT = "responses"
_TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def encode(model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded:
    body = present(
        model=model,
        instructions=system_text(request),
        input=[item for message in request.messages if message.role != "system" for item in _items(message)],
        tools=[{"type": "function", **declaration(tool), "strict": False} for tool in request.tools],
        store=False,
        include=["reasoning.encrypted_content"],
        temperature=settings.temperature_for(request),
        max_output_tokens=settings.max_tokens,
        top_p=settings.top_p,
        reasoning=present(effort=settings.reasoning_effort),
        stream=streaming or None,
    )
    if schema := schemas.native_schema(request, schemas.OPENAI):
        body["text"] = {"format": {"type": "json_schema", "name": schemas.NAME, "schema": schema, "strict": True}}
    return Encoded("/responses", body)


def _items(message: Message) -> Iterator[Json]:
    if message.role == "assistant":
        items = [item for part in message.parts if (item := _assistant_item(part))]
        while items and items[-1].get("type") == "reasoning":  # The API refuses reasoning that nothing follows.
            items.pop()
        yield from items
        return
    results, others = split_results(message)
    for result, images in results:
        text = result_text(result)
        output = [_content(Text(text)), *map(_content, images)] if images else text
        yield {"type": "function_call_output", "call_id": result.call_id, "output": output}
    if content := [_content(part) for part in others if isinstance(part, Text | Image | Pdf)]:
        yield {"role": "user", "content": content}


def _content(part: Text | Image | Pdf) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Pdf):
        return {"type": "input_file", "filename": pdf_name(part), "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _assistant_item(part: Part) -> Json | None:
    kept: Json = native(part, _DIALECT) or {}
    if isinstance(part, ToolCall):
        return kept | {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
    if isinstance(part, Text) and "id" in kept:
        content = [{"type": "output_text", "text": part.text, "annotations": []}]
        return kept | {"type": "message", "role": "assistant", "status": "completed", "content": content}
    if isinstance(part, Text):
        return kept | {"role": "assistant", "content": part.text}
    return kept if kept.get("encrypted_content") else None


class Decoder(ReplyDecoder):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._items: list[Json] = []

    def feed(self, event: Json) -> Iterable[Delta]:
        kind = event.get("type")
        if kind in _TEXT_EVENTS or kind in _REASONING_EVENTS:
            yield Delta(string(event["delta"]), reasoning=kind in _REASONING_EVENTS)
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _CLOSING_EVENTS:
            self._close(event["response"])
        elif kind is None:
            self._close(event)
            yield from whole_deltas(self.parts())

    def _close(self, response: Json) -> None:
        if response["status"] not in ("completed", "incomplete"):
            raise ReportedFailure({"error": response.get("error") or f"The response is {response['status']}."})
        if len(output := response.get("output") or []) > len(self._items):
            self._items = output
        self.model = response.get("model") or self.model
        self.finish = self._finish(response)
        self.usage = openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens")

    def _finish(self, response: Json) -> Finish:
        if response["status"] == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            return "filtered" if reason == "content_filter" else "length"
        refused = any(piece["type"] == "refusal" for item in self._items for piece in item.get("content") or ())
        return "refusal" if refused else "stop"

    def parts(self) -> Iterable[Part]:
        for item in self._items:
            if item["type"] == "message":
                text = "".join(piece.get("text") or piece.get("refusal") or "" for piece in item["content"])
                yield Text(text, {_DIALECT: present(id=item.get("id"), phase=item.get("phase"))})
            elif item["type"] == "function_call":
                call_id, name, arguments = (string(item[key]) for key in ("call_id", "name", "arguments"))
                yield ToolCall(call_id, name, arguments, {_DIALECT: present(id=item.get("id"))})
            elif item["type"] == "reasoning":
                text = "\n\n".join(piece["text"] for piece in item.get("summary") or item.get("content") or ())
                yield Reasoning(text, {_DIALECT: {key: value for key, value in item.items() if value is not None}})
