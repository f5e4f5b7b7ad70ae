"""A model behind an HTTP API: a dialect joined to the transport."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from importlib import import_module
from typing import cast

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


class RemoteModel(ProviderModel):
    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        super().__init__(provider, name, settings, policy)
        self._has_prices = provider.is_vendor
        self._service = Service(provider, settings)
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

        return exchange(*self._prepare(request, streaming), options)

    def _exchange_async(
        self, request: ModelRequest, options: CallOptions, streaming: bool
    ) -> AsyncGenerator[Delta | Reply, None]:
        from codeagent.models.transport import exchange_async

        return exchange_async(*self._prepare(request, streaming), options)

    def _prepare(self, request: ModelRequest, streaming: bool) -> tuple[HttpRequest, JsonReceiver[Delta | Reply]]:
        path, body, headers = self._dialect.encode(self.name, request, self.settings, streaming)
        outgoing = self._service.post_json(path, body, headers=headers, streaming=streaming)
        if self._has_prices:
            load_prices_meanwhile()
        return outgoing, JsonReceiver(self.id, outgoing, self._dialect.Decoder(self.name))
