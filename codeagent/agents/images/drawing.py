"""The agents that answer with an image. A language model writes the prompt, and an image model follows it."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack, cast

from codeagent.agents import prompts
from codeagent.agents.base import BaseAgent
from codeagent.agents.dialogue import TextInput, converse, require_whole
from codeagent.agents.images.encoding import image_parts
from codeagent.agents.images.input import ImageInput, ImageInputAgent, ImageResponse, images_in
from codeagent.agents.options import AgentOptions
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import CallModel, Emit, Flow
from codeagent.core.errors import ErrorCode, InputError, LimitExceeded, ModelError
from codeagent.core.events import Retry
from codeagent.core.interpreter import perform
from codeagent.core.messages import Image, Message
from codeagent.core.model import Model, ModelRequest, Reply
from codeagent.core.model_calls import with_retries
from codeagent.core.run import Run, Step
from codeagent.core.settings import checked_count
from codeagent.core.text import paragraphs
from codeagent.models.images import ImageModel, ImageRequest, Size, get_image_model

ROLE = "image"
MOST_REWRITES = 3
LONGEST_SIDE = 8192


@dataclass(frozen=True, slots=True)
class GenerateImage(CallModel):
    """Limits, tracing and the journal treat this as a model call. Its one message holds the prompt and the images."""

    size: Size | None = None
    is_dialogue = False  # Kept out of threads: language models refuse an image in an assistant's turn.


def draw(
    run: Run, messages: list[Message], images: Sequence[Image] = (), size: Size | None = None
) -> Flow[ImageResponse]:
    """Make the image that `messages` ask for, from `images` if there are any."""
    prompt = yield from _write_prompt(run, messages, cast("ImageModel", run.models[ROLE]))
    reply = yield from GenerateImage(ModelRequest((Message.user(*images, prompt),)), ROLE, size)
    require_whole(reply)
    return ImageResponse(prompt, True, base64.b64decode(image_parts([reply.message])[-1].base64), size)


def checked_image(data: bytes, model_id: str) -> str:
    """The media type of a model's image, once it is known to decode."""
    from codeagent.core.pixels import media_type, upright

    try:
        upright(data)
    except InputError:
        message = f"{model_id} sent {len(data):,} bytes that cannot be read as an image, starting {data[:20]!r}."
        raise ModelError(message, code=ErrorCode.LLM_BAD_REPLY) from None
    return media_type(data)


def _write_prompt(run: Run, messages: list[Message], model: ImageModel) -> Flow[str]:
    """A prompt that is too long is rewritten and never cut, since its end may be what matters most."""
    limit, rewrites = model.max_prompt_length, 0
    while not 0 < len(prompt := (yield from converse(run, messages)).text.strip()) <= limit:
        problem = f"The prompt has {len(prompt):,} characters, and {model.id} takes 1 to {limit:,}."
        if rewrites == MOST_REWRITES:
            message = f"{problem} {rewrites} rewrites did not make it fit. Ask for less, or use another model."
            raise LimitExceeded(message, code=ErrorCode.AGENT_MAX_ITERATIONS)
        rewrites += 1
        yield from Emit(Retry(problem, reset=True))
        words = max(limit // (7 + 2 * rewrites), 1)  # Models count words better than characters.
        messages.append(Message.user(prompts.IMAGE_REWRITE.format(problem=problem, words=words)))
    return prompt


@perform.register(GenerateImage)
def _generate(effect: GenerateImage, step: Step) -> Steps[Reply]:
    run, messages = step.run, effect.request.messages
    model = cast("ImageModel", run.models[ROLE])
    request = ImageRequest(messages[-1].text, tuple(image_parts(messages)), effect.size)
    drawing = yield from with_retries(model, run, partial(model.draw, request))
    data = (yield from with_retries(model, run, partial(model.fetch, drawing.url))) if drawing.url else drawing.data
    usage = replace(drawing.usage, model_calls=1)
    if not data and not drawing.url:
        finish = "refusal" if drawing.finish == "stop" else drawing.finish
        return Reply(Message.assistant(drawing.text), finish, usage, model.id)
    image = Image(base64.b64encode(data).decode(), (yield from Io(partial(checked_image, data, model.id))))
    return Reply(Message.assistant(image), drawing.finish, usage, model.id)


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
        self.image_model = get_image_model(image_model)
        self.width = checked_count("width", width, 1, LONGEST_SIDE)
        self.height = checked_count("height", height, 1, LONGEST_SIDE)

    def models_by_role(self) -> dict[str, Model | None]:
        return super().models_by_role() | {ROLE: self.image_model}

    def instructions(self, run: Run) -> str:
        limit = self.image_model.max_prompt_length
        task = prompts.IMAGE_GENERATE.format(width=self.width, height=self.height, limit=limit)
        return paragraphs(task, self.prompt)

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[ImageResponse]:
        return draw(run, messages, size=(self.width, self.height))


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

    @property
    def edits_images(self) -> bool:
        """A `model` that draws has "image" in its name, as Google's do."""
        return self.image_model is not None or "image" in self.model.name.lower()

    def instructions(self, run: Run) -> str:
        task = prompts.IMAGE_EDIT.format(limit=self.image_model.max_prompt_length) if self.image_model else ""
        return paragraphs(task, self.prompt)

    def flow(self, input: ImageInput, messages: list[Message], run: Run) -> Flow[ImageResponse]:
        if self.image_model:
            if not (images := next(filter(None, (image_parts([turn]) for turn in reversed(messages))), None)):
                raise InputError("There is no image to edit. Give ImageAndText(text, image).")
            return (yield from draw(run, messages, images))
        given = next(iter(images_in(input)), None)
        if isinstance(given, Path):
            given = _read(given)  # Read now, since the file may be gone when the result is used.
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
    """Base64 in either alphabet, as Google uses both. Other text is returned as it is, to fail as a bad image."""
    try:
        return base64.urlsafe_b64decode(text)
    except ValueError:
        return text.encode(errors="replace")
