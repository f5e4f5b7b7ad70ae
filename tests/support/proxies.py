"""Scripted replies for ProxyAgent, and what it sent."""

import json

from codeagent.testing import ScriptedModel


def answer(value):
    return json.dumps({"answer": value})


def answers(*values):
    return ScriptedModel([answer(each) for each in values])


def sent(model, request=-1):
    """The arguments of the last call in one of the model's requests."""
    return json.loads(model.requests[request].messages[-1].text)["arguments"]
