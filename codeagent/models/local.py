"""A model in this process, run by mistralrs."""

from __future__ import annotations

import json
from collections.abc import Generator
from contextlib import closing
from typing import Any

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, ModelError
from codeagent.core.messages import Image
from codeagent.core.model import Delta, ModelRequest, Reply
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.models import schemas
from codeagent.models.dialects import Json, chat, function_tool, present
from codeagent.models.engine import Engine, load_engine
from codeagent.models.failures import ReportedFailure
from codeagent.models.threaded import ThreadedModel

DEFAULT_MAX_TOKENS = 1024


class LocalModel(ThreadedModel):
    def load(self) -> None:
        """Download and load the weights now, so that the first run does not spend its time limit on that."""
        load_engine(self.name)

    def cost(self, usage: Usage) -> float:
        return 0.0

    def generate(
        self, request: ModelRequest, streaming: bool, stop: CancelSignal
    ) -> Generator[Delta | Reply, None, None]:
        if any(isinstance(part, Image) for message in request.messages for part in message.parts):
            raise InputError(f"{self.id} reads text only. For images, use a vision model on Ollama or at a vendor.")
        engine = load_engine(self.name)
        if request.tools and "tools" not in engine.chat_template:
            raise ConfigurationError(f"{self.id} would never see the tools: its chat template has no place for them.")
        if stop.is_set():
            return
        decoder = chat.Decoder(self.name)
        try:
            with closing(self._events(engine, request)) as events:
                for event in events:
                    yield from decoder.feed(event)
                    if stop.is_set():
                        return
            reply = decoder.end()
        except (ValueError, ReportedFailure) as error:
            raise self._failure(str(error), engine) from None
        yield reply

    def _events(self, engine: Engine, request: ModelRequest) -> Generator[Json, None, None]:
        """The engine stops generating when its stream is dropped, so no traceback may keep that alive."""
        chunks = engine.runner.send_chat_completion_request(self._engine_request(engine, request))
        try:
            for chunk in chunks:
                yield _as_event(chunk)
        finally:
            del chunks

    def _engine_request(self, engine: Engine, request: ModelRequest) -> Any:
        import mistralrs

        settings = self.settings
        schema = schemas.native_schema(request, schemas.GRAMMAR)
        fields = present(
            model="default",
            messages=[_plain_turn(turn, engine) for turn in chat.encode_messages(request)],
            stream=True,
            max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
            temperature=settings.temperature_for(request) or 0.0,  # The engine's own 1.0 makes small models babble.
            top_p=settings.top_p,
            stop_seqs=settings.stop,
            reasoning_effort=settings.reasoning_effort,
            grammar=schema and json.dumps(schema),
            grammar_type=schema and "json_schema",
            tool_schemas=[json.dumps(function_tool(tool)) for tool in request.tools],
            tool_choice=mistralrs.ToolChoice.Auto if request.tools else None,
        )
        return mistralrs.ChatCompletionRequest(**fields)

    def _failure(self, reason: str, engine: Engine) -> ModelError:
        if "sequence length is greater" in reason:
            return ModelError(
                f"The prompt is longer than the {engine.runner.max_sequence_length():,} tokens that {self.id} can "
                "read. Shorten the input, or use a model with a larger context.",
                code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED,
            )
        return ModelError(f"{self.id} failed: {clip(reason, 600)}", code=ErrorCode.LLM_BAD_REQUEST)


def _plain_turn(turn: Json, engine: Engine) -> dict[str, str]:
    """The engine gives the template only a role and a text, so earlier calls are written into the text."""
    form = "<tool_call>\n{}\n</tool_call>" if "<tool_call>" in engine.chat_template else "{}"
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [form.format(f'{{"name": "{each["name"]}", "arguments": {each["arguments"]}}}') for each in functions]
    text = "\n".join(filter(None, [turn["content"], *calls]))
    return {"role": turn["role"], "content": text.encode(errors="replace").decode()}  # No halves of surrogate pairs.


def _as_event(chunk: Any) -> Json:
    """The engine's chunk, as a Chat Completions server would send it."""
    choice, usage = chunk.choices[0], chunk.usage
    delta = {
        "content": choice.delta.content,
        "reasoning_content": choice.delta.reasoning_content,
        "tool_calls": [
            {"id": call.id, "function": {"name": call.function.name, "arguments": call.function.arguments}}
            for call in choice.delta.tool_calls or ()
        ],
    }
    counts = usage and {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": getattr(usage.prompt_tokens_details, "cached_tokens", 0)},
    }
    return {"choices": [{"delta": delta, "finish_reason": choice.finish_reason}], "usage": counts}
