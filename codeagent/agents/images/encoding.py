"""From a caller's image, or a figure that code drew, to the `Image` part that a model is sent."""

from __future__ import annotations

import base64
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from codeagent.agents.images import tiles
from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.messages import Image, Message, Part, Text
from codeagent.core.model import Model
from codeagent.core.text import clip
from codeagent.models import DEFAULT_IMAGE_LIMITS, ImageLimits

if TYPE_CHECKING:
    import PIL.Image

ImageSource: TypeAlias = "PIL.Image.Image | bytes | Path"

BYTES_PER_REQUEST = 15_000_000  # As base64 this is 20 MB, which every vendor takes.
BYTES_FOR_EXAMPLES = BYTES_PER_REQUEST // 2
MOST_FIGURES_PER_STEP = 4
MOST_FIGURES_PER_CONVERSATION = 12
MOST_FIGURE_PIXELS = 16_000_000

_TALL, _WIDE = "top to bottom", "left to right"
_IN_PARTS = (
    "One long image follows in {count} parts, from {order}. Each part begins with the last tenth of the part before "
    "it, so count what is in that overlap only once."
)
_NOTE = re.compile(_IN_PARTS.format(count=r"(\d{1,4})", order=f"({_TALL}|{_WIDE})"))


def is_pil_image(value: object) -> TypeGuard[PIL.Image.Image]:
    """This does not import Pillow: no value can be a PIL image before Pillow is imported."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def image_parts(messages: Sequence[Message]) -> list[Image]:
    return [part for message in messages for part in message.parts if isinstance(part, Image)]


def strictest_limits(models: Iterable[object]) -> ImageLimits:
    """The limits that satisfy all of these models."""
    each = [astuple(getattr(model, "image_limits", DEFAULT_IMAGE_LIMITS)) for model in models]
    return ImageLimits(*map(min, zip(*each, strict=True)))


def encode_images(
    sources: Sequence[ImageSource],
    limits: ImageLimits,
    *,
    beside: Sequence[Message] = (),
    most_bytes: int | None = None,
    whole: bool = False,
) -> list[list[Part]]:
    """What stands for each image in a request that also holds the messages `beside`: itself, or its labelled parts.

    They share the bytes that are left in the request, or `most_bytes`. With `whole`, none is cut into parts.
    """
    if not sources:
        return []
    from codeagent.core.pixels import size_of

    others = image_parts(beside)
    if others and len(others) + len(sources) > limits.max_count:
        raise InputError(
            f"The model takes {limits.max_count} images at most, and the examples hold {len(others)}, which leaves "
            f"no room for {len(sources)} more. Give fewer images, or fewer examples."
        )
    room = replace(limits, max_count=limits.max_count - len(others))
    cuts = tiles.plan([size_of(source) for source in sources], room, whole=whole)
    count = sum(cut.count for cut in cuts)
    free = most_bytes or BYTES_PER_REQUEST - sum(len(other.base64) * 3 // 4 for other in others)
    share = replace(limits, max_bytes=min(limits.max_bytes, free // count))
    return [
        [encode_image(source, share, tiles.READABLE_SIDE)] if cut.count == 1 else _encode_parts(source, cut, share)
        for source, cut in zip(sources, cuts, strict=True)
    ]


def encode_examples(sources: Sequence[ImageSource], limits: ImageLimits) -> Iterator[list[Part]]:
    """These are encoded anew, since a store knows an agent and its batches by the bytes of its examples."""
    return iter(encode_images(sources, replace(limits, kept_formats=()), most_bytes=BYTES_FOR_EXAMPLES))


def _encode_parts(source: ImageSource, cut: tiles.Cut, limits: ImageLimits) -> list[Part]:
    from codeagent.core.pixels import as_shown

    image = as_shown(source, cut.length)
    pieces = tiles.cut_up(image, cut.count)
    order = _TALL if image.height > image.width else _WIDE
    least_scale = cut.least_width / min(image.size)
    parts: list[Part] = [Text(_IN_PARTS.format(count=len(pieces), order=order))]
    for number, piece in enumerate(pieces, 1):
        parts += [Text(f"Part {number}:"), encode_image(piece, limits, int(max(piece.size) * least_scale))]
    return parts


def with_parts_joined(parts: Iterable[Part]) -> Iterator[ImageSource | str]:
    """The texts and images that were sent as these parts."""
    from codeagent.core.pixels import upright

    for part, pieces in _grouped(list(parts)):
        if isinstance(part, Image):
            yield base64.b64decode(part.base64)
        elif isinstance(part, Text):
            images = [upright(base64.b64decode(each.base64)) for each in pieces]
            yield tiles.joined(images, is_tall=_TALL in part.text) if images else part.text


def own_texts(parts: Sequence[Part]) -> list[str]:
    """The texts among these parts, without those that introduce the parts of a long image."""
    return [part.text for part, pieces in _grouped(parts) if isinstance(part, Text) and not pieces]


def _grouped(parts: Sequence[Part]) -> Iterator[tuple[Part, list[Image]]]:
    """Each part, with the pieces of the long image that it introduces. A user's text may only look like that note."""
    at = 0
    while at < len(parts):
        part = parts[at]
        count = int(note[1]) if isinstance(part, Text) and (note := _NOTE.fullmatch(part.text)) else 0
        following = parts[at + 1 : at + 1 + 2 * count]
        is_note = list(following[::2]) == [Text(f"Part {number + 1}:") for number in range(count)]
        pieces = [each for each in following[1::2] if isinstance(each, Image)]
        if not is_note or len(pieces) < count:
            pieces = []
        yield part, pieces
        at += 1 + 2 * len(pieces)


def encode_image(source: ImageSource, limits: ImageLimits = DEFAULT_IMAGE_LIMITS, least_side: int = 1) -> Image:
    from codeagent.core.pixels import encoded

    return encoded(source, limits.max_side, limits.max_bytes, least_side, limits.kept_formats)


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
    from codeagent.core.pixels import untrusted_png

    name = clip(figure.name, 100)
    try:
        image = untrusted_png(figure.data, MOST_FIGURE_PIXELS)
        tiles.plan([image.size], limits, whole=True)
        return [Text(f"\n\n{name}:"), encode_image(image, limits)]
    except InputError as error:
        return [Text(f"\n\n{name} is not shown. {error.message}")]
