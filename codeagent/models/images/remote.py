"""An image model behind an HTTP API."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.model import CallOptions, Model
from codeagent.core.usage import Usage
from codeagent.models.base import ProviderModel
from codeagent.models.images import dialects
from codeagent.models.images.model import Drawing, ImageModel, ImageRequest
from codeagent.models.prices import load_prices_meanwhile, price
from codeagent.models.providers import PROVIDERS
from codeagent.models.receiver import Decoder, JsonReceiver
from codeagent.models.registry import get_model
from codeagent.models.service import HttpRequest, Service

MOST_IMAGES_PER_EDIT = 16
_PROMPT_LIMITS = {"openai": 32_000, "google": 32_000, "compatible": ImageModel.max_prompt_length}


def get_image_model(spec: str | Model, *, max_prompt_length: int | None = None, **options: Any) -> ImageModel:
    """The image model that `spec` names, with the options of `get_model`. `max_prompt_length` is in characters."""
    if isinstance(spec, ImageModel) and max_prompt_length is None and not options:
        return spec
    model = get_model(spec, **options) if spec else None
    if not isinstance(model, ProviderModel) or model.provider not in _PROMPT_LIMITS:
        raise ConfigurationError(
            f'An image model cannot be made of {spec!r}. Name one as "openai:NAME", "google:NAME" or "compatible:NAME".'
        )
    if max_prompt_length is not None and (type(max_prompt_length) is not int or max_prompt_length < 1):
        raise ConfigurationError(f"max_prompt_length must be a positive whole number, not {max_prompt_length!r}.")
    return RemoteImageModel(model, max_prompt_length or _PROMPT_LIMITS[model.provider])


class RemoteImageModel(ImageModel):
    """Calls the image API at the address, and with the key and policy, that `model` was given."""

    def __init__(self, model: ProviderModel, max_prompt_length: int) -> None:
        self.provider, self.name, self.settings = model.provider, model.name, model.settings
        self.policy, self.gate = model.policy, model.gate
        self.max_prompt_length = max_prompt_length
        self.image_limits = replace(model.image_limits, max_count=MOST_IMAGES_PER_EDIT)
        self._has_prices = PROVIDERS[model.provider].is_vendor
        self._service = Service(PROVIDERS[model.provider], model.settings)

    def draw(self, request: ImageRequest, options: CallOptions) -> Steps[Drawing]:
        from codeagent.models.images.download import send

        outgoing, decoder = self._prepare(request)
        if self._has_prices:
            load_prices_meanwhile()
        drawing, image_tokens = yield from send(outgoing, JsonReceiver(self.id, outgoing, decoder), options)
        return replace(drawing, usage=replace(drawing.usage, cost=self.cost(drawing.usage, **image_tokens)))

    def fetch(self, url: str, options: CallOptions) -> Steps[bytes]:
        from codeagent.models.images.download import download

        return download(url, self._service.address(), self.settings.timeout, options)

    def cost(self, usage: Usage, **image_tokens: Any) -> float | None:
        return price(self.provider, self.name, usage, {}, **image_tokens) if self._has_prices else None

    def _prepare(self, request: ImageRequest) -> tuple[HttpRequest, Decoder[dialects.Decoded]]:
        if self.provider == "google":
            outgoing = dialects.gemini_request(self._service, self.name, request, self.settings)
            return outgoing, dialects.GeminiDecoder(self.name)
        if self.provider == "openai" and request.size:
            request = replace(request, size=dialects.openai_size(request.size))
        return dialects.openai_request(self._service, self.name, request, self.settings), dialects.OpenAIDecoder()
