"""What the image agents take and give, and the base of those that look at images."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from codeagent.agents.base import BaseAgent
from codeagent.agents.examples import is_turn, user_turn
from codeagent.agents.images.encoding import (
    ImageSource,
    encode_examples,
    encode_images,
    is_pil_image,
    strictest_limits,
    with_parts_joined,
)
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.jsonable import is_for_a_model
from codeagent.core.messages import Message, Part, Text
from codeagent.core.run import Run

if TYPE_CHECKING:
    import PIL.Image

    from codeagent.models.images import Size

R = TypeVar("R")


@dataclass(frozen=True, slots=True, repr=False)
class ImageAndText:
    """`image` is a PIL image, the bytes of an image file, or a `Path`. It is read when a run starts."""

    text: str
    image: ImageSource | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"ImageAndText takes the text first, then the image; got a {type(self.text).__name__}.")
        if isinstance(self.image, str):
            # If a str named a file, untrusted text could have any file on this machine sent to the model.
            raise InputError("An image cannot be a str. For a file, pass Path(...); for a URL or base64, its bytes.")
        if not (self.image is None or isinstance(self.image, bytes | Path) or is_pil_image(self.image)):
            raise InputError(f"An image is a PIL image, bytes or a Path, not a {type(self.image).__name__}.")

    def __repr__(self) -> str:
        image = f"<{len(self.image):,} bytes>" if isinstance(self.image, bytes) else repr(self.image)
        return f"ImageAndText({self.text!r}, {image})"


ImageInput = ImageAndText | str | Sequence[ImageAndText | str]


class ImageInputAgent(BaseAgent[ImageInput, R]):
    """An agent whose input becomes one turn, with each image ahead of its text."""

    needs_model = True
    opens_slowly = True

    @property
    def edits_images(self) -> bool:
        """An image that is to be edited is never cut into parts."""
        return False

    def input_messages(self, input: ImageInput, run: Run) -> list[Message]:
        limits, examples = strictest_limits(run.models.values()), self.example_messages()
        images = encode_images(images_in(input), limits, beside=examples, whole=self.edits_images)
        return [_turn(input, iter(images))]

    def own_words(self, input: ImageInput) -> str | None:
        with suppress(InputError):  # A subclass may take other inputs.
            return "\n".join(item.text for item in _items(input) if item.text)
        return None

    def input_from(self, messages: list[Message]) -> list[ImageAndText]:
        """A store keeps the images only as they were sent."""
        sent = with_parts_joined(part for message in messages for part in message.parts)
        return [ImageAndText(each) if isinstance(each, str) else ImageAndText("", each) for each in sent]


def example_turns(inputs: Sequence[object], models: Iterable[object]) -> list[Message]:
    """A user's turn for the input of each example. Their images share one allowance."""
    pictured = {at: cast("ImageInput", each) for at, each in enumerate(inputs) if not is_turn(each)}
    try:
        sources = [image for each in pictured.values() for image in images_in(each)]
        images = encode_examples(sources, strictest_limits(models))
        return [_turn(pictured[at], images) if at in pictured else user_turn(each) for at, each in enumerate(inputs)]
    except InputError as error:
        raise ConfigurationError(f"An example cannot be sent. {error.message}") from None


def _turn(input: ImageInput, images: Iterator[list[Part]]) -> Message:
    parts: list[Part] = []
    for item in _items(input):
        if item.image is not None:
            parts += next(images)
        if item.text:
            parts.append(Text(item.text))
    if not parts:
        raise InputError("The input has neither text nor an image. Give ImageAndText(text, image).")
    return Message.user(*parts)


def images_in(input: ImageInput) -> list[ImageSource]:
    return [item.image for item in _items(input) if item.image is not None]


def _items(input: object) -> list[ImageAndText]:
    items: Sequence[Any] = input if isinstance(input, list | tuple) else [input]
    for item in items:
        if not isinstance(item, ImageAndText | str):
            raise InputError(f"The input holds a {type(item).__name__}. Give ImageAndText(text, image), or a list.")
    return [ImageAndText(item) if isinstance(item, str) else item for item in items]


@dataclass(frozen=True)
class Picture:
    """An image agent's answer as a tool's result. Code gets the image, and a model is told only its size."""

    text: str
    generated: bool
    image: PIL.Image.Image | None

    def to_dict(self) -> dict[str, Any]:
        size = self.image and f"{self.image.width} x {self.image.height} pixels, not shown"
        return {"text": self.text, "generated": self.generated, "image": size}


@dataclass(frozen=True)
class ImageResponse:
    """`generated` tells whether a model made `image`, or it is the caller's own."""

    text: str
    generated: bool
    _source: PIL.Image.Image | bytes | None = field(repr=False)
    _size: Size | None = field(default=None, repr=False)

    @cached_property
    def image(self) -> PIL.Image.Image:
        """The image, which is decoded at first use."""
        from codeagent.core.pixels import filling, upright

        if self._source is None:
            raise AttributeError("The input had no image and the model made none, so there is only `text`.")
        image = upright(self._source) if isinstance(self._source, bytes) else self._source
        return filling(image, self._size) if self._size else image

    def as_picture(self) -> Picture:
        return Picture(self.text, self.generated, None if self._source is None else self.image)

    def to_dict(self) -> dict[str, Any]:
        """`image` is a PNG in base64, at full size and with no metadata."""
        if is_for_a_model.get():
            return self.as_picture().to_dict()
        return {"text": self.text, "generated": self.generated, "image": None if self._source is None else self._png()}

    def _png(self) -> str:
        from codeagent.core.pixels import as_shown

        image = as_shown(self.image, max(self.image.size), keep_alpha=True)
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return base64.b64encode(file.getbuffer()).decode()
