"""The input of the agents that look at images."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from codeagent.agents.base import BaseAgent
from codeagent.agents.images.encoding import ImageSource, encode_images, is_pil_image, strictest_limits
from codeagent.core.errors import InputError
from codeagent.core.messages import Image, Message, Part, Text
from codeagent.core.run import Run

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
            # Or text from a stranger could have any file on this machine sent to the model.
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

    def input_messages(self, input: ImageInput, run: Run) -> list[Message]:
        return [_to_message(input, run)]

    def input_from(self, messages: list[Message]) -> list[ImageAndText]:
        """A store keeps the images only as they were sent."""
        return [
            ImageAndText("", base64.b64decode(part.base64)) if isinstance(part, Image) else ImageAndText(part.text)
            for message in messages
            for part in message.parts
            if isinstance(part, Image | Text)
        ]


def images_in(input: ImageInput) -> list[ImageSource]:
    return [item.image for item in _items(input) if item.image is not None]


def _to_message(input: ImageInput, run: Run) -> Message:
    images = iter(encode_images(images_in(input), strictest_limits(run.models.values())))
    parts: list[Part] = []
    for item in _items(input):
        if item.image is not None:
            parts.append(next(images))
        if item.text:
            parts.append(Text(item.text))
    if not parts:
        raise InputError("The input has neither text nor an image. Give ImageAndText(text, image).")
    return Message.user(*parts)


def _items(input: object) -> list[ImageAndText]:
    items: Sequence[Any] = input if isinstance(input, list | tuple) else [input]
    for item in items:
        if not isinstance(item, ImageAndText | str):
            raise InputError(f"The input holds a {type(item).__name__}. Give ImageAndText(text, image), or a list.")
    return [ImageAndText(item) if isinstance(item, str) else item for item in items]
