"""The layer that records each step of a run, and answers from the record the steps that it already holds."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from codeagent.core.actions import Io, Steps
from codeagent.core.effects import (
    AskApproval,
    CallModel,
    CallTool,
    Delegate,
    Parallel,
)
from codeagent.core.errors import (
    AgentError,
    ConfigurationError,
    ErrorCode,
    LimitExceeded,
    RunDiverged,
    RunPaused,
    StoreError,
)
from codeagent.core.events import TextDelta
from codeagent.core.model import Reply
from codeagent.core.run import Perform, Step
from codeagent.core.text import clip
from codeagent.store.codec import Codec, error_from_json, error_to_json
from codeagent.store.records import Json, RunRecord, StepRecord
from codeagent.store.runs import Lease, Runs


class _PauseWanted(ConfigurationError):
    """Raised by `pause`, for the journal to catch. The caller sees this error only if the run has no journal."""


def pause(request: object = None) -> NoReturn:
    """As `approver=`, or called by an approver: stop the run until `Store.approve` or `Store.deny` has decided."""
    raise _PauseWanted(
        "A run can pause for approval only if its outermost agent has a store. Give it store=Store(...)."
    )


class Journal(ABC):
    """Matches the steps of one run with their records. A subclass says what happens at each."""

    def __init__(self, run_id: str, recorded: Iterable[StepRecord], codec: Codec) -> None:
        self.run_id = run_id
        self.codec = codec
        self._unvisited = {record.step: record for record in recorded}
        self._parallel: set[str] = set()
        self._halted: AgentError | None = None

    def __call__(self, step: Step, perform: Perform) -> Steps[Any]:
        if isinstance(step.effect, Parallel):
            self._parallel.add(step.path)
        if isinstance(step.effect, Parallel | Delegate):
            return (yield from perform(step))
        self.check()
        recorded = self._unvisited.pop(step.path, None)
        kind = "CallModel" if isinstance(step.effect, CallModel) else type(step.effect).__name__
        asked = StepRecord(step.path, kind, self.codec.effect(step.effect))
        if recorded and (difference := self._difference(recorded, asked)):
            self._halt(RunDiverged(self.run_id, step.path, difference))
        result = yield from self._take(step, perform, asked, recorded)
        if isinstance(result, Reply):
            self.codec.note_reply(result.message)
        return result

    def check(self) -> None:
        """Once the journal has failed, nothing more may happen, even if a flow catches the error."""
        if self._halted:
            raise self._halted

    def check_end(self) -> None:
        self.check()
        for record in self._unvisited.values():
            difference = f"the agent has finished, but the run went on with {record.kind} {clip(record.asked, 300)}"
            raise RunDiverged(self.run_id, record.step, difference)

    @abstractmethod
    def _take(self, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None) -> Steps[Any]: ...

    def _recall(self, step: Step, outcome: Json) -> Steps[Any]:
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
        # A reply that a fork took over has an empty "request", and so stands whatever is asked now.
        then, now = (each.effect["request"] if each.kind == "CallModel" else each.effect for each in (recorded, asked))
        changed = [name for name, value in then.items() if not self.codec.same(value, now.get(name))]
        if not changed:
            return None
        return f"{asked.kind} differs in its {' and '.join(changed)}.{_changed_lines(recorded.asked, asked.asked)}"


class Replayer(Journal):
    """Performs nothing and writes nothing."""

    def __init__(self, run: RunRecord, recorded: Iterable[StepRecord], codec: Codec) -> None:
        super().__init__(run.run_id, recorded, codec)
        self._run = run

    def _take(self, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None) -> Steps[Any]:
        if recorded and recorded.outcome:
            return self._recall(step, recorded.outcome)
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
    """Performs what is not recorded yet."""

    def __init__(self, runs: Runs, lease: Lease, recorded: Iterable[StepRecord], codec: Codec) -> None:
        super().__init__(lease.run_id, recorded, codec)
        self.lease = lease
        self._runs = runs
        self._pending: list[StepRecord] = []

    def paused(self) -> RunPaused:
        pending = tuple(sorted(self._pending, key=lambda record: record.place))
        lines = [f"  step {each.step}: {clip(each.asked, 300)} {each.answered}" for each in pending]
        unknown = any(each.kind == "CallTool" for each in pending)
        advice = (
            "Find out whether each started call took effect. Then resume with results={step: value} or rerun=[step]."
            if unknown
            else "Decide with store.approve(run_id, step) or store.deny(run_id, step), then call agent.resume(run_id)."
        )
        message = "\n".join([f"Run {self.run_id} is paused.", *lines, advice])
        return RunPaused(message, pending, code=ErrorCode.TOOL_OUTCOME_UNKNOWN if unknown else None)

    def check_end(self) -> None:
        if self._pending:
            raise self.paused()
        super().check_end()

    def _take(self, step: Step, perform: Perform, asked: StepRecord, recorded: StepRecord | None) -> Steps[Any]:
        if recorded is None:
            return (yield from self._record(step, perform, replace(asked, branches=self._branches(step.path))))
        if recorded.outcome is None:
            if isinstance(step.effect, AskApproval) and step.run.approver:
                return (yield from self._perform(step, perform, recorded, is_written=True))
            self._wait_for(recorded)
        return (yield from self._recall(step, recorded.outcome))

    def _record(self, step: Step, perform: Perform, record: StepRecord) -> Steps[Any]:
        # Written first, so that after a crash it is known that the call may have taken effect.
        is_risky = isinstance(step.effect, CallTool) and step.run.has_side_effects(step.effect.name)
        if is_risky:
            yield from self._write(record, is_written=False)
        return (yield from self._perform(step, perform, record, is_written=is_risky))

    def _perform(self, step: Step, perform: Perform, record: StepRecord, *, is_written: bool) -> Steps[Any]:
        try:
            result = yield from perform(step)
        except _PauseWanted:
            if not is_written:
                yield from self._write(record, is_written=False)
            self._wait_for(record)
        except AgentError as error:
            yield from self._write(replace(record, outcome={"error": error_to_json(error)}), is_written=is_written)
            raise
        outcome = {"result": self.codec.result_to_json(type(step.effect), result)}
        yield from self._write(replace(record, outcome=outcome), is_written=is_written)
        return result

    def _write(self, record: StepRecord, *, is_written: bool) -> Steps[None]:
        try:
            yield from Io(partial(self._runs.end_step if is_written else self._runs.add_step, self.lease, record))
        except StoreError as error:
            self._halt(error)

    def _wait_for(self, record: StepRecord) -> NoReturn:
        """Only this flow stops. Those beside it go on, so that all that needs a decision is found at once."""
        self._pending.append(record)
        raise self.paused()

    def _branches(self, path: str) -> tuple[int, ...]:
        numbers = path.split("/")
        return tuple(depth for depth in range(1, len(numbers)) if "/".join(numbers[:depth]) in self._parallel)


def _changed_lines(then: str, now: str) -> str:
    changes = list(difflib.unified_diff(then.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
    return clip("".join(f"\n  {clip(line, 300)}" for line in changes if not line.startswith("@@")), 2000)
