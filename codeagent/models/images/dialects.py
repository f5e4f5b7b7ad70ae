"""The image APIs of OpenAI and Google, with no I/O. Compatible servers speak OpenAI's."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from codeagent.core.messages import Image, Message
from codeagent.core.model import ModelRequest
from codeagent.core.usage import Usage
from codeagent.models.dialects import Json, count, gemini, present, string
from codeagent.models.images.model import Drawing, ImageRequest, Size
from codeagent.models.service import HttpRequest, Service
from codeagent.models.settings import Settings

_GEMINI_RATIOS = ((1, 1), (2, 3), (3, 2), (3, 4), (4, 3), (4, 5), (5, 4), (9, 16), (16, 9), (21, 9))


class Decoded(NamedTuple):
    """`image_tokens` are the parts of the usage that are priced as images, under genai-prices' names."""

    drawing: Drawing
    image_tokens: dict[str, int]


def openai_request(service: Service, model: str, request: ImageRequest, settings: Settings) -> HttpRequest:
    fields = present(model=model, prompt=request.prompt, size=request.size and "{}x{}".format(*request.size))
    if not request.images:
        return service.post_json("/images/generations", fields)
    import httpx2

    # Uploads, since compatible servers take nothing else, and OpenAI keeps edits that come as JSON.
    fields = present(**{**fields, **settings.extra_body})
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    name = "image" if len(request.images) == 1 else "image[]"
    form = httpx2.Request("POST", "/", data=texts, files=[(name, _upload(image)) for image in request.images])
    return service.post("/images/edits", form.read(), headers={"content-type": form.headers["content-type"]})


def _upload(image: Image) -> tuple[str, bytes, str]:
    return image.media_type.replace("/", "."), base64.b64decode(image.base64), image.media_type


def openai_size(size: Size) -> Size:
    """The nearest that OpenAI draws: edges in 16s up to 3840, within 3:1, and 655,360 to 8,294,400 pixels."""
    long, short = max(size), max(min(size), max(size) / 3)
    scale = min(max(1, math.sqrt(655_360 / (long * short))), 3840 / long)
    long, short = (math.ceil(round(side * scale) / 16) * 16 for side in (long, short))
    short = max(short, math.ceil(max(long / 3, 655_360 / long) / 16) * 16)
    if (scale := math.sqrt(8_294_400 / (long * short))) < 1:
        long, short = (int(side * scale / 16) * 16 for side in (long, short))
    return (long, short) if size[0] >= size[1] else (short, long)


class OpenAIDecoder:
    def feed(self, event: Json) -> Iterable[Decoded]:
        item, usage = event["data"][0], event.get("usage") or {}
        source = string(item.get("b64_json") or item["url"])
        spent = Usage(count(usage, "input_tokens"), count(usage, "output_tokens"))
        if item.get("b64_json") or source.startswith("data:"):
            drawing = Drawing(base64.b64decode(source.rpartition(",")[2]), usage=spent)
        else:
            drawing = Drawing(url=source, usage=spent)
        tokens = {
            f"{way}_image_tokens": count(usage.get(f"{way}_tokens_details"), "image_tokens")
            for way in ("input", "output")
        }
        self._decoded = Decoded(drawing, tokens)
        return ()

    def end(self) -> Decoded:
        return self._decoded


def gemini_request(service: Service, model: str, request: ImageRequest, settings: Settings) -> HttpRequest:
    asked = ModelRequest((Message.user(*request.images, request.prompt),))
    path, body, _ = gemini.encode(model, asked, settings, streaming=False)
    config = present(responseModalities=["IMAGE"], imageConfig=request.size and _gemini_config(*request.size))
    return service.post_json(path, body | {"generationConfig": body.get("generationConfig", {}) | config})


def _gemini_config(width: int, height: int) -> Json:
    """Only some models take a size in pixels, or any size at all. Every one takes these ratios, and draws at 1K."""
    ratio = min(_GEMINI_RATIOS, key=lambda ratio: abs(math.log(ratio[0] / ratio[1] * height / width)))
    side = math.sqrt(width * height)
    return present(aspectRatio="{}:{}".format(*ratio), imageSize="4K" if side > 2200 else "2K" if side > 1100 else None)


class GeminiDecoder:
    def __init__(self, model: str) -> None:
        self._reply = gemini.Decoder(model)
        self._image_tokens = 0

    def feed(self, event: Json) -> Iterable[Decoded]:
        list(self._reply.feed(event))
        details = (event.get("usageMetadata") or {}).get("candidatesTokensDetails") or ()
        self._image_tokens = sum(count(each, "tokenCount") for each in details if each.get("modality") == "IMAGE")
        return ()

    def end(self) -> Decoded:
        reply = self._reply.end()
        drawing = Drawing(text=reply.text, finish=reply.finish, usage=reply.usage)
        if images := [part for part in reply.message.parts if isinstance(part, Image)]:
            drawing = replace(drawing, data=base64.urlsafe_b64decode(images[-1].base64))
        return Decoded(drawing, {"output_image_tokens": self._image_tokens})
