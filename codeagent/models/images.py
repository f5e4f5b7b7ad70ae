"""Models that draw and edit images: `get_image_model("provider:name")`. Compatible servers speak OpenAI's API."""

from __future__ import annotations

import base64
import json
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Image, Message
from codeagent.core.model import CallOptions, Finish, Model, ModelRequest
from codeagent.core.settings import checked_count
from codeagent.core.usage import NO_USAGE, Usage
from codeagent.models.base import ProviderModel
from codeagent.models.dialects import Json, count, gemini, present, string
from codeagent.models.endpoint import Endpoint, HttpRequest
from codeagent.models.prices import load_prices_meanwhile, price
from codeagent.models.providers import PROVIDERS
from codeagent.models.receiver import JsonReceiver
from codeagent.models.registry import get_model

Size = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ImageRequest:
    """A request for a new image, or for an edit of `images`. A `size` of None is left to the model."""

    prompt: str
    images: tuple[Image, ...] = ()
    size: Size | None = None


@dataclass(frozen=True, slots=True)
class Drawing:
    """An image file as `data`, or the `url` to fetch it from. With neither, `text` may say why."""

    data: bytes = field(default=b"", repr=False)
    url: str = field(default="", repr=False)
    text: str = ""
    finish: Finish = "stop"
    usage: Usage = NO_USAGE


class ImageModel(Model):
    """A model that only draws. It is a `Model` so that a run can give it retries and count its cost."""

    max_prompt_length = 4000

    @abstractmethod
    def draw(self, request: ImageRequest, options: CallOptions) -> Steps[Drawing]:
        """Make one attempt to draw, at the nearest size that the model offers."""

    def fetch(self, url: str, options: CallOptions) -> Steps[bytes]:
        """Make one attempt to download a drawing. Retrying this alone does not pay for a new image."""
        raise ConfigurationError(f"{self.id} gave a URL, so {type(self).__name__} must implement `fetch`.")

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ConfigurationError(f"{self.id} only draws. Pass it as image_model=, and a language model as model=.")

    complete = complete_async = stream = stream_async = _refuse


MOST_IMAGES_PER_EDIT = 16
_PROMPT_LIMITS = {"openai": 32_000, "google": 32_000, "compatible": ImageModel.max_prompt_length}
_GEMINI_RATIOS = ((1, 1), (2, 3), (3, 2), (3, 4), (4, 3), (4, 5), (5, 4), (9, 16), (16, 9), (21, 9))
# A drawing, and the parts of its usage that are priced as images, under genai-prices' names.
_Decoded = tuple[Drawing, dict[str, int]]


def get_image_model(spec: str | Model, *, max_prompt_length: int | None = None, **options: Any) -> ImageModel:
    """The image model that `spec` names, with the options of `get_model`. `max_prompt_length` is in characters."""
    if isinstance(spec, ImageModel) and max_prompt_length is None and not options:
        return spec
    model = get_model(spec, **options) if spec else None
    if not isinstance(model, ProviderModel) or model.provider not in _PROMPT_LIMITS:
        raise ConfigurationError(
            f'An image model cannot be made of {spec!r}. Name one as "openai:NAME", "google:NAME" or "compatible:NAME".'
        )
    if max_prompt_length is not None:
        checked_count("max_prompt_length", max_prompt_length, least=1)
    return RemoteImageModel(model, max_prompt_length or _PROMPT_LIMITS[model.provider])


