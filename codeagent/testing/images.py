"""An image model that gives the images that a test chose for it."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.gate import CallPolicy
from codeagent.core.model import CallOptions
from codeagent.models.images import Drawing, ImageModel, ImageRequest

if TYPE_CHECKING:
    import PIL.Image


class ScriptedImageModel(ImageModel):
    """Answers with `images` in order, and keeps what it was asked in `requests`.

    Each is a PIL image, a file's bytes, the name of a colour to fill the image with, or an exception to raise.
    """

    provider = "scripted"
    name = "image-model"
    policy = CallPolicy(backoff=0)

    def __init__(
        self,
        images: Iterable[PIL.Image.Image | bytes | str | Exception],
        *,
        max_prompt_length: int = ImageModel.max_prompt_length,
    ) -> None:
        self.max_prompt_length = max_prompt_length
        self.requests: list[ImageRequest] = []
        self._script = deque([images] if isinstance(images, str) else images)

    def draw(self, request: ImageRequest, options: CallOptions) -> Steps[Drawing]:
        import PIL.Image

        yield from ()
        self.requests.append(request)
        if not self._script:
            raise ConfigurationError(
                f"The ScriptedImageModel has no image left for request {len(self.requests)}. Add one to its list."
            )
        image = self._script.popleft()
        if isinstance(image, Exception):
            raise image
        if isinstance(image, bytes):
            return Drawing(image)
        if isinstance(image, str):
            image = PIL.Image.new("RGB", request.size or (1024, 1024), image)
        image.save(file := io.BytesIO(), "png")
        return Drawing(file.getvalue())
