"""Which of a journal's steps still hold when a run is resumed or forked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codeagent.core.effects import CallTool
from codeagent.core.errors import ErrorCode, InputError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.text import clip
from codeagent.store.alignment import is_added
from codeagent.store.codec import Codec
from codeagent.store.records import Json, StepRecord
from codeagent.tools.tool import failure, result_text

_BAD_REPLY_CODES = (
    ErrorCode.VALIDATION_ERROR,
    ErrorCode.LLM_REPLY_CUT_OFF,
    ErrorCode.LLM_REFUSED,
    ErrorCode.LLM_CONTENT_FILTERED,
)


def to_try_again(steps: Sequence[StepRecord], error: Json | None) -> set[str]:
    """The steps whose records would only make a resumed run fail in the same way."""
    again = set()
    for step in steps:
        if step.outcome and step.outcome.keys() == {"error"}:
            later = {other.kind for other in steps if other.follows(step.place)}
            # Code with threads goes on for a while after a call has failed, though that failure ends the run.
            if not later or (step.outcome["error"] == error and "AttendCode" in later and "RunCode" not in later):
                again.add(step.step)
    if error and (error["code"] in _BAD_REPLY_CODES or error["type"] == "CodeFailed"):
        last_call = max((step.place for step in steps if step.kind in ("CallTool", "AskApproval")), default=(0,))
        again |= {step.step for step in steps if step.follows(last_call)}
    return again


def before(steps: Sequence[StepRecord], path: str) -> list[StepRecord]:
    """What a fork at `path` keeps: the steps that came before it or ran beside it."""
    inside = {step.step for step in steps if f"{step.step}/".startswith(f"{path}/")}
    if not inside:
        raise InputError(f"The run has no step {path!r}. store.steps(run_id) lists those it has.")
    place = tuple(map(int, path.split("/")))
    return [step for step in steps if step.step not in inside and not step.follows(place)]


def without_spent_approvals(kept: list[StepRecord], steps: Sequence[StepRecord]) -> list[StepRecord]:
    """An approval is for one call, so a fork has it only together with the record of that call."""
    approvals = {step.place for step in steps if step.kind == "AskApproval"}
    paths = {step.step for step in kept}

    def is_spent(approval: StepRecord) -> bool:
        if (code := approval.effect["code"]) is not None:
            return not any(
                step.kind == "RunCode" and step.effect["code"] == code and step.follows(approval.place) for step in kept
            )
        # Its call is in the next step of the same flow that is not itself an approval.
        *flow, number = approval.place[:-2] if is_added(approval.place) else approval.place
        while (*flow, number) in approvals:
            number += 1
        if any(step.follows((*flow, number)) for step in kept):
            return False
        work = [
            step for step in steps if step.place[: len(flow) + 1] == (*flow, number) and step.place not in approvals
        ]
        own = [step for step in work if step.kind == "CallTool" and step.effect["name"] == approval.effect["tool"]]
        return not work or any(step.step not in paths for step in own or work)

    spent = {
        step.step for step in kept if step.outcome == {"result": True} and step.place in approvals and is_spent(step)
    }
    rest = [step for step in kept if step.step not in spent]
    # A spent approval that kept steps follow must keep its number, so it stays as an undecided one.
    held = [step for step in kept if step.step in spent and any(other.follows(step.place) for other in rest)]
    return [*rest, *(replace(step, outcome=None) for step in held)]


def with_result(steps: Sequence[StepRecord], path: str, value: Any, codec: Codec) -> StepRecord:
    """The step as if its tool had returned `value`, or raised it if it is a `ToolError`."""
    calls = {step.step: step for step in steps if step.kind == "CallTool"}
    if (step := calls.get(path)) is None:
        raise InputError(
            f"Step {path} is no tool call. The run's tool calls are: {clip(', '.join(calls), 200) or 'none'}."
        )
    name = step.effect["name"]
    if isinstance(value, ToolError):
        outcome = failure(value, name)
    else:
        outcome = CallOutcome(result_text(value, name) if step.effect["as_text"] else value)
    return replace(step, outcome={"result": codec.result_to_json(CallTool, outcome)})
