"""The flows that every agent shares for talking to its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from codeagent.agents.delegation import Transfer, Transferred
from codeagent.core.effects import CallModel, Flow, Within
from codeagent.core.errors import ErrorCode, InputError, ReplyCutOff, ReplyRefused
from codeagent.core.messages import Message, Text
from codeagent.core.model import ModelRequest, OutputSchema, Reply
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.tools.calls import answer_tool_calls
from codeagent.tools.shelf import Shelf

TextInput = str | Message | Sequence[str | Message | Mapping[str, str]]


def converse(
    run: Run,
    messages: list[Message],
    *,
    role: str = "main",
    output: OutputSchema | None = None,
    temperature: float | None = None,
) -> Flow[Reply]:
    """Ask, running the tools that the model calls, until it gives a whole reply. `messages` grows with each turn."""
    shelf = Shelf(run.tools)
    run = run if shelf.tools is run.tools else run.child(tools=shelf.tools)
    temperature = run.temperature if temperature is None else temperature
    transfers = [tool.spec for tool in run.tools.values() if isinstance(tool, Transfer)]
    while True:
        offered = shelf.offered(messages)
        offered += tuple(each for each in transfers if each not in offered)  # Among many tools, none would be found.
        reply = yield from CallModel(ModelRequest(tuple(messages), offered, output, temperature), role)
        require_whole(reply)
        messages.append(reply.message)
        if not reply.message.tool_calls:
            return reply
        messages.append((yield from Within(run, answer_tool_calls(run, reply.message.tool_calls))))
        for call in reply.message.tool_calls:
            if isinstance(tool := run.tools.get(call.name), Transfer):
                raise Transferred(tool.target)


def require_whole(reply: Reply) -> None:
    if reply.finish == "length":
        raise ReplyCutOff(
            f"The reply of {reply.model} was cut off at its token limit, after {reply.usage.output_tokens} tokens. "
            "Ask for less, or allow more with get_model(..., max_tokens=...)."
        )
    if reply.finish == "refusal":
        raise ReplyRefused(f"{reply.model} declined to answer: {clip(reply.text, 500) or 'it gave no reason.'}")
    if reply.finish == "filtered":
        raise ReplyRefused(
            f"The content filter of {reply.model} stopped the reply.", code=ErrorCode.LLM_CONTENT_FILTERED
        )


def to_messages(input: Any) -> list[Message]:
    """A string is a user's turn; a dict has a `role` and a `content`."""
    items = input if isinstance(input, list | tuple) else [input]
    if not items:
        raise InputError("The input is an empty list. Give a string, or at least one message.")
    return [_to_message(item) for item in items]


def _to_message(item: Any) -> Message:
    match item:
        case Message():
            return item
        case str():
            return Message.user(item)
        case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
            return Message(role, (Text(text),))
    raise InputError(
        f"The input {clip(repr(item), 200)} is not text. "
        'Give a string, a Message, a dict such as {"role": "user", "content": "Hello"}, or a list of them.'
    )
