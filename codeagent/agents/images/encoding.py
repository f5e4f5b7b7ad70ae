"""From a caller's image, or a figure that code drew, to the `Image` part that a model is sent."""

from __future__ import annotations

import base64
import io
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.messages import Image, Message, Part, Text
from codeagent.core.model import Model
from codeagent.core.text import clip
from codeagent.models import DEFAULT_IMAGE_LIMITS, ImageLimits

if TYPE_CHECKING:
    import PIL.Image
    from typing_extensions import Buffer

ImageSource: TypeAlias = "PIL.Image.Image | bytes | Path"

BYTES_PER_REQUEST = 15_000_000  # As base64 this is 20 MB, which every vendor takes.
MOST_FIGURES_PER_STEP = 4
MOST_FIGURES_PER_CONVERSATION = 12
MOST_FIGURE_PIXELS = 16_000_000


def is_pil_image(value: object) -> TypeGuard[PIL.Image.Image]:
    """This does not import Pillow: no value can be a PIL image before Pillow is imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def image_parts(messages: Sequence[Message]) -> list[Image]:
    return [part for message in messages for part in message.parts if isinstance(part, Image)]


def strictest_limits(models: Iterable[object]) -> ImageLimits:
    """The limits that satisfy all of these models."""
    each = [astuple(getattr(model, "image_limits", DEFAULT_IMAGE_LIMITS)) for model in models]
    return ImageLimits(*map(min, zip(*each, strict=True)))


def encode_images(sources: Sequence[ImageSource], limits: ImageLimits) -> list[Image]:
    """Encode the images of one request, each within an equal share of the request's size limit."""
    if len(sources) > limits.max_count:
        raise InputError(
            f"The model takes {limits.max_count} images at most, not {len(sources)}. Send fewer at a time."
        )
    share = replace(limits, max_bytes=min(limits.max_bytes, BYTES_PER_REQUEST // max(len(sources), 1)))
    return [encode_image(source, share) for source in sources]


def encode_image(source: ImageSource, limits: ImageLimits = DEFAULT_IMAGE_LIMITS) -> Image:
    """PNG if that fits the limits, else JPEG, shrunk until it does. Raises `InputError` for what cannot be read."""
    from codeagent.agents.images.pixels import as_shown, shrunk

    image = as_shown(source, limits.max_side)
    # On photos, run-length coding is as small as the default and twice as fast.
    if part := _saved(image, limits.max_bytes, "png", compress_type=zlib.Z_RLE):
        return part
    while not (part := _saved(image, limits.max_bytes, "jpeg", quality=90)):
        if max(image.size) == 1:
            raise InputError(f"No image fits in the model's limit of {limits.max_bytes} bytes.")
        image = shrunk(image, max(image.size) * 3 // 4)
    return part


def _saved(image: PIL.Image.Image, most_bytes: int, format: str, **options: Any) -> Image | None:
    try:
        image.save(file := _CappedFile(most_bytes), format, **options)
    except _Full:
        return None
    return Image(base64.b64encode(file.getbuffer()).decode(), f"image/{format}")


class _Full(Exception):
    pass


class _CappedFile(io.BytesIO):
    """Stops an encoder as soon as its output is too large."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Buffer, /) -> int:
        count = super().write(data)
        if self.tell() > self._most_bytes:
            raise _Full
        return count


def figure_parts(artifacts: Sequence[Artifact], earlier: Sequence[Message], models: Iterable[Model]) -> list[Part]:
    """The PNG figures that code drew, each after its name, and a note about those that are left out."""
    figures = [artifact for artifact in artifacts if artifact.media_type == "image/png"]
    limits = strictest_limits(models)
    limits = replace(limits, max_bytes=min(limits.max_bytes, BYTES_PER_REQUEST // MOST_FIGURES_PER_CONVERSATION))
    room = min(limits.max_count, MOST_FIGURES_PER_CONVERSATION) - len(image_parts(earlier))
    shown = figures[: max(min(room, MOST_FIGURES_PER_STEP), 0)]
    parts = [part for figure in shown for part in _labelled(figure, limits)]
    if len(shown) < len(figures):
        parts.append(Text(f"\n\n{len(figures) - len(shown)} more figures were drawn, too many to show."))
    return parts


def _labelled(figure: Artifact, limits: ImageLimits) -> list[Part]:
    from codeagent.agents.images.pixels import untrusted_png

    name = clip(figure.name, 100)
    try:
        return [Text(f"\n\n{name}:"), encode_image(untrusted_png(figure.data, MOST_FIGURE_PIXELS), limits)]
    except InputError as error:
        return [Text(f"\n\n{name} is not shown. {error.message}")]
