"""The layer that matches each step of a run with its record, and answers from there the steps that it holds."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from codeagent.core.actions import Steps
from codeagent.core.effects import AskApproval, CallModel, CallTool, Delegate, Parallel, RunCode, Spawn
from codeagent.core.errors import AgentError, RunDiverged
from codeagent.core.events import TextDelta
from codeagent.core.execution import READING_MARK, CallOutcome
from codeagent.core.model import Reply
from codeagent.core.records import field_values, is_record
from codeagent.core.run import Perform, Run, Step
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.store.alignment import Alignment, path
from codeagent.store.codec import Codec, error_from_json, from_json
from codeagent.store.records import Json, StepRecord
from codeagent.tools.calls import REPEAT
from codeagent.typed.equality import same_value

T = TypeVar("T")

_UNMADE = CallOutcome(error_type="ToolError", error_message="The call was refused, and was not made.")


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
        if isinstance(step.effect, RunCode) and READING_MARK in step.effect.code:
            asked.effect["read options"] = getattr(step.run.runtime, "read_options", None)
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
            self._to_settle[key] = lambda *_: given(result)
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
            return f"it was {recorded.kind} and is now {asked.kind}.{changed_lines(recorded.asked, asked.asked)}"
        then, now = ({}, {}) if asked.kind == "CallModel" else (recorded.effect, asked.effect)
        # A later release may write other lines for the same options. Before format 4, no options were recorded.
        if asked.kind == "RunCode" and then.get("read options", True):
            then, now = (each | {"code": _without_reading(each["code"])} for each in (then, now))
        changed = [name for name, value in then.items() if not self.codec.same(value, now.get(name))]
        if not changed:
            return None
        return f"{asked.kind} differs in its {' and '.join(changed)}.{changed_lines(recorded.asked, asked.asked)}"


def given(value: T) -> Steps[T]:
    yield from ()
    return value


def _without_reading(code: str) -> list[str]:
    return [line for line in code.split("\n") if not line.endswith(READING_MARK)]


def changed_lines(then: str, now: str) -> str:
    changes = list(difflib.unified_diff(then.splitlines(), now.splitlines(), n=0, lineterm=""))[2:]
    return clip("".join(f"\n  {clip(line, 300)}" for line in changes if not line.startswith("@@")), 2000)
