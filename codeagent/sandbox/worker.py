"""A process that runs the guest: how it is started, and the byte channel through which a sandbox drives it."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import codeagent_guest
from codeagent.core.errors import ErrorCode, ForkUnsafe
from codeagent.core.execution import ExecutionError
from codeagent.sandbox.libraries import GUEST_ENVIRONMENT, package_folders
from codeagent_guest.resources import ResourceUsage

if TYPE_CHECKING:
    from subprocess import Popen

Outgoing = deque[memoryview]

# The guest's parent folder may be the user's project, so it is on the path only for the one import.
_BOOTSTRAP = """\
import importlib, json, sys
settings = json.loads(sys.argv.pop())
sys.path.append(settings["guest"])
import codeagent_guest
sys.path[-1:] = settings["packages"]
importlib.import_module(settings["module"]).main(settings)
"""

_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT", "TZ")


class Worker(ABC):
    """`kill`, `close` and `usage` may be called from any thread, at any time and more than once."""

    @abstractmethod
    def exchange(self, outgoing: Outgoing) -> bytes:
        """Send `outgoing`, taking off what has gone, until some bytes arrive. Empty once the worker has ended."""

    async def exchange_async(self, outgoing: Outgoing) -> bytes:
        import asyncio

        return await asyncio.to_thread(self.exchange, outgoing)

    @abstractmethod
    def kill(self) -> None:
        """Stop the code at once. `exchange` gives what had already been sent, and then ends."""

    @abstractmethod
    def close(self) -> None:
        """Kill the worker and free all it holds, without waiting."""

    def expect_fork(self, ticket: int) -> Worker:
        """Permit one fork. The result is of no use until this worker has been asked to fork and `is_born` is true."""
        raise unforkable("its runtime does not confine it, so nothing could keep a fork apart from it")

    def is_born(self, seconds: float) -> bool:
        """For a fork: wait until its process has checked in."""
        return True

    def usage(self) -> ResourceUsage | None:
        """What the worker is using now, for the limits that the host enforces. None if unknown."""
        return None

    def cause_of_death(self) -> ExecutionError:
        """Why the channel ended, when the host had not killed it."""
        return crashed("The sandbox's process ended unexpectedly.")


def crashed(message: str) -> ExecutionError:
    return ExecutionError(ErrorCode.SANDBOX_CRASHED, "SandboxCrashed", message)


def unforkable(reason: str) -> ForkUnsafe:
    return ForkUnsafe(f"This sandbox cannot be forked: {reason.rstrip('.')}.")


def out_of_memory(memory_mb: int) -> ExecutionError:
    message = f"The code needed more than its {memory_mb:,} MB of memory."
    return ExecutionError(ErrorCode.SANDBOX_OOM, "MemoryError", message)


def over_limit(message: str) -> ExecutionError:
    return ExecutionError(ErrorCode.SANDBOX_LIMIT_EXCEEDED, "LimitExceeded", message)


def start_guest(module: str, settings: dict[str, Any], **options: Any) -> Popen[bytes]:
    """A new Python, with nothing of the host's, that calls `main(settings)` in that module. `options` are Popen's."""
    from subprocess import DEVNULL

    from codeagent.core.processes import start_python

    locations = {
        "module": f"codeagent_guest.{module}",
        "guest": str(Path(codeagent_guest.__file__).parents[1]),
        "packages": package_folders(),
    }
    # -S and -P keep .pth files and the current folder, and so the user's project, off the path.
    arguments = ["-S", "-P", "-X", "utf8", "-c", _BOOTSTRAP, json.dumps(settings | locations)]
    environment = GUEST_ENVIRONMENT | {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment |= settings.get("environment", {})
    # In a session of its own, it leaves Ctrl-C at the terminal for the host to handle.
    return start_python(arguments, environment, stderr=DEVNULL, start_new_session=True, **options)
