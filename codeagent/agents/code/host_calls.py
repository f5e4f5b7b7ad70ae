"""Runs one piece of code to its end, and serves its host calls.

One flow decides on every call, in the order that the journal keeps. Only the approved calls themselves run at once.
"""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from codeagent.agents.code.ledger import CallRecord, Ledger, Recording
from codeagent.core import sync_driver
from codeagent.core.actions import Steps
from codeagent.core.effects import AttendCode, ContinueCode, Effect, Flow, Join, ReadItem, RunCode, Spawn
from codeagent.core.errors import ToolError
from codeagent.core.execution import NO_CALL, Attended, CallOutcome, Execution, HostCall, Pulled
from codeagent.core.interpreter import intercept, layered, perform
from codeagent.core.response import ToolUse
from codeagent.core.run import Layer, Run, Step
from codeagent.core.sandbox_calls import advance, named_sandbox
from codeagent.sandbox.host_calls import ITEMS_PER_STEP, MOST_CALLS_AT_ONCE, OpenCalls
from codeagent.sandbox.iterators import Iterators
from codeagent.sandbox.symbols import symbol_kind
from codeagent.tools.calls import vetted_use
from codeagent.tools.tool import failure
from codeagent_guest.wire.types import PULL, Handle

T = TypeVar("T")

# How long a thread's call that is out of turn waits for the calls that have to come before it.
SECONDS_OF_PATIENCE = 2.0

_UNCHANGING = frozenset({str, bytes, int, float, bool, type(None)})


class RanDifferently(Exception):
    """Code that was run again did something else. The message says what, as in "it failed"."""


@dataclass(frozen=True, slots=True)
class NewCalls:
    """The calls of code that is neither kept nor discarded yet. `made` are those that no record answered."""

    ledger: Ledger
    all: list[CallRecord]
    made: list[CallRecord] = field(default_factory=list)


