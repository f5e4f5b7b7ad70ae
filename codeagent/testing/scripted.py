"""Models that give the replies and images that a test chose for them."""

from __future__ import annotations

import io
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from codeagent.core.actions import Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.gate import CallPolicy
from codeagent.core.messages import Message, Reasoning, ToolCall
from codeagent.core.model import CallOptions, Delta, Model, ModelRequest, Reply
from codeagent.core.usage import Usage
from codeagent.models.images import Drawing, ImageModel, ImageRequest

if TYPE_CHECKING:
    import PIL.Image

CHARACTERS_PER_TOKEN = 4

Line = str | Message | Reply | Exception
Script = Iterable[Line] | Callable[[ModelRequest], Line]


class WholeReplyModel(Model):
    """A model that has each reply whole, and streams it by cutting it into pieces."""

    async def complete_async(self, request: ModelRequest, options: CallOptions) -> Reply:
        return self.complete(request, options)

    def stream(self, request: ModelRequest, options: CallOptions) -> Generator[Delta | Reply, None, None]:
        yield from _in_pieces(self.complete(request, options))

    async def stream_async(self, request: ModelRequest, options: CallOptions) -> AsyncGenerator[Delta | Reply, None]:
        for piece in _in_pieces(await self.complete_async(request, options)):
            yield piece


class ScriptedModel(WholeReplyModel):
    """Answers with `replies` in order, and keeps what it was asked in `requests`.

    A reply is a string, a `Message`, a whole `Reply`, or an exception to raise. In place of the list, a function can
    make the reply to each request.
    """

    provider = "scripted"
    policy = CallPolicy(backoff=0)

    def __init__(self, replies: Script, *, name: str = "model") -> None:
        self.name = name
        self.requests: list[ModelRequest] = []
        self._script = replies if callable(replies) else deque([replies] if isinstance(replies, str) else replies)

    def complete(self, request: ModelRequest, options: CallOptions) -> Reply:
        self.requests.append(request)
        line = self._next_line(request)
        if isinstance(line, Exception):
            raise line
        if isinstance(line, Reply):
            return line
        message = Message.assistant(line) if isinstance(line, str) else line
        return Reply(message, "stop", Usage(_tokens(request.messages), _tokens([message])), self.id)

    def _next_line(self, request: ModelRequest) -> Line:
        if callable(self._script):
            return self._script(request)
        try:
            return self._script.popleft()
        except IndexError:
            raise ConfigurationError(
                f"The ScriptedModel has no reply left for request {len(self.requests)}. Add one to its list."
            ) from None


def calls(*tool_calls: tuple[str, dict[str, Any]]) -> Message:
    """A scripted reply that calls tools: `calls(("add", {"a": 1, "b": 2}))`."""
    parts = (ToolCall(f"call_{n}", name, json.dumps(arguments)) for n, (name, arguments) in enumerate(tool_calls, 1))
    return Message.assistant(*parts)


def _in_pieces(reply: Reply) -> Generator[Delta | Reply, None, None]:
    yield from (Delta(part.text, reasoning=True) for part in reply.message.parts if isinstance(part, Reasoning))
    text = reply.text
    for start in range(0, len(text), CHARACTERS_PER_TOKEN):
        yield Delta(text[start : start + CHARACTERS_PER_TOKEN])
    yield reply


def _tokens(messages: Iterable[Message]) -> int:
    return sum(len(message.text) // CHARACTERS_PER_TOKEN + 1 for message in messages)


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
