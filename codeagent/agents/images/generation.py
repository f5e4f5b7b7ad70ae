"""Text in, a new image out."""

from __future__ import annotations

from typing import Unpack

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import TextInput
from codeagent.agents.images.drawing import ROLE, draw
from codeagent.agents.images.response import ImageResponse
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.models.images import get_image_model

LONGEST_SIDE = 8192


class ImageGenerationAgent(BaseAgent[TextInput, ImageResponse]):
    """`model` refines the request into a prompt, which is the result's `text`, and `image_model` draws it.

    The image is `width` x `height`. If the model has no such size, its nearest is scaled and trimmed to that.
    """

    needs_model = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        image_model: Model | str,
        width: int = 1024,
        height: int = 1024,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        if not all(type(side) is int and 0 < side <= LONGEST_SIDE for side in (width, height)):
            raise ConfigurationError(f"width and height are 1 to {LONGEST_SIDE} pixels, not {width!r} and {height!r}.")
        self.image_model = get_image_model(image_model)
        self.width = width
        self.height = height

    def models_by_role(self) -> dict[str, Model | None]:
        return super().models_by_role() | {ROLE: self.image_model}

    def instructions(self, run: Run) -> str:
        limit = self.image_model.max_prompt_length
        task = prompts.IMAGE_GENERATE.format(width=self.width, height=self.height, limit=limit)
        return f"{task}\n\n{self.prompt}".strip()

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[ImageResponse]:
        return draw(run, messages, size=(self.width, self.height))
