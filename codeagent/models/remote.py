"""A model behind an HTTP API: a dialect joined to the transport."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from importlib import import_module

from codeagent.core.errors import ModelError
from codeagent.core.gate import CallPolicy
from codeagent.core.model import CallOptions, Delta, ModelRequest, Reply
from codeagent.core.usage import Usage
from codeagent.models.base import AsyncItems, Items, ProviderModel
from codeagent.models.endpoint import Endpoint, HttpRequest
from codeagent.models.prices import load_prices_meanwhile, price
from codeagent.models.providers import Provider, Settings
from codeagent.models.receiver import JsonReceiver

# Fields of Chat Completions that many servers lack, each with the words by which an error names it.
_OPTIONAL_FIELDS = {
    "response_format": re.compile(r"response.format|json.schema|structured.output", re.IGNORECASE),
    "stream_options": re.compile(r"stream.options|include_usage", re.IGNORECASE),
}
_REFUSAL_STATUSES = (400, 422, 500, 501)


class RemoteModel(ProviderModel):
    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        super().__init__(provider, name, settings, policy)
        self._endpoint = Endpoint(provider, settings)
        self._refused_fields: set[str] = set()
        self._dialect = import_module(f"codeagent.models.dialects.{provider.dialect}")

    def cost(self, usage: Usage) -> float | None:
        return price(self.provider, self.name, usage, self.settings.extra_body) if self._provider.is_vendor else None

    def _items(self, request: ModelRequest, options: CallOptions, streaming: bool) -> Items:
        from codeagent.models.transport import exchange

        while True:
            with self._attempt(request, streaming) as (outgoing, receiver):
                yield from exchange(outgoing, receiver, options)
                return

    async def _items_async(self, request: ModelRequest, options: CallOptions, streaming: bool) -> AsyncItems:
        from codeagent.models.transport import exchange_async

        while True:
            with self._attempt(request, streaming) as (outgoing, receiver):
                async with aclosing(exchange_async(outgoing, receiver, options)) as results:
                    async for result in results:
                        yield result
                return

    @contextmanager
    def _attempt(
        self, request: ModelRequest, streaming: bool
    ) -> Iterator[tuple[HttpRequest, JsonReceiver[Delta | Reply]]]:
        """If the server refuses an optional field, suppress the error and leave that field out from then on."""
        path, whole_body, headers = self._dialect.encode(self.name, request, self.settings, streaming)
        body = {name: value for name, value in whole_body.items() if name not in self._refused_fields}
        outgoing = self._endpoint.post_json(path, body, headers=headers, streaming=streaming)
        if self._provider.is_vendor:
            load_prices_meanwhile()
        receiver: JsonReceiver[Delta | Reply] = JsonReceiver(self.id, outgoing, self._dialect.Decoder(self.name))
        try:
            yield outgoing, receiver
        except ModelError as error:
            named = {name for name, words in _OPTIONAL_FIELDS.items() if name in body and words.search(error.message)}
            if not named or receiver.status not in _REFUSAL_STATUSES:
                raise
            self._refused_fields |= named
