"""Which of a journal's steps still hold when a run is resumed or forked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codeagent.core.effects import CallTool
from codeagent.core.errors import ErrorCode, InputError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.text import clip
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
    """An approval is for one call, so a fork that makes the call again has to ask again."""
    approvals = {step.place for step in steps if step.kind == "AskApproval"}
    paths = {step.step for step in kept}
    again = [step for step in steps if step.kind == "CallTool" and step.step not in paths]

    def is_spent(approval: StepRecord) -> bool:
        # Its call is in the next step of the same flow that is not itself an approval.
        *flow, number = approval.place
        while (*flow, number) in approvals:
            number += 1
        names = (call.effect["name"] for call in again if call.place[: len(flow) + 1] == (*flow, number))
        return approval.effect["tool"] in names or 0 in approval.place  # With a 0, a later agent added it.

    return [step for step in kept if not (step.kind == "AskApproval" and is_spent(step))]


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
