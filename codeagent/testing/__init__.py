"""Test your agents with no key and no network."""

from codeagent.testing.recorded import RecordedModel
from codeagent.testing.scripted import ScriptedImageModel, ScriptedModel, calls

__all__ = ["RecordedModel", "ScriptedImageModel", "ScriptedModel", "calls"]
