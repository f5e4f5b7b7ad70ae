"""Test your agents with no key and no network."""

from codeagent.testing.images import ScriptedImageModel
from codeagent.testing.recorded import RecordedModel
from codeagent.testing.scripted import ScriptedModel, calls

__all__ = ["RecordedModel", "ScriptedImageModel", "ScriptedModel", "calls"]
