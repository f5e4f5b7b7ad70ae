"""Scripted models that reply with code."""

from codeagent.testing import ScriptedModel


def writes(*replies, **options):
    """A model that gives each string as a Python block, and anything else as it is."""
    return ScriptedModel([f"```python\n{each}\n```" if isinstance(each, str) else each for each in replies], **options)


def told(model, request=-1):
    """The last thing that the model was told in one of its requests."""
    return model.requests[request].messages[-1].text


def everything_sent(model):
    return "\n".join(message.text for request in model.requests for message in request.messages)
