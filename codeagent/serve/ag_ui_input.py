"""An AG-UI request as a call. Clients send the whole conversation back, so what they may not say is left out."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from ag_ui import core as ui
from pydantic import TypeAdapter, ValidationError

from codeagent.agents.images.input import ImageAndText
from codeagent.core.messages import Message
from codeagent.serve.contracts import Sent, ThreadName
from codeagent.serve.failures import invalid
from codeagent.serve.runs import ANONYMOUS, Call, Service

_THREAD_NAME = TypeAdapter(ThreadName)
_BASE64 = TypeAdapter(bytes, config=Sent.model_config)


def call_for(service: Service, request: ui.RunAgentInput, scope: str) -> Call:
    """`threadId` names a stored thread only for a known caller, since anyone can send any id."""
    turns = [each for each in request.messages if isinstance(each, ui.UserMessage | ui.AssistantMessage)]
    new = list(takewhile(lambda each: isinstance(each, ui.UserMessage), reversed(turns)))[::-1]
    if not any(each.content for each in new):
        raise invalid("`messages` must end with a message of the user's that is not empty.")
    thread = _thread_name(request.thread_id) if service.agent.store and scope != ANONYMOUS else None
    input: list[Any]
    if service.contract.takes_images:
        input = [_item(part) for each in new for part in _parts(each)]
    else:
        input = [_message(each) for each in (new if thread else turns) if each.content]
    return service.call(input, scope, thread)


def _thread_name(thread_id: str) -> str:
    try:
        return _THREAD_NAME.validate_python(thread_id)
    except ValidationError:
        raise invalid("`threadId` must be 1 to 255 ASCII characters, with no spaces.") from None


def _parts(message: ui.UserMessage | ui.AssistantMessage) -> list[Any]:
    return message.content if isinstance(message.content, list) else [ui.TextPart(text=message.content or "")]


def _message(message: ui.UserMessage | ui.AssistantMessage) -> Message:
    parts = _parts(message)
    if not all(isinstance(part, ui.TextPart) for part in parts):
        raise invalid("This agent reads text only.")
    text = "\n".join(part.text for part in parts)
    return Message.user(text) if isinstance(message, ui.UserMessage) else Message.assistant(text)


def _item(part: Any) -> ImageAndText:
    if isinstance(part, ui.TextPart):
        return ImageAndText(part.text)
    if not (isinstance(part, ui.ImagePart) and isinstance(part.source, ui.DataSource)):
        raise invalid("This agent reads text, and images that are sent as data. It opens no URL or file.")
    try:
        return ImageAndText("", _BASE64.validate_strings(part.source.value))
    except ValidationError:
        raise invalid("An image's data must be base64.") from None
