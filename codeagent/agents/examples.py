"""The input of an example as a user's turn. What cannot be sent is refused, or its answer would stand alone."""

from __future__ import annotations

from codeagent.core.errors import ConfigurationError
from codeagent.core.messages import Image, Message, Text
from codeagent.core.text import clip


def is_turn(asked: object) -> bool:
    """Whether `user_turn` takes it."""
    return isinstance(asked, str | Text | Image | Message)


def user_turn(asked: object) -> Message:
    turn = Message.user(asked) if isinstance(asked, str | Text | Image) else asked
    if isinstance(turn, Message) and turn.role == "user" and all(isinstance(part, Text | Image) for part in turn.parts):
        return turn
    raise ConfigurationError(
        f"An example's input must be text or a user's Message, not {clip(repr(asked), 200)}. "
        "For an image, give ImageAndText(text, image) to a ParsedImageAgent or a ChatAgent."
    )
