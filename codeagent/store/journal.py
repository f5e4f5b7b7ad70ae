"""The layer that records each step of a run, and answers from the record the steps that it already holds."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar

from codeagent.core.actions import Io, Steps, TimedOut
from codeagent.core.effects import (
    AskApproval,
    CallModel,
    CallTool,
    Delegate,
    Parallel,
    RunCode,
    Spawn,
    WaitUntil,
)
from codeagent.core.errors import (
    AgentError,
    ErrorCode,
    LimitExceeded,
    PauseWanted,
    RunDiverged,
    RunPaused,
    StoreError,
)
from codeagent.core.events import TextDelta
from codeagent.core.execution import READING_MARK, CallOutcome
from codeagent.core.history import MOST_EFFECTS_LISTED
from codeagent.core.hooks import LEARN_FROM_FAILURE
from codeagent.core.model import Reply
from codeagent.core.records import field_values, is_record
from codeagent.core.run import Perform, Run, Step
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.store.alignment import OPTIONAL, Alignment, Place, is_added, path
from codeagent.store.codec import Codec, error_from_json, error_to_json, from_json, to_json
from codeagent.store.records import Json, RunRecord, StepRecord
from codeagent.store.runs import Lease, Runs
from codeagent.store.writer import StepWriter
from codeagent.tools.calls import REPEAT
from codeagent.typed.equality import same_value

P = ParamSpec("P")
T = TypeVar("T")

LEAST_SECONDS = 0.5
_UNMADE = CallOutcome(error_type="ToolError", error_message="The call was refused, and was not made.")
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


class Journal(ABC):
    """Matches the steps of one run with their records. A subclass says what happens at each.

    The agent may have changed since they were made. So a recorded reply stands however the model is asked now, and the
    agent may list other toolsets and ask for other approvals. Any other step must be the one that was recorded.
    """

    def __init__(self, run_id: str, recorded: Iterable[StepRecord], codec: Codec) -> None:
        self.run_id = run_id
        self.codec = codec
        self._records = Alignment(recorded)
        self._calls = self._records.unvisited("CallTool")
        # The sub-agents whose time ran out. They would now get further than they did, since recalling takes none.
        late = (each for each in self._records.unvisited("Failure") if each.effect["error_code"] == "AGENT_TIMEOUT")
        self._timed_out = tuple(f"{path(each.place[:-1])}/" for each in late)
        self._parallel: set[str] = set()
        self._spawned: set[str] = set()
        self._to_settle: dict[str, Callable[[Any, AgentError | None], Steps[Any]]] = {}
        self._halted: AgentError | None = None

    def __call__(self, step: Step, perform: Perform) -> Steps[Any]:
        """The layer inside the interceptors, which sees each effect as they have changed it."""
        is_flow, key = isinstance(step.effect, Parallel | Delegate), step.path
        kind = "CallModel" if isinstance(step.effect, CallModel) else type(step.effect).__name__
        asked = StepRecord(step.path, kind, {} if is_flow else self.codec.effect(step.effect))
        if (aligned := self._records.path_of(asked, lambda each: not self._difference(each, asked))) != key:
            asked, step = replace(asked, step=aligned), replace(step, path=aligned)
        if kind == "CallModel" and step.run.depth:
            asked.effect["agent"] = step.run.agent
        if isinstance(step.effect, Parallel):
            self._parallel.add(step.path)
        if isinstance(step.effect, Spawn):
            self._spawned.add(step.path)
        if is_flow:
            return (yield from perform(step))
        self.check()
        recorded = self._records.visit(step.path)
        if recorded and (difference := self._difference(recorded, asked)):
            self._halt(RunDiverged(self.run_id, step.path, difference))
        if not recorded and step.path.startswith(self._timed_out):
            raise step.run.budget.out_of_time()
        if not recorded and isinstance(step.effect, CallTool) and step.effect.as_text and self._is_bygone(asked):
            beside = (each.effect for each in self._calls if each.place[:-2] == asked.place[:-2])
            return REPEAT if asked.effect in beside else _UNMADE
        if not (recorded and recorded.outcome):
            return (yield from self._take(key, step, perform, asked, recorded))
        if kind == "CallModel" and asked.effect["request"]["messages"] != recorded.effect["request"]["messages"]:
            self.codec.note_unwritten(asked.effect)
        result = yield from self._recall(step, recorded.outcome)
        if recorded.outcome.get("intercepted"):
            self._to_settle[key] = lambda *_: _given(result)
        return result

    def outermost(self, step: Step, perform: Perform) -> Steps[Any]:
        """The layer outside the interceptors. A result is recorded as they leave it, without what they redact."""
        try:
            result = yield from perform(step)
        except AgentError as error:
            if settle := self._to_settle.pop(step.path, None):
                yield from settle(None, error)
            raise
        if settle := self._to_settle.pop(step.path, None):
            result = yield from settle(result, None)
        if isinstance(result, Reply):
            self.codec.note_reply(result.message)
        return result

    @property
    def is_caught_up(self) -> bool:
        return not self._records.still_due()

    def was_denied(self, request: AskApproval, args: Sequence[Any], kwargs: Json) -> bool:
        """Whether a denial of this call is still to be visited. `args` and `kwargs` are as its caller wrote them."""
        now = self.codec.effect(request)["arguments"]
        written = dict(zip(now, args, strict=False)) | kwargs
        denied = (each.effect["arguments"] for each in self._denials(request.tool))
        return any(self._agree(then, now, written) for then in denied)

    def check(self) -> None:
        """Once the journal has failed, nothing more may happen, even if a flow catches the error."""
        if self._halted:
            raise self._halted

    def end(self, run: Run) -> Steps[None]:
        """The flow has ended or paused."""
        yield from ()
        self.check()
        for record in self._records.still_due():
            difference = f"the agent has finished, but the run went on with {record.kind} {clip(record.asked, 300)}"
            raise RunDiverged(self.run_id, record.step, difference)

    @abstractmethod
    def _take(
        self, key: str, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None
    ) -> Steps[Any]:
        """A step with no recorded outcome. `key` is its path as `outermost` knows it."""

    def _denials(self, tool: str | None) -> list[StepRecord]:
        approvals = self._records.unvisited("AskApproval")
        return [each for each in approvals if each.outcome == {"result": False} and each.effect["tool"] == tool]

    def _agree(self, then: Any, now: Any, written: Any) -> bool:
        """Compare validated arguments only where the caller wrote them, since a deploy may change any default."""
        parts = self.codec.unpack(then), self.codec.unpack(now), written
        then, now, written = (field_values(each) if is_record(each) else each for each in parts)
        if isinstance(then, dict) and isinstance(now, dict) and isinstance(written, dict):
            shared = then.keys() & now.keys() & written.keys()
            return all(self._agree(then[key], now[key], written[key]) for key in shared)
        if isinstance(then, list | tuple) and isinstance(now, list | tuple) and isinstance(written, list | tuple):
            return len(then) == len(now) and all(map(self._agree, then, now, written))
        return same_value(then, now) or same_value(then, written)

    def _is_bygone(self, call: StepRecord) -> bool:
        """Whether the model has replied since it asked for this call, which was a repeat or was refused."""
        return any(each.follows(call.place) for each in self._records.unvisited("CallModel"))

    def _recall(self, step: Step, outcome: Json) -> Steps[Any]:
        if "summaries" in outcome:
            step.run.budget.spend(from_json(outcome["summaries"], Usage))
        if "error" in outcome:
            raise error_from_json(outcome["error"])
        result = self.codec.result_from_json(type(step.effect), outcome["result"])
        if isinstance(result, Reply) and result.text and step.run.session.streaming:
            yield from step.run.announce(TextDelta(result.text))
        return result

    def _halt(self, error: AgentError) -> NoReturn:
        self._halted = self._halted or error
        raise self._halted

    def _difference(self, recorded: StepRecord, asked: StepRecord) -> str | None:
        if recorded.kind != asked.kind:
            return f"it was {recorded.kind} and is now {asked.kind}.{_changed_lines(recorded.asked, asked.asked)}"
        then, now = ({}, {}) if asked.kind == "CallModel" else (recorded.effect, asked.effect)
        if asked.kind == "RunCode":  # A later release may read the same file by other lines.
            then, now = (each | {"code": _without_reading(each["code"])} for each in (then, now))
        changed = [name for name, value in then.items() if not self.codec.same(value, now.get(name))]
        if not changed:
            return None
        return f"{asked.kind} differs in its {' and '.join(changed)}.{_changed_lines(recorded.asked, asked.asked)}"


class Replayer(Journal):
    """Performs nothing and writes nothing. Given the agent's `prompt`, it also insists on the same settings."""

    def __init__(
        self, run: RunRecord, recorded: list[StepRecord], codec: Codec, prompt: str | None, *, is_latest: bool
    ) -> None:
        super().__init__(run.run_id, recorded, codec)
        self._run = run
        self._prompt = prompt
        # The parts of a request that hold the library's own wording. Types may be worded anew with a new format.
        self._worded = {"messages", "tools"} | (set() if is_latest else {"output type"})
        self._requests = [record for record in recorded if record.kind == "CallModel"]

    def _difference(self, recorded: StepRecord, asked: StepRecord) -> str | None:
        if self._prompt is None or not asked.kind == recorded.kind == "CallModel":
            return super()._difference(recorded, asked)
        # Any request will do, since the run may have been resumed or forked under other settings.
        now, earlier = asked.effect["request"], [each.effect["request"] for each in self._requests]
        recorded_values = {name: [each[name] for each in earlier if name in each] for name in now.keys() - self._worded}
        changed = sorted(name for name, values in recorded_values.items() if values and now[name] not in values)
        if self._prompt in _system_text(asked) and not any(
            self._prompt in _system_text(each) for each in self._requests
        ):
            changed.append("prompt")
        lines = _changed_lines(recorded.asked, asked.asked)
        return f"CallModel differs in its {' and '.join(changed)}.{lines}" if changed else None

    def _take(
        self, key: str, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None
    ) -> Steps[Any]:
        if asked.kind == "CallHook" and not recorded:
            is_last = asked.effect["name"] == LEARN_FROM_FAILURE
            if is_last or self._run.status == "succeeded" or self._records.is_past(asked.place):
                return _given(None)  # The agent had no such function then.
        elif asked.kind == "ListTools" and not recorded:
            # A replay cannot ask a new server, so it uses the listing recorded at the same position.
            for each in reversed(self._records.gap(asked.place)):
                if each.effect.get("toolset") == asked.effect["toolset"] and each.outcome:
                    return self._recall(step, each.outcome)
            return _given(())
        if asked.kind == "AskApproval" and is_added(asked.place) and not recorded:
            if self._prompt is None and (verdict := self._records.past_verdict(asked)) is not None:
                return _given(verdict)
            step = replace(step, path=path(asked.place[:-2]))
        if self._run.error and self._run.error["type"] == LimitExceeded.__name__:
            raise error_from_json(self._run.error)  # A limit stops a run between steps, and may be one of time.
        if self._run.status in ("succeeded", "failed") and not recorded:
            difference = f"the run had no such step, and now asks for {asked.kind} {clip(asked.asked, 300)}"
            self._halt(RunDiverged(self.run_id, step.path, difference))
        raise StoreError(
            f"Run {self.run_id} is {self._run.status}, and its journal ends at step {step.path}. "
            "Go on with it with agent.resume().",
            code=ErrorCode.RUN_CONFLICT,
        )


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


def _given(value: T) -> Steps[T]:
    yield from ()
    return value


def _without_reading(code: str) -> list[str]:
    return [line for line in code.split("\n") if not line.endswith(READING_MARK)]


def _system_text(record: StepRecord) -> str:
    said = (part for message in record.effect["new"] if message["role"] == "system" for part in message["parts"])
    return "".join(part.get("text", "") for part in said)


def _changed_lines(then: str, now: str) -> str:
    changes = list(difflib.unified_diff(then.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
    return clip("".join(f"\n  {clip(line, 300)}" for line in changes if not line.startswith("@@")), 2000)
