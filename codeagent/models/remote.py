"""A model behind an HTTP API: a dialect joined to the transport."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, contextmanager
from importlib import import_module
from typing import cast

from codeagent.core.errors import ModelError
from codeagent.core.gate import CallPolicy
from codeagent.core.model import CallOptions, Delta, ModelRequest, Reply
from codeagent.core.usage import Usage
from codeagent.models.base import ProviderModel
from codeagent.models.dialects import Dialect
from codeagent.models.prices import load_prices_meanwhile, price
from codeagent.models.providers import Provider
from codeagent.models.receiver import JsonReceiver
from codeagent.models.service import HttpRequest, Service
from codeagent.models.settings import Settings

# Fields of Chat Completions that many servers lack, and the words in which they say so.
_DISPENSABLE = {
    "response_format": re.compile(r"response.format|json.schema|structured.output", re.IGNORECASE),
    "stream_options": re.compile(r"stream.options|include_usage", re.IGNORECASE),
}
_REFUSING = (400, 422, 500, 501)


class RemoteModel(ProviderModel):
    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        super().__init__(provider, name, settings, policy)
        self._has_prices = provider.is_vendor
        self._service = Service(provider, settings)
        self._refused_fields: set[str] = set()
        self._dialect = cast(Dialect, import_module(f"codeagent.models.dialects.{provider.dialect}"))

    def cost(self, usage: Usage) -> float | None:
        return price(self.provider, self.name, usage, self.settings.extra_body) if self._has_prices else None

    def complete(self, request: ModelRequest, options: CallOptions) -> Reply:
        *_, reply = self._exchange(request, options, streaming=False)
        return cast(Reply, reply)

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply:
        results = [result async for result in self._exchange_async(request, options, streaming=False)]
        return cast(Reply, results[-1])

    def stream(self, request: ModelRequest, options: CallOptions) -> Generator[Delta | Reply, None, None]:
        return self._exchange(request, options, streaming=True)

    def stream_async(self, request: ModelRequest, options: CallOptions) -> AsyncGenerator[Delta | Reply, None]:
        return self._exchange_async(request, options, streaming=True)

    def _exchange(
        self, request: ModelRequest, options: CallOptions, streaming: bool
    ) -> Generator[Delta | Reply, None, None]:
        from codeagent.models.transport import exchange

        while True:
            with self._attempt(request, streaming) as (outgoing, receiver):
                yield from exchange(outgoing, receiver, options)
                return

    async def _exchange_async(
        self, request: ModelRequest, options: CallOptions, streaming: bool
    ) -> AsyncGenerator[Delta | Reply, None]:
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
        """If the server refuses a field that a request can do without, this forgets the error and the field."""
        path, whole_body, headers = self._dialect.encode(self.name, request, self.settings, streaming)
        body = {name: value for name, value in whole_body.items() if name not in self._refused_fields}
        outgoing = self._service.post_json(path, body, headers=headers, streaming=streaming)
        if self._has_prices:
            load_prices_meanwhile()
        receiver: JsonReceiver[Delta | Reply] = JsonReceiver(self.id, outgoing, self._dialect.Decoder(self.name))
        try:
            yield outgoing, receiver
        except ModelError as error:
            named = {name for name, words in _DISPENSABLE.items() if name in body and words.search(error.message)}
            if not named or receiver.status not in _REFUSING:
                raise
            self._refused_fields |= named
