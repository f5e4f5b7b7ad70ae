"""Having an image drawn: the language model writes the prompt, and the image model follows it."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from codeagent.agents import prompts
from codeagent.agents.dialogue import converse, require_whole
from codeagent.agents.images.encoding import image_parts
from codeagent.agents.images.response import ImageResponse
from codeagent.core.actions import Io, Steps
from codeagent.core.effects import CallModel, Emit, Flow
from codeagent.core.errors import ErrorCode, InputError, LimitExceeded, ModelError
from codeagent.core.events import Retry
from codeagent.core.interpreter import perform
from codeagent.core.messages import Image, Message
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.model_calls import with_retries
from codeagent.core.run import Run, Step
from codeagent.models.images import ImageModel, ImageRequest, Size

ROLE = "image"
MOST_REWRITES = 3


@dataclass(frozen=True, slots=True)
class GenerateImage(CallModel):
    """A model call like any other to limits, tracing and the journal. Its one message holds the prompt and images."""

    size: Size | None = None
    is_dialogue = False  # Language models refuse an image as a reply of their own.


def draw(
    run: Run, messages: list[Message], images: Sequence[Image] = (), size: Size | None = None
) -> Flow[ImageResponse]:
    """Make the image that `messages` ask for, from `images` if there are any."""
    prompt = yield from _write_prompt(run, messages, _image_model(run))
    reply = yield from GenerateImage(ModelRequest((Message.user(*images, prompt),)), ROLE, size)
    require_whole(reply)
    return ImageResponse(prompt, True, base64.b64decode(image_parts([reply.message])[-1].base64), size)


def checked_image(data: bytes, model_id: str) -> str:
    """The media type of a model's image, once it is known to decode."""
    from codeagent.agents.images.pixels import media_type, upright

    try:
        upright(data)
    except InputError:
        message = f"{model_id} sent {len(data):,} bytes that cannot be read as an image, starting {data[:20]!r}."
        raise ModelError(message, code=ErrorCode.LLM_BAD_REPLY) from None
    return media_type(data)


def _image_model(run: Run) -> ImageModel:
    return cast("ImageModel", run.models[ROLE])


def _write_prompt(run: Run, messages: list[Message], model: ImageModel) -> Flow[str]:
    """A prompt is never cut to fit, since its end may be what matters most."""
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
    model = _image_model(run)
    request = ImageRequest(messages[-1].text, tuple(image_parts(messages)), effect.size)
    drawing = yield from with_retries(model, run, partial(model.draw, request))
    data = (yield from with_retries(model, run, partial(model.fetch, drawing.url))) if drawing.url else drawing.data
    usage = replace(drawing.usage, model_calls=1)
    if not data and not drawing.url:
        finish = "refusal" if drawing.finish == "stop" else drawing.finish
        return Reply(Message.assistant(drawing.text), finish, usage, model.id)
    image = Image(base64.b64encode(data).decode(), (yield from Io(partial(checked_image, data, model.id))))
    return Reply(Message.assistant(image), drawing.finish, usage, model.id)