class RemoteImageModel(ImageModel):
    """Calls the image API at the address, and with the key and policy, that `model` was given."""

    def __init__(self, model: ProviderModel, max_prompt_length: int) -> None:
        self.provider, self.name, self.settings = model.provider, model.name, model.settings
        self.policy, self.gate = model.policy, model.gate
        self.max_prompt_length = max_prompt_length
        self.image_limits = replace(model.image_limits, max_count=MOST_IMAGES_PER_EDIT)
        self._provider = PROVIDERS[model.provider]
        self._endpoint = Endpoint(self._provider, model.settings)

    def draw(self, request: ImageRequest, options: CallOptions) -> Steps[Drawing]:
        from codeagent.models.download import send

        if self.provider == "google":
            outgoing, read = self._gemini_request(request), _read_gemini
        else:
            outgoing, read = self._openai_request(request), _read_openai
        if self._provider.is_vendor:
            load_prices_meanwhile()
        drawing, image_tokens = yield from send(outgoing, JsonReceiver(self.id, outgoing, _Decoder(read)), options)
        return replace(drawing, usage=replace(drawing.usage, cost=self.cost(drawing.usage, **image_tokens)))

    def fetch(self, url: str, options: CallOptions) -> Steps[bytes]:
        from codeagent.models.download import download

        return download(url, self._endpoint.address(), self.settings.timeout, options)

    def cost(self, usage: Usage, **image_tokens: Any) -> float | None:
        return price(self.provider, self.name, usage, {}, **image_tokens) if self._provider.is_vendor else None

    def _openai_request(self, request: ImageRequest) -> HttpRequest:
        size = openai_size(request.size) if request.size and self.provider == "openai" else request.size
        fields = present(model=self.name, prompt=request.prompt, size=size and "{}x{}".format(*size))
        if not request.images:
            return self._endpoint.post_json("/images/generations", fields)
        import httpx2

        # An edit goes as a form: compatible servers take nothing else, and OpenAI stores edits that come as JSON.
        fields = present(**{**fields, **self.settings.extra_body})
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
        name = "image" if len(request.images) == 1 else "image[]"
        form = httpx2.Request("POST", "/", data=texts, files=[(name, _upload(image)) for image in request.images])
        return self._endpoint.post("/images/edits", form.read(), headers={"content-type": form.headers["content-type"]})

    def _gemini_request(self, request: ImageRequest) -> HttpRequest:
        asked = ModelRequest((Message.user(*request.images, request.prompt),))
        path, body, _ = gemini.encode(self.name, asked, self.settings, streaming=False)
        config = present(responseModalities=["IMAGE"], imageConfig=request.size and _gemini_size(*request.size))
        return self._endpoint.post_json(path, body | {"generationConfig": body.get("generationConfig", {}) | config})


def _upload(image: Image) -> tuple[str, bytes, str]:
    return image.media_type.replace("/", "."), base64.b64decode(image.base64), image.media_type


def openai_size(size: Size) -> Size:
    """The nearest size that OpenAI draws: sides in steps of 16 up to 3840, within 3:1, 655,360 to 8,294,400 pixels."""
    long, short = max(size), max(min(size), max(size) / 3)
    scale = min(max(1, math.sqrt(655_360 / (long * short))), 3840 / long)
    long, short = (math.ceil(round(side * scale) / 16) * 16 for side in (long, short))
    short = max(short, math.ceil(max(long / 3, 655_360 / long) / 16) * 16)
    if (scale := math.sqrt(8_294_400 / (long * short))) < 1:
        long, short = (int(side * scale / 16) * 16 for side in (long, short))
    return (long, short) if size[0] >= size[1] else (short, long)


def _gemini_size(width: int, height: int) -> Json:
    """The nearest ratio that every Gemini model takes. Only some take a size, so the default of 1K is not sent."""
    ratio = min(_GEMINI_RATIOS, key=lambda ratio: abs(math.log(ratio[0] / ratio[1] * height / width)))
    side = math.sqrt(width * height)
    return present(aspectRatio="{}:{}".format(*ratio), imageSize="4K" if side > 2200 else "2K" if side > 1100 else None)


class _Decoder:
    """Decodes a reply that is one JSON document."""

    def __init__(self, read: Callable[[Json], _Decoded]) -> None:
        self._read = read

    def feed(self, event: Json) -> Iterable[_Decoded]:
        self._decoded = self._read(event)
        return ()

    def end(self) -> _Decoded:
        return self._decoded


def _read_openai(document: Json) -> _Decoded:
    item, usage = document["data"][0], document.get("usage") or {}
    source = string(item.get("b64_json") or item["url"])
    spent = Usage(count(usage, "input_tokens"), count(usage, "output_tokens"))
    tokens = {
        f"{way}_image_tokens": count(usage.get(f"{way}_tokens_details"), "image_tokens") for way in ("input", "output")
    }
    if item.get("b64_json") or source.startswith("data:"):
        return Drawing(base64.b64decode(source.rpartition(",")[2]), usage=spent), tokens
    return Drawing(url=source, usage=spent), tokens


def _read_gemini(document: Json) -> _Decoded:
    decoder = gemini.Decoder("")
    list(decoder.feed(document))
    reply = decoder.end()
    images = [part for part in reply.message.parts if isinstance(part, Image)]
    data = base64.urlsafe_b64decode(images[-1].base64) if images else b""
    details = (document.get("usageMetadata") or {}).get("candidatesTokensDetails") or ()
    tokens = sum(count(each, "tokenCount") for each in details if each.get("modality") == "IMAGE")
    return Drawing(data, text=reply.text, finish=reply.finish, usage=reply.usage), {"output_image_tokens": tokens}
