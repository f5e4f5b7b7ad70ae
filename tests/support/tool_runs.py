"""Runs in which a scripted model makes given tool calls."""

from codeagent import ChatAgent
from codeagent.testing import ScriptedModel, calls


def calling(tools, *tool_calls, **options):
    """An agent whose model makes these calls in one turn, and then says "done". It can be run many times."""

    def reply(request):
        return "done" if request.messages[-1].role == "tool" else calls(*tool_calls)

    return ChatAgent(ScriptedModel(reply), tools=tools, **options)


def results(response):
    """What the model was told of each call."""
    assert response.success, response.error
    return [part.content for message in response.messages if message.role == "tool" for part in message.parts]
