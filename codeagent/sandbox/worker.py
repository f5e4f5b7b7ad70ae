"""A process that runs the guest, as a sandbox sees it: a byte channel that can be watched and killed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque

from codeagent.core.errors import ErrorCode
from codeagent.core.execution import ExecutionError
from codeagent_guest.usage import Usage

Outgoing = deque[memoryview]

GUEST_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # So that rerunning code iterates its sets in the same order.
    "LANG": "C.UTF-8",
    "MALLOC_ARENA_MAX": "1",  # Each further arena would reserve 64 MB of the memory limit.
}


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
        """Kill it and free all it holds, without waiting."""

    def usage(self) -> Usage | None:
        """For the limits that the host has to enforce itself."""
        return None

    def cause_of_death(self) -> ExecutionError:
        """Why the channel ended, when the host had not killed it."""
        return crashed("The sandbox's process ended unexpectedly.")


def crashed(message: str) -> ExecutionError:
    return ExecutionError(ErrorCode.SANDBOX_CRASHED, "SandboxCrashed", message)


def over_limit(message: str) -> ExecutionError:
    return ExecutionError(ErrorCode.SANDBOX_LIMIT_EXCEEDED, "LimitExceeded", message)
