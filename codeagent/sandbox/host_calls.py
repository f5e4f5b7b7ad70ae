"""Serves the host calls that need more than one answer at once: pulls of iterators, and calls from the code's threads.

The guest and the host take turns. A call with a ticket may be left open, and the guest then says at each turn whether
it has a further call, so the host never has to wait for the sandbox and for a function together.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from codeagent.core.actions import Io, Steps, sleep
from codeagent.core.cancel import CancelSignal
from codeagent.core.execution import NO_CALL, CallOutcome, Execution, HostCall, Output, Pulled, SteppedSandbox
from codeagent.core.jobs import Job, wait_for_any
from codeagent.sandbox.iterators import Iterators
from codeagent.tools import Tool
from codeagent_guest.wire.types import PULL

MOST_CALLS_AT_ONCE = 64
ITEMS_PER_STEP = 1000

_BYTES_PER_STEP = 2**22
_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.01


class OpenCalls:
    """The calls of one piece of code that are being carried out, by ticket."""

    def __init__(self, iterators: Iterators, cancel: CancelSignal) -> None:
        self.jobs: dict[int, Job[CallOutcome]] = {}
        self._pulls: dict[int, Job[CallOutcome]] = {}
        self._iterators = iterators
        self._cancel = cancel
        self._pulled: dict[str, None] = {}

    def attend(
        self,
        sandbox: SteppedSandbox,
        call: HostCall,
        advance: Callable[[], Steps[Execution | HostCall]],
        patience: float | None = None,
        seconds_left: Callable[[], float | None] = lambda: None,
    ) -> Steps[Execution | HostCall | int | None]:
        """Serve `call`, which is a pull or `NO_CALL`, and those like it, until there is something else to do.

        That is the code's end, a call to decide on, or the ticket of a job that is done. None means that the code has
        only waited for `patience` seconds. After a step's worth of items, the next pull is given back as well.
        """
        progress: Execution | HostCall = call
        items = size = 0
        pause, last_news = 0.0, time.monotonic()
        while isinstance(progress, HostCall) and progress.name in (PULL, NO_CALL.name):
            outcome, ticket, seconds = None, progress.ticket, seconds_left()
            if progress.name == PULL:
                if items >= ITEMS_PER_STEP or size >= _BYTES_PER_STEP:
                    break
                items, pause = items + 1, 0.0
                outcome = yield from self._pull(progress, seconds)
            if outcome is None:
                yield from self._wait(pause)
                if done := _first_done(self.jobs):
                    return done
                if ticket := _first_done(self._pulls):
                    outcome = yield from self._pulls.pop(ticket).result()
                elif patience is not None and not self._pulls and time.monotonic() - last_news >= patience:
                    return None
                pause = 0.0 if outcome else min(max(2 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if outcome:
                size, last_news = size + len(outcome.value or b""), time.monotonic()
            sandbox.answer(outcome, ticket)
            progress = yield from advance()
        return progress

    def news(self) -> tuple[Pulled, ...]:
        """What has been read from iterators since the last time."""
        news = (self._iterators[key].news(key) for key in self._pulled)
        pulled = tuple(each for each in news if each.items or each.ending)
        self._pulled = self._pulled if self._pulls else {}
        return pulled

    def _pull(self, call: HostCall, seconds: float | None) -> Steps[CallOutcome | None]:
        key, position = call.args
        iterator = self._iterators[key]
        if self._iterators.keeps_items:
            self._pulled[key] = None
        else:
            iterator.forget_before(position)
        if not call.ticket or iterator.known(position):
            return (yield from iterator.read(position, seconds))
        self._pulls[call.ticket] = yield from Job(iterator.read(position, seconds), self._cancel).start()
        return None

    def _wait(self, seconds: float) -> Steps[None]:
        jobs = [*self.jobs.values(), *self._pulls.values()]
        while len(jobs) >= MOST_CALLS_AT_ONCE and not any(job.is_done for job in jobs):
            yield from wait_for_any(jobs, _LONGEST_PAUSE)
        if seconds:
            yield from wait_for_any(jobs, seconds) if jobs else sleep(seconds, self._cancel)


def _first_done(jobs: Mapping[int, Job[CallOutcome]]) -> int:
    return next((ticket for ticket, job in jobs.items() if job.is_done), 0)


def serve(
    sandbox: SteppedSandbox,
    call: HostCall,
    functions: Mapping[str, Tool[..., Any]],
    iterators: Iterators,
    cancel: CancelSignal,
) -> Steps[Execution]:
    """Serve this call and all that follow, outside any agent's run. No function is still running at the end."""

    def advance() -> Steps[Execution | HostCall]:
        while isinstance(progress := (yield from Io(sandbox.advance, sandbox.advance_async)), Output):
            pass
        return progress

    def carry_out(call: HostCall) -> Steps[CallOutcome]:
        tool = functions[call.name]
        return iterators.adopt((yield from tool.call_steps(call.args, call.kwargs)), call.name, tool.timeout)

    calls = OpenCalls(iterators, cancel)
    progress: Execution | HostCall | int | None = call
    while not isinstance(progress, Execution):
        if isinstance(progress, int):
            sandbox.answer((yield from calls.jobs.pop(progress).result()), progress)
            progress = yield from advance()
        elif progress is None or progress.name in (PULL, NO_CALL.name):
            progress = yield from calls.attend(sandbox, progress or NO_CALL, advance)
        elif progress.ticket:
            calls.jobs[progress.ticket] = yield from Job(carry_out(progress), cancel).start()
            progress = NO_CALL
        else:
            sandbox.answer((yield from carry_out(progress)))
            progress = yield from advance()
    for job in calls.jobs.values():
        yield from job.result()
    return progress
