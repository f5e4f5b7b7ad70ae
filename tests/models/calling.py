"""The four ways to call a model, behind one signature."""

import asyncio

from codeagent.core.cancel import CancelSignal
from codeagent.core.messages import Message
from codeagent.core.model import CallOptions, ModelRequest, OutputSchema, ToolSpec

HELLO = ModelRequest((Message.user("Hello"),))
WEATHER = ToolSpec("weather", "The weather in a city.", {"type": "object", "properties": {"city": {"type": "string"}}})
CITY = OutputSchema(
    "City[x]",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False},
)


def options(seconds=60, cancel=None):
    return CallOptions(seconds, cancel or CancelSignal())


def complete(model, request=HELLO, **limits):
    return model.complete(request, options(**limits))


def complete_async(model, request=HELLO, **limits):
    return asyncio.run(model.complete_async(request, options(**limits)))


def stream(model, request=HELLO, **limits):
    return _checked(list(model.stream(request, options(**limits))))


def stream_async(model, request=HELLO, **limits):
    async def gather():
        return [item async for item in model.stream_async(request, options(**limits))]

    return _checked(asyncio.run(gather()))


def _checked(items):
    *deltas, reply = items
    assert "".join(delta.text for delta in deltas if not delta.reasoning) == reply.text
    return reply


CALLS = (complete, complete_async, stream, stream_async)
