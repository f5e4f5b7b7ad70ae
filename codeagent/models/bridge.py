"""Any other vendor that instructor has a client for: "instructor:vendor/name"."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from codeagent.core.background import on_background_loop
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, ModelError
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.usage import Usage
from codeagent.models.adjustments import Lessons, Negotiation
from codeagent.models.base import Deliver, ThreadedModel
from codeagent.models.dialects import Json, chat, present
from codeagent.models.drafts import Draft
from codeagent.models.endpoint import safe_excerpt
from codeagent.models.prices import price
from codeagent.models.receiver import classify, complaint_in, failure

# These vendors' clients do not speak Chat Completions, as instructor's other clients do.
_TEXT_ONLY_VENDORS = ("anthropic", "bedrock", "cohere", "gemini", "generative-ai", "google", "vertexai", "xai")
_PRICE_TABLES = {"azure_openai": "azure", "bedrock": "aws", "vertexai": "google", "xai": "x-ai"}


class InstructorModel(ThreadedModel):
    _client: tuple[int, Any] | None = None

    @cached_property
    def _lessons(self) -> Lessons:
        return {}

    @property
    def _vendor(self) -> str:
        return self.name.partition("/")[0]

    def cost(self, usage: Usage) -> float | None:
        if self._vendor == "ollama":
            return None
        table = _PRICE_TABLES.get(self._vendor, self._vendor)
        return price(table, self.name.partition("/")[2], usage, self.settings.extra_body)

    def generate(self, request: ModelRequest, streaming: bool, stop: CancelSignal, deliver: Deliver) -> Reply:
        """The async client runs on the background loop, because only a task can be stopped in mid-request."""
        client = self._connect()
        streaming = streaming and self._vendor not in _TEXT_ONLY_VENDORS and self._vendor != "mistral"
        # Vendors differ too much in their schema modes, so the prompt alone describes the output.
        draft = Draft(replace(request, output=None), self.settings)
        negotiation = Negotiation(self.id, self._lessons, draft, partial(chat.encode, self.name, streaming=streaming))
        while True:
            task = on_background_loop(lambda: self._call(client, dict(negotiation.encoded.body), streaming, deliver))
            try:
                with stop.calling(task.cancel):
                    reply = task.result()
            except Exception as error:
                cause = _cause(error)
                failed, status = self._failure(cause), getattr(cause, "status_code", 0)
                if status == 200 or not negotiation.adjust(status, failed.code, complaint_in(_body(cause))):
                    raise failed from None
            else:
                negotiation.remember()
                return reply

    def _connect(self) -> Any:
        if self._client is None or self._client[0] != os.getpid():
            import instructor

            settings = self.settings
            # With no key given, the SDK would send the vendor's key from the environment to the other address.
            key = settings.api_key or ("none" if settings.base_url else None)
            try:
                options = present(api_key=key, base_url=settings.base_url)
                client: Any = instructor.from_provider(self.name, async_client=True, **options)
            except Exception as error:
                raise ConfigurationError(f"{self.id} cannot be used: {self._excerpt(error)}") from None
            for name, value in (("max_retries", 0), ("timeout", settings.timeout)):
                if hasattr(client.client, name):
                    setattr(client.client, name, value)
            self._client = os.getpid(), client
        return self._client[1]

    async def _call(self, client: Any, body: Json, streaming: bool, deliver: Deliver) -> Reply:
        del body["model"]
        body |= present(extra_body=dict(self.settings.extra_body))
        decoder = chat.Decoder(self.name)
        if self._vendor in _TEXT_ONLY_VENDORS:
            decoder.feed_to(deliver, await self._call_for_text(client, body))
        elif streaming:
            async with await client.create(response_model=None, **body) as chunks:
                async for chunk in chunks:
                    decoder.feed_to(deliver, chunk.model_dump())
        else:
            decoder.feed_to(deliver, (await client.create(response_model=None, **body)).model_dump())
        return decoder.end()

    async def _call_for_text(self, client: Any, body: Json) -> Json:
        """Instructor reads these vendors' replies only into a pydantic model, so ask for one that holds the text."""
        from instructor.core import IncompleteOutputException
        from pydantic import create_model

        if "tools" in body:
            raise ConfigurationError(f"{self.id} cannot call tools. Use the vendor's own provider, or `compatible`.")
        holder = create_model("Reply", text=str, __doc__="Your whole reply, exactly as you would otherwise write it.")
        try:
            reply, raw = await client.create_with_completion(response_model=holder, max_retries=0, **body)
            text, finish = reply.text, "stop"
        except IncompleteOutputException as cut_off:
            text, finish, raw = "", "length", cut_off.last_completion
        return {"choices": [{"message": {"content": text}, "finish_reason": finish}], "usage": _token_counts(raw)}

    def _failure(self, error: BaseException) -> AgentError:
        if isinstance(error, AgentError):
            return error
        message = f"{self.id} failed: {self._excerpt(error)}"
        if isinstance(error, TypeError):
            return ConfigurationError(message)
        if "Timeout" in type(error).__name__:  # The SDKs' timeout errors share no base class.
            return ModelError(message, code=ErrorCode.LLM_TIMEOUT, retryable=True)
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        headers = getattr(getattr(error, "response", None), "headers", None) or {}
        body = f"{error} {_body(error)}"
        return failure(message, classify(status if isinstance(status, int) else 200, body), headers, body)

    def _excerpt(self, error: BaseException) -> str:
        keys = [value.strip() for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
        return safe_excerpt(str(error) or type(error).__name__, [*keys, (self.settings.api_key or "").strip()], 600)


def _cause(error: BaseException) -> BaseException:
    """The SDK's own error, which instructor wraps."""
    while not isinstance(error, AgentError) and not hasattr(error, "status_code") and error.__cause__:
        error = error.__cause__
    return error


def _body(error: BaseException) -> str:
    """An SDK's message may lack the server's error code, which the body has."""
    return json.dumps(body, default=str) if (body := getattr(error, "body", None)) else str(error)


def _token_counts(raw: Any) -> Json:
    usage = getattr(raw, "usage", None) or getattr(raw, "usage_metadata", None)
    usage = getattr(usage, "tokens", usage)
    if isinstance(raw, dict):
        usage = SimpleNamespace(**raw.get("usage", {}))

    def total(*names: str) -> int:
        return sum(int(getattr(usage, name, 0) or 0) for name in names)

    return {
        "prompt_tokens": total("input_tokens", "inputTokens", "prompt_tokens", "prompt_token_count"),
        "completion_tokens": total(
            "output_tokens", "outputTokens", "completion_tokens", "candidates_token_count", "thoughts_token_count"
        ),
    }
