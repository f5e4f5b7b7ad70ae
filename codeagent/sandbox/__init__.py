"""Sandboxes: real CPython, confined, with the host's data and functions as symbols."""

from codeagent.core.execution import Execution, Suspicion
from codeagent.sandbox.default import default_runtime
from codeagent.sandbox.docker.runtime import DockerRuntime
from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.languages import JavaScriptRuntime, SqlRuntime
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.restricted.runtime import RestrictedPythonRuntime
from codeagent.sandbox.runtime import Runtime
from codeagent.sandbox.sandbox import Sandbox
from codeagent.sandbox.symbols import expose

__all__ = [
    "DockerRuntime",
    "Execution",
    "JavaScriptRuntime",
    "LandlockRuntime",
    "RestrictedPythonRuntime",
    "Runtime",
    "Sandbox",
    "SandboxLimits",
    "SqlRuntime",
    "Suspicion",
    "default_runtime",
    "expose",
]
