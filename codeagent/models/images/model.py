"""What the library asks of an image model."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import NoReturn

from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Image
from codeagent.core.model import CallOptions, Finish, Model, ModelRequest
from codeagent.core.usage import NO_USAGE, Usage

Size = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ImageRequest:
    """With `images`, it asks for an edit of them. A `size` of None is left to the model."""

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
    """As a `Model` it has a name, a price and a `CallPolicy` in a run, but it holds no conversation."""

    max_prompt_length = 4000

    @abstractmethod
    def draw(self, request: ImageRequest, options: CallOptions) -> Steps[Drawing]:
        """One attempt, at the nearest size that the model offers."""

    def fetch(self, url: str, options: CallOptions) -> Steps[bytes]:
        """One attempt at a drawing's `url`. It is apart from `draw`, so that a retry does not pay for a new image."""
        raise ConfigurationError(f"{self.id} gave a URL, so {type(self).__name__} must implement `fetch`.")

    def complete(self, request: ModelRequest, options: CallOptions) -> NoReturn:
        raise ConfigurationError(f"{self.id} only draws. Pass it as image_model=, and a language model as model=.")

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> NoReturn:
        self.complete(request, options)

    stream = stream_async = complete