class CallServer:
    """The code must first repeat all the recorded calls. Any after those are `new`, or are an error without that.

    The keys of iterators that fail are added to `failed_iterators`.
    """

    def __init__(
        self, run: Run, start: RunCode, recording: Recording, failed_iterators: set[str], new: NewCalls | None = None
    ) -> None:
        if not isinstance(iterators := run.sandboxes.iterators, Iterators):
            iterators = run.sandboxes.iterators = Iterators(keeps_items=True)
        self._iterators = iterators
        self._run = run
        self._start = start
        self._recording = recording
        self._failed_iterators = failed_iterators
        self._new = new
        self._open = OpenCalls(iterators, run.session.cancel)
        self._running: dict[int, HostCall] = {}
        self._undecided: list[HostCall] = []
        self._answers: deque[tuple[CallOutcome, int]] = deque()
        self._is_patient = True

    def execute(self) -> Flow[Execution]:
        try:
            progress = yield from self._start
            while isinstance(progress, HostCall):
                progress = yield from self._serve(progress)
        except Exception:
            yield from self._finish_running_calls()
            raise
        yield from self._finish_running_calls()
        if self._recording.left and not progress.error:
            raise RanDifferently("it left out a call that it had made before")
        return progress

    def _serve(self, call: HostCall) -> Flow[Execution | HostCall]:
        start = self._start
        if call.name not in (PULL, NO_CALL.name):
            self._undecided.append(call)
            yield from self._decide_all()
            call = NO_CALL
        if self._answers and call.name != PULL:
            outcome, ticket = self._answers.popleft()
            return (yield from ContinueCode(outcome, start.quiet, ticket, sandbox=start.sandbox))
        is_stuck = self._undecided and not self._running
        patience = 0.0 if self._answers else SECONDS_OF_PATIENCE if is_stuck else None
        attended = yield from AttendCode(call, self._open, patience, start.quiet, sandbox=start.sandbox)
        for pulled in attended.pulled:
            self._note(pulled)
        if isinstance(attended.progress, Execution | HostCall):
            return attended.progress
        if attended.progress:
            self._answers.append(((yield from self._join(attended.progress)), attended.progress))
        elif patience:
            self._is_patient = False
            yield from self._decide_all()
        return NO_CALL

    def _decide_all(self) -> Flow[None]:
        """Threads may make their calls in another order each time, so one decision may allow another."""
        self._is_patient = self._is_patient and len(self._undecided) <= MOST_CALLS_AT_ONCE
        count = None
        while self._undecided and count != len(self._undecided):
            calls, count, self._undecided = self._undecided, len(self._undecided), []
            for call in calls:
                yield from self._decide(call)

    def _decide(self, call: HostCall) -> Flow[None]:
        may_wait = call.ticket and self._is_patient
        if outcome := self._recording.take(call):
            self._answers.append((outcome, call.ticket))
        elif self._recording.left and may_wait:
            self._undecided.append(call)
        elif self._recording.left or self._new is None:
            raise RanDifferently(f"it called {call.name} in another way than before")
        elif (outcome := self._new.ledger.claim(call)) is None:
            yield from self._make(call)
        elif may_wait and not outcome.may_have_taken_effect:  # A refusal.
            self._undecided.append(call)
        else:
            self._new.all.append(CallRecord(call, outcome))
            self._answers.append((outcome, call.ticket))

    def _make(self, call: HostCall) -> Flow[None]:
        # A copy, since the function may change its arguments and the record must still match.
        if _UNCHANGING.issuperset(map(type, (*call.args, *call.kwargs.values()))):
            args, kwargs = call.args, dict(call.kwargs)
        else:
            args, kwargs = copy.deepcopy((call.args, call.kwargs))
        use = ToolUse(f"host_{len(self._run.log.tool_uses) + 1}", call.name, args, kwargs)
        flow = _copying((yield from vetted_use(self._run, use)))
        if call.ticket:
            self._open.jobs[call.ticket] = (yield from Spawn([flow]))[0]
            self._running[call.ticket] = call
        else:
            self._answers.append((self._recorded(call, (yield from flow)), call.ticket))

    def _join(self, ticket: int) -> Flow[CallOutcome]:
        call = self._running.pop(ticket)
        return self._recorded(call, (yield from Join(self._open.jobs.pop(ticket))))

    def _finish_running_calls(self) -> Flow[None]:
        """The code gets no answer to these, but they may take effect, and so are recorded."""
        errors = []
        for ticket in list(self._running):
            try:
                yield from self._join(ticket)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _recorded(self, call: HostCall, outcome: CallOutcome) -> CallOutcome:
        assert self._new
        if isinstance(outcome.value, Handle):
            screen = partial(_screened_item, self._run, call) if _interceptors(self._run) else None
            self._iterators.expect(outcome.value, call.name, screen)
        self._new.made.append(CallRecord(call, outcome))
        self._new.all.append(CallRecord(call, outcome))
        return outcome

    def _note(self, pulled: Pulled) -> None:
        self._iterators[pulled.iterator].note(pulled)
        if pulled.ending and not pulled.ending.may_have_taken_effect:
            self._failed_iterators.add(pulled.iterator)
        for _ in range(pulled.first // ITEMS_PER_STEP, (pulled.first + len(pulled.items)) // ITEMS_PER_STEP):
            self._run.budget.take_call("tool_calls")


@perform.register(AttendCode)
def _attend(effect: AttendCode, step: Step) -> Steps[Attended]:
    calls: OpenCalls = effect.open_calls
    sandbox, budget = named_sandbox(effect.sandbox, step), step.run.budget

    def seconds_left() -> float | None:
        budget.check_time()
        return budget.hard_timeout()

    go_on = partial(advance, effect.sandbox, step, quiet=effect.quiet)
    progress = yield from calls.attend(sandbox, effect.call, go_on, effect.patience, seconds_left)
    if isinstance(progress, Execution | HostCall) and getattr(progress, "name", None) != PULL:
        # An interceptor that redacts what code gives looks for it in the result of this effect.
        continued = ContinueCode(CallOutcome(), effect.quiet, sandbox=effect.sandbox)
        progress = _intercepted(step.run, step.path, continued, progress)
    return Attended(progress, calls.news())


def _screened_item(run: Run, call: HostCall, item: CallOutcome) -> CallOutcome:
    try:
        return _intercepted(run, "", ReadItem(call.name, call.args, call.kwargs), item)
    except ToolError as refusal:
        return failure(refusal, call.name)


def _interceptors(run: Run) -> list[Layer]:
    return [layer for layer in run.layers if isinstance(layer, partial) and layer.func is intercept]


def _intercepted(run: Run, path: str, effect: Effect[T], result: T) -> T:
    """The result of an effect that is no step of its own, as the interceptors leave it."""

    def given(_: Step) -> Steps[T]:
        yield from ()
        return result

    steps: Steps[T] = layered(_interceptors(run), given)(Step(path, effect, run))
    return sync_driver.finish(steps)


def _copying(flow: Flow[CallOutcome]) -> Flow[CallOutcome]:
    """A function may return a list of its own and change it later."""
    outcome = yield from flow
    if type(outcome.value) in _UNCHANGING:
        return outcome
    try:
        return copy.deepcopy(outcome) if symbol_kind(outcome.value) == "data" else outcome
    except Exception:  # What cannot be copied is not data, and the sandbox will refuse it.
        return outcome
