"""Ollama's own /api/chat. Its Chat Completions endpoint silently drops the oldest messages of a long prompt."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from codeagent.core.messages import Image, Message, Reasoning, Text, ToolCall
from codeagent.core.model import Delta, ModelRequest
from codeagent.core.usage import Usage
from codeagent.models import schemas
from codeagent.models.dialects import (
    Encoded,
    Json,
    ReplyDecoder,
    arguments_object,
    arguments_text,
    count,
    function_tool,
    new_call_id,
    present,
    result_text,
    results_as_text,
    string,
)
from codeagent.models.providers import Settings


def encode(model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded:
    body = present(
        model=model,
        messages=[turn for message in request.messages for turn in _turns(message)],
        tools=[function_tool(tool) for tool in request.tools],
        format=schemas.native_schema(request, schemas.GRAMMAR),
        think=False if settings.reasoning_effort == "none" else settings.reasoning_effort,
        stream=streaming,
        truncate=False,  # Refuse a prompt that does not fit.
        shift=False,  # End a reply that fills the context, where the default is to forget part of the prompt.
        options=present(
            temperature=settings.temperature_for(request),
            num_predict=settings.max_tokens,
            num_ctx=settings.context_window,
            top_p=settings.top_p,
            seed=settings.seed,
            stop=settings.stop,
        ),
    )
    return Encoded("/api/chat", body)


def _turns(message: Message) -> Iterator[Json]:
    results, others = results_as_text(message)
    for each in results:
        yield {"role": "tool", "tool_call_id": each.call_id, "tool_name": each.name, "content": result_text(each)}
    if others:
        yield present(
            role="user" if message.role == "tool" else message.role,
            content="\n\n".join(part.text for part in others if isinstance(part, Text)),
            thinking="".join(part.text for part in others if isinstance(part, Reasoning)) or None,
            images=[part.base64 for part in others if isinstance(part, Image)],
            tool_calls=[
                {"id": call.id, "function": {"name": call.name, "arguments": arguments_object(call.arguments)}}
                for call in message.tool_calls
            ],
        )


class Decoder(ReplyDecoder):
    def feed(self, event: Json) -> Iterable[Delta]:
        message = event["message"]
        yield from self.gather(message.get("thinking"), reasoning=True)
        yield from self.gather(message.get("content"))
        for call in message.get("tool_calls") or ():
            name, arguments = string(call["function"]["name"]), arguments_text(call["function"].get("arguments"))
            self.calls.append(ToolCall(string(call.get("id") or new_call_id()), name, arguments))
        if event.get("done"):
            self.finish = "length" if event.get("done_reason") == "length" else "stop"
            self.usage = Usage(count(event, "prompt_eval_count"), count(event, "eval_count"))
