"""The runtime that is used when none is named."""

from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.runtime import Runtime

_landlock = LandlockRuntime()  # Starts nothing until it is used.


def default_runtime() -> Runtime:
    """One shared runtime that isolates for real. Raises `SandboxError` rather than settle for less."""
    _landlock._start()
    return _landlock
