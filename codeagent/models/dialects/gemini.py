"""Google's generateContent API."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from urllib.parse import quote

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
    new_call_id,
    present,
    string,
    system_text,
)
from codeagent.models.providers import Settings
from codeagent.models.receiver import ReportedFailure

_DIALECT = "gemini"
_FOREIGN_CALL = {"thoughtSignature": "skip_thought_signature_validator"}  # For a call that another model made.
_FILTERS = "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII ESCALATION PUP_LIMITED_DISABLED MODEL_ARMOR"
_FINISHES: dict[str, Finish] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_FILTERS.split(), "filtered"),
}


def encode(model: str, request: ModelRequest, settings: Settings, streaming: bool) -> Encoded:
    system, schema = system_text(request), schemas.native_schema(request, schemas.GEMINI)
    # Results are matched to calls by order and name, and by id only where the API gave the call one.
    calls = (call for message in request.messages for call in message.tool_calls)
    ids = {call.id: call.id for call in calls if (native(call, _DIALECT) or {}).get("hasId")}
    turns = alternating_turns(request, partial(_encode_part, ids), partial(_encode_result, ids))
    declarations = [declaration(tool, "parametersJsonSchema") for tool in request.tools]
    body = present(
        systemInstruction=system and {"parts": [{"text": system}]},
        contents=[{"role": "model" if role == "assistant" else role, "parts": parts} for role, parts in turns],
        tools=declarations and [{"functionDeclarations": declarations}],
        generationConfig=present(
            temperature=settings.temperature_for(request),
            maxOutputTokens=settings.max_tokens,
            topP=settings.top_p,
            seed=settings.seed,
            stopSequences=settings.stop,
            thinkingConfig=_thinking(settings.reasoning_effort),
            responseMimeType=schema and "application/json",
            responseJsonSchema=schema,
        ),
    )
    method = "streamGenerateContent?alt=sse" if streaming else "generateContent"
    version = "v1beta" if model.endswith("-latest") else "v1"
    return Encoded(f"/{version}/models/{quote(model.removeprefix('models/'), safe='')}:{method}", body)


def _thinking(effort: str | None) -> Json | None:
    if effort == "none":
        return {"thinkingBudget": 0}
    return {"thinkingLevel": effort.upper(), "includeThoughts": True} if effort else None


def _encode_part(ids: dict[str, str], part: Part) -> Json | None:
    kept = native(part, _DIALECT)
    signed = present(thoughtSignature=kept and kept.get("thoughtSignature"))
    match part:
        case Text():
            return {"text": part.text, **signed} if part.text or signed else None
        case Reasoning():
            return {"text": part.text, "thought": True, **signed} if signed else None
        case Image() | Pdf():
            return {"inlineData": {"mimeType": part.media_type, "data": part.base64}, **signed}
        case ToolCall():
            call = present(id=ids.get(part.id), name=part.name) | {"args": arguments_object(part.arguments)}
            return {"functionCall": call, **(_FOREIGN_CALL if kept is None else signed)}
    return None


def _encode_result(ids: dict[str, str], result: ToolResult, images: list[Image]) -> Json:
    response = {"error" if result.is_error else "output": result.content}
    parts = [_encode_part(ids, image) for image in images]
    return {"functionResponse": present(id=ids.get(result.call_id), name=result.name, response=response, parts=parts)}


class Decoder(ReplyDecoder):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._parts: list[Json] = []

    def feed(self, event: Json) -> Iterable[Delta]:
        self.model = event.get("modelVersion") or self.model
        if usage := event.get("usageMetadata"):
            self.usage = _usage(usage)
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.finish = "filtered"
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._add(part)
                if text := part.get("text"):
                    yield Delta(string(text), reasoning=bool(part.get("thought")))
            if reason := candidate.get("finishReason"):
                self.finish = _finish(reason, candidate.get("finishMessage", ""))

    def _add(self, part: Json) -> None:
        """Add a part. A piece of text joins the text before it, unless that already has its signature."""
        last = self._parts[-1] if self._parts else {}
        continues = "text" in last and "thoughtSignature" not in last and last.get("thought") == part.get("thought")
        if "text" not in part:
            self._parts.append(part)
        elif continues:
            last["text"].append(part["text"])
            last |= present(thoughtSignature=part.get("thoughtSignature"))
        elif part["text"] or part.get("thoughtSignature"):
            self._parts.append(part | {"text": [part["text"]]})

    def parts(self) -> Iterable[Part]:
        for part in self._parts:
            kept = present(thoughtSignature=part.get("thoughtSignature"))
            replay = {_DIALECT: kept} if kept else None
            if call := part.get("functionCall"):
                replay = {_DIALECT: kept | {"hasId": bool(call.get("id"))}}
                call_id = string(call.get("id") or new_call_id())
                yield ToolCall(call_id, string(call["name"]), arguments_text(call.get("args")), replay)
            elif "text" in part:
                yield (Reasoning if part.get("thought") else Text)("".join(part["text"]), replay)
            elif (blob := part.get("inlineData")) and blob["mimeType"].startswith("image/") and not part.get("thought"):
                yield Image(string(blob["data"]), blob["mimeType"], replay)


def _finish(reason: str, message: str) -> Finish:
    if finish := _FINISHES.get(reason.removeprefix("IMAGE_")):
        return finish
    status = "INVALID_ARGUMENT" if reason == "MISSING_THOUGHT_SIGNATURE" else None
    raise ReportedFailure({"message": f"The reply was abandoned ({reason}). {message}", "status": status})


def _usage(usage: Json) -> Usage:
    thoughts = count(usage, "thoughtsTokenCount")
    return Usage(
        input_tokens=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        output_tokens=count(usage, "candidatesTokenCount") + thoughts,
        cached_tokens=count(usage, "cachedContentTokenCount"),
        reasoning_tokens=thoughts,
    )
