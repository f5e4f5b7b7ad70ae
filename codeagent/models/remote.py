"""A model behind an HTTP API: a dialect joined to the transport."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from importlib import import_module

from codeagent.core.errors import ModelError
from codeagent.core.gate import CallPolicy
from codeagent.core.model import CallOptions, Delta, ModelRequest, Reply
from codeagent.core.usage import Usage
from codeagent.models.adjustments import Lessons, Negotiation
from codeagent.models.base import AsyncItems, Items, ProviderModel
from codeagent.models.drafts import Draft
from codeagent.models.endpoint import Endpoint, HttpRequest
from codeagent.models.prices import load_prices_meanwhile, price
from codeagent.models.providers import Provider, Settings
from codeagent.models.receiver import JsonReceiver


class RemoteModel(ProviderModel):
    def __init__(self, provider: Provider, name: str, settings: Settings, policy: CallPolicy) -> None:
        super().__init__(provider, name, settings, policy)
        self._endpoint = Endpoint(provider, settings)
        self._lessons: Lessons = {}
        self._dialect = import_module(f"codeagent.models.dialects.{provider.dialect}")

    def cost(self, usage: Usage) -> float | None:
        return price(self.provider, self.name, usage, self.settings.extra_body) if self._provider.is_vendor else None

    def _items(self, request: ModelRequest, options: CallOptions, streaming: bool) -> Items:
        from codeagent.models.transport import exchange

        negotiation = self._negotiation(request, streaming)
        while True:
            with self._attempt(negotiation, streaming) as (outgoing, receiver):
                yield from exchange(outgoing, receiver, options)
                return

    async def _items_async(self, request: ModelRequest, options: CallOptions, streaming: bool) -> AsyncItems:
        from codeagent.models.transport import exchange_async

        negotiation = self._negotiation(request, streaming)
        while True:
            with self._attempt(negotiation, streaming) as (outgoing, receiver):
                async with aclosing(exchange_async(outgoing, receiver, options)) as results:
                    async for result in results:
                        yield result
                return

    def _negotiation(self, request: ModelRequest, streaming: bool) -> Negotiation:
        encode = partial(self._dialect.encode, self.name, streaming=streaming)
        return Negotiation(self.id, self._lessons, Draft(request, self.settings), encode)

    @contextmanager
    def _attempt(
        self, negotiation: Negotiation, streaming: bool
    ) -> Iterator[tuple[HttpRequest, JsonReceiver[Delta | Reply]]]:
        """Suppresses a refusal that the negotiation has an answer to."""
        path, body, headers = negotiation.encoded
        outgoing = self._endpoint.post_json(path, body, headers=headers, streaming=streaming)
        if self._provider.is_vendor:
            load_prices_meanwhile()
        receiver: JsonReceiver[Delta | Reply] = JsonReceiver(self.id, outgoing, self._dialect.Decoder(self.name))
        try:
            yield outgoing, receiver
        except ModelError as error:
            if not negotiation.adjust(receiver.status, error.code, receiver.complaint):
                raise
            if receiver.has_delivered:  # Only a retry of the whole call can take back what was streamed.
                negotiation.remember()
                raise
        except GeneratorExit:  # The reader has left, with the reply or some of it.
            negotiation.remember()
            raise
        else:
            negotiation.remember()
