"""Images in, text and an image out."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Unpack

from codeagent.agents import prompts
from codeagent.agents.dialogue import converse
from codeagent.agents.images.drawing import ROLE, checked_image, draw
from codeagent.agents.images.encoding import image_parts
from codeagent.agents.images.input import ImageInput, ImageInputAgent, images_in
from codeagent.agents.images.response import ImageResponse
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Flow
from codeagent.core.errors import InputError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.models.images import get_image_model


class ImageProcessingAgent(ImageInputAgent[ImageResponse]):
    """Gives the model's text with the image that it made, or else with the first image of the input.

    With `image_model`, the text is an instruction that `model` writes and `image_model` applies to the images.
    """

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        image_model: Model | str | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        self.image_model = None if image_model is None else get_image_model(image_model)

    def models_by_role(self) -> dict[str, Model | None]:
        return super().models_by_role() | {ROLE: self.image_model}

    def instructions(self, run: Run) -> str:
        task = prompts.IMAGE_EDIT.format(limit=self.image_model.max_prompt_length) if self.image_model else ""
        return f"{task}\n\n{self.prompt}".strip()

    def flow(self, input: ImageInput, messages: list[Message], run: Run) -> Flow[ImageResponse]:
        if self.image_model:
            if not (images := next(filter(None, (image_parts([turn]) for turn in reversed(messages))), None)):
                raise InputError("There is no image to edit. Give ImageAndText(text, image).")
            return (yield from draw(run, messages, images))
        given = next(iter(images_in(input)), None)
        if isinstance(given, Path):
            given = _read(given)  # Now, since the file may be gone when the result is used.
        reply = yield from converse(run, messages)
        if not (made := image_parts([reply.message])):
            return ImageResponse(reply.text, False, given)
        data = _decoded(made[-1].base64)
        checked_image(data, reply.model)
        return ImageResponse(reply.text, True, data)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"The image {path} cannot be read: {error.strerror}.") from None


def _decoded(text: str) -> bytes:
    """Google may use either alphabet. What is not base64 is no image either, and fails as one."""
    try:
        return base64.urlsafe_b64decode(text)
    except ValueError:
        return text.encode(errors="replace")
