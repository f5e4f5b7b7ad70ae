"""The journal of a live run, which records its steps and pauses it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.effects import AskApproval, CallTool, RunCode, WaitUntil
from codeagent.core.errors import AgentError, ErrorCode, PauseWanted, RunDiverged, RunPaused, StoreError
from codeagent.core.history import MOST_EFFECTS_LISTED
from codeagent.core.run import Perform, Run, Step
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.store.alignment import OPTIONAL, Place, path
from codeagent.store.codec import Codec, error_to_json, to_json
from codeagent.store.journal import Journal
from codeagent.store.records import Json, StepRecord
from codeagent.store.runs import Lease, Runs
from codeagent.store.writer import StepWriter

P = ParamSpec("P")
T = TypeVar("T")

LEAST_SECONDS = 0.5
_PAUSES = {  # By the kind of step that waits, the most pressing first.
    "CallTool": (
        ErrorCode.TOOL_OUTCOME_UNKNOWN,
        "Find out whether each started call took effect. Then resume with results={step: value} or rerun=[step].",
    ),
    "AskApproval": (
        ErrorCode.APPROVAL_PENDING,
        "Decide with store.approve(run_id, step) or store.deny(run_id, step), then call agent.resume(run_id).",
    ),
    "WaitUntil": (ErrorCode.RUN_WAITING, "Call agent.resume(run_id) then. store.due() lists the runs that are due."),
}


def pause(request: object = None) -> NoReturn:
    """As `approver=`, or called by an approver: stop the run until `Store.approve` or `Store.deny` has decided."""
    raise PauseWanted("A run can pause for approval only if its outermost agent has a store. Give it store=Store(...).")


class Recorder(Journal):
    """Performs what is not recorded yet. `before_effect` precedes the first calls of each tool with side effects."""

    def __init__(
        self,
        runs: Runs,
        lease: Lease,
        recorded: Sequence[StepRecord],
        codec: Codec,
        before_effect: Callable[[], Steps[None]] | None = None,
    ) -> None:
        super().__init__(lease.run_id, recorded, codec)
        self.lease = lease
        self.has_steps = bool(recorded)
        self.writer = StepWriter(runs, lease)
        self._pending: list[StepRecord] = []
        self._stopped: dict[Place, StepRecord] = {}  # By flow: a pending step within it.
        self._before_effect = before_effect
        self._called: Counter[str] = Counter()
        self._has_presumed = False  # Whether an approval was skipped because its call seems to have been made.

    def _paused(self, records: Iterable[StepRecord]) -> RunPaused:
        pending = tuple(sorted(records, key=lambda record: record.place))
        lines = [f"  step {each.step}: {clip(each.asked, 300)} {each.answered}" for each in pending]
        kinds = {each.kind for each in pending}
        code, advice = next((_PAUSES[kind] for kind in _PAUSES if kind in kinds), _PAUSES["AskApproval"])
        return RunPaused("\n".join([f"Run {self.run_id} is paused.", *lines, advice]), pending, code=code)

    def end(self, run: Run) -> Steps[None]:
        if not self._pending:
            yield from super().end(run)
        # Void the open approvals that the agent no longer asks for, and the denials that it has gone past.
        undecided = [each for each in self._records.unvisited("AskApproval") if each.outcome is None]
        for approval in (*undecided, *(each for each in self._records.passed if each.outcome == {"result": False})):
            outcome = (approval.outcome or {"result": None}) | {"void": True}
            yield from self._write(approval.ended(outcome), run, is_written=True)
        if self._pending:
            raise self._paused(self._pending)

    def _take(
        self, key: str, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None
    ) -> Steps[Any]:
        self.has_steps = True
        if self._stopped:
            self._stay_paused(asked.place)
        if recorded:
            if isinstance(step.effect, WaitUntil) or (isinstance(step.effect, AskApproval) and step.run.approver):
                return (yield from self._perform(key, step, perform, recorded, is_written=True))
            self._wait_for(recorded)
        record = StepRecord(asked.step, asked.kind, asked.effect, branches=self._branches(step.path))
        if asked.kind == "CallHook" and asked.effect["name"] != "prompt" and self._records.is_past(record.place):
            return None  # The validator is new, and the run has already gone on with that answer.
        if isinstance(step.effect, AskApproval) and (verdict := self._records.past_verdict(record)) is not None:
            self._has_presumed |= verdict
            return verdict
        tool = step.effect.name if isinstance(step.effect, CallTool) else None
        is_risky = tool is not None and step.run.has_side_effects(tool)
        if isinstance(step.effect, RunCode) and (denials := self._denials(None)):
            self._halt(RunDiverged(self.run_id, denials[0].step, "the code was denied, and would now run"))
        must_keep_order = is_risky or (self._has_presumed and record.kind not in OPTIONAL)
        for other in self._records.in_line_with(record.place, record.branches):
            is_out_of_order = record.follows(other.place) or (must_keep_order and other.follows(record.place))
            if is_out_of_order and other.kind not in OPTIONAL and self._spawners(record) == self._spawners(other):
                difference = f"the run did {other.kind} {clip(other.asked, 300)}, and the agent now takes another way"
                self._halt(RunDiverged(self.run_id, other.step, difference))
        if is_risky:
            # Written first, so that after a crash it is known that the call may have taken effect.
            yield from self._write(record, step.run, is_written=False)
            if self._before_effect and tool and self._called[tool] < MOST_EFFECTS_LISTED:
                self._called[tool] += 1
                yield from self._before_effect()
        return (yield from self._perform(key, step, perform, record, is_written=is_risky))

    def _perform(self, key: str, step: Step, perform: Perform, record: StepRecord, *, is_written: bool) -> Steps[Any]:
        try:
            original = yield from perform(step)
        except PauseWanted:
            if not is_written:
                yield from self._write(record, step.run, is_written=False)
            self._wait_for(record)
        except AgentError as error:
            yield from self._write(record.ended({"error": error_to_json(error)}), step.run, is_written=is_written)
            raise
        self._to_settle[key] = partial(self._settle, step, record, is_written, original)
        return original

    def _settle(
        self, step: Step, record: StepRecord, is_written: bool, original: Any, result: Any, refusal: AgentError | None
    ) -> Steps[Any]:
        if refusal:
            outcome: Json = {"error": error_to_json(refusal)}
        else:
            outcome = {"result": self.codec.result_to_json(type(step.effect), result)}
        if usage := step.run.log.summary_usage.get(step.path):
            outcome["summaries"] = to_json(usage, Usage)
        if refusal or result is not original:
            outcome["intercepted"] = True
        yield from self._write(record.ended(outcome), step.run, is_written=is_written)
        return result

    def _write(self, record: StepRecord, run: Run, *, is_written: bool) -> Steps[None]:
        write, write_async = self.writer.write, self.writer.write_async
        try:
            yield from _in_time(run, partial(write, record, is_written), partial(write_async, record, is_written))
        except StoreError as error:
            self._halt(error)

    def _wait_for(self, record: StepRecord) -> NoReturn:
        """Only this flow stops. Those beside it go on, so that all that needs a decision is found at once."""
        self._pending.append(record)
        place = record.place
        for depth in reversed(range(len(place))):
            if depth not in record.branches:
                self._stopped[place[:depth]] = record
            elif path(place[:depth]) in self._spawned:
                break
        raise self._paused([record])

    def _stay_paused(self, place: Place) -> None:
        """A flow that catches the pause, as with `except Exception`, must not go on as if its step had failed."""
        for depth, number in enumerate(place):
            if (pending := self._stopped.get(place[:depth])) and number > pending.place[depth]:
                raise self._paused([pending])

    def _spawners(self, record: StepRecord) -> set[str]:
        """A spawned flow keeps no order with the steps outside it."""
        return {path(record.place[:depth]) for depth in range(1, len(record.place))} & self._spawned

    def _branches(self, step: str) -> tuple[int, ...]:
        numbers = step.split("/")
        return tuple(depth for depth in range(1, len(numbers)) if "/".join(numbers[:depth]) in self._parallel)


def in_time(run: Run, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
    """Use the database, within the run's limit of time. A little is left for recording that the time ran out."""
    return _in_time(run, partial(work, *args, **kwargs))


def _in_time(run: Run, blocking: Callable[[], T], awaitable: Callable[[], Awaitable[T]] | None = None) -> Steps[T]:
    left = run.budget.hard_timeout()
    try:
        return (yield from Io(blocking, awaitable, seconds=left and max(left, LEAST_SECONDS)))
    except TimedOut:
        raise StoreError("The store gave no answer within the run's limit of time.", retryable=True) from None
