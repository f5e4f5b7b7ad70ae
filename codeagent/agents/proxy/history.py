"""The calls that a stateful object has answered."""

from __future__ import annotations

import asyncio
import threading
from concurrent import futures
from typing import TypeVar

from codeagent.core.actions import Io, Steps
from codeagent.core.errors import ConfigurationError
from codeagent.core.gate import CallPolicy, Gate
from codeagent.core.messages import Message
from codeagent.core.run import Run

T = TypeVar("T")


class History:
    """Calls take turns: two that saw the same past could both take the last item in stock."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._gate = Gate("history", CallPolicy(concurrency=1))
        self._threads: list[int] = []  # One for each call that is running or waiting.

    def in_turn(self, steps: Steps[T], run: Run) -> Steps[T]:
        slot, thread = self._gate.request_slot(), threading.get_ident()
        assert slot
        self._threads.append(thread)
        try:
            # If the time runs out here, the steps fail on that before they ask the model.
            while not slot.done() and (seconds := run.budget.seconds_left()) > 0:
                yield from self._wait(slot, seconds)
            return (yield from steps)
        finally:
            self._threads.remove(thread)
            self._gate.release(slot)

    def _wait(self, slot: futures.Future[None], seconds: float) -> Io[object]:
        def blocking() -> object:
            if self._threads.count(threading.get_ident()) > 1:
                raise ConfigurationError(
                    "This thread has an unfinished call of the same stateful object, so this call would wait for "
                    "ever. Let the other finish first."
                )
            return futures.wait([slot], seconds)

        return Io(blocking, lambda: asyncio.wait([asyncio.wrap_future(slot)], timeout=seconds))
