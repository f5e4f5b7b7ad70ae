"""The runtime that is used when none is named."""

import threading
from contextlib import suppress

from codeagent.core.errors import SandboxError
from codeagent.sandbox.docker.runtime import DockerRuntime
from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.runtime import Runtime

_choices: list[Runtime] = [LandlockRuntime(), DockerRuntime()]  # They start nothing until they are used.


def default_runtime() -> Runtime:
    """One shared runtime that isolates for real. Raises `SandboxError` rather than settle for less."""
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
    """`default_runtime().warm_up(...)`, without the wait to learn which runtime that is."""
    likely = _choices[0]
    likely.warm_up(*libraries)

    def warm_up_another() -> None:
        with suppress(SandboxError):
            if (chosen := default_runtime()) is not likely:
                chosen.warm_up(*libraries)

    threading.Thread(target=warm_up_another, name="codeagent-warm-up", daemon=True).start()
