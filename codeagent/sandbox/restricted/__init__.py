"""The runtime that restricts the language too."""

from codeagent.sandbox.restricted.runtime import RestrictedPythonRuntime

__all__ = ["RestrictedPythonRuntime"]
