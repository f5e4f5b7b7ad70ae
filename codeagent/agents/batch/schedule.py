"""When to start the next input of a batch, and when to hand over a response."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from codeagent.agents.batch.workers import InputsEnded, NextInput, RunEnded, Workers
from codeagent.core.actions import Publish, Steps
from codeagent.core.events import Finished
from codeagent.core.response import Response


def in_order(
    workers: Workers, concurrency: int, most_held: float, bar: AbstractContextManager[Callable[[bool], None]]
) -> Steps[None]:
    """Publish the responses in input order. At most `most_held` inputs are started and not yet handed over."""
    finished: dict[int, Response[Any]] = {}
    started = handed_over = 0
    asked = False
    end: InputsEnded | None = None
    with bar as count:
        try:
            while end is None or handed_over < started:
                if handed_over in finished:
                    yield Publish(Finished(finished.pop(handed_over)))
                    handed_over += 1
                    continue
                if not asked and len(workers.running) < concurrency and started - handed_over < most_held:
                    workers.ask_for_input()
                    asked = True
                match (yield from workers.next_news()):
                    case NextInput(input):
                        workers.start(started, input)
                        started, asked = started + 1, False
                    case RunEnded(position):
                        finished[position] = workers.collect(position)
                        count(finished[position].success)
                    case InputsEnded() as end:
                        pass
        finally:
            yield from workers.stop()
    if end.error:  # Raised last, so that the work already paid for is handed over first.
        raise end.error
