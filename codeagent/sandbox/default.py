"""The runtime that is used when none is named."""

import threading
from contextlib import suppress

from codeagent.core.errors import SandboxError
from codeagent.sandbox.docker.runtime import DockerRuntime
from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.runtime import Runtime

_choices: list[Runtime] = [LandlockRuntime(), DockerRuntime()]  # A runtime starts no process until it is used.


def default_runtime() -> Runtime:
    """The shared Landlock runtime, or else the Docker one. Raises `SandboxError` if neither can run here."""
    global _choices
    problems = []
    for runtime in _choices:
        try:
            runtime._start()
        except SandboxError as error:
            problems.append(f"- {error.message}")
        else:
            _choices = [runtime]
            return runtime
    advice = "For code that you mostly trust, you can pass runtime=RestrictedPythonRuntime(), which isolates less."
    raise SandboxError("\n".join(["No sandbox can run on this machine.", *problems, advice]))


def warm_up_default(*libraries: str) -> None:
    """Like `default_runtime().warm_up(...)`, but it does not wait to learn which runtime can run here."""
    likely = _choices[0]
    likely.warm_up(*libraries)

    def warm_up_another() -> None:
        with suppress(SandboxError):
            if (chosen := default_runtime()) is not likely:
                chosen.warm_up(*libraries)

    threading.Thread(target=warm_up_another, name="codeagent-warm-up", daemon=True).start()
