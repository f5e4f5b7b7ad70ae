"""Which of a journal's steps still hold when a run is resumed or forked."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codeagent.core.effects import CallTool
from codeagent.core.errors import ErrorCode, InputError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.hooks import LEARN_FROM_FAILURE, RECALLING
from codeagent.core.text import clip
from codeagent.store.alignment import Place, is_added
from codeagent.store.codec import Codec
from codeagent.store.plans import dependents
from codeagent.store.records import Json, StepRecord
from codeagent.tools.tool import failure, result_text

_LASTING = ("CallTool", "AskApproval", "ReadClock", "WaitUntil", "StartAgent", "StartPlan", "EndTask", "Recovery")
_BAD_REPLY_CODES = (
    ErrorCode.VALIDATION_ERROR,
    ErrorCode.LLM_REPLY_CUT_OFF,
    ErrorCode.LLM_REFUSED,
    ErrorCode.LLM_CONTENT_FILTERED,
)


def to_try_again(steps: Sequence[StepRecord], error: Json | None) -> set[str]:
    """The steps whose records would only make a resumed run fail in the same way. `steps` are in their order."""
    has_failed = error is not None and error["type"] != "RunPaused"
    again = {step.step for step in steps if _is_hook(step, LEARN_FROM_FAILURE)}
    steps = [step for step in steps if step.step not in again]
    again |= _bad_replies(steps, ()) if error and _is_bad_reply(error["type"], error["code"]) else set()
    has_threads = any(step.kind == "AttendCode" for step in steps)
    latest: dict[Place, int] = {}  # By flow: the number of its last step, among those that have been looked at.
    for index, step in reversed(list(enumerate(steps))):
        place = step.place
        is_last = all(latest.get(place[:depth], 0) <= number for depth, number in enumerate(place))
        if is_last and step.kind == "Failure":
            again.add(step.step)
            if has_failed and _is_bad_reply(step.effect["type"], step.effect["error_code"]):
                first = bisect_left(steps, place[:-1], key=lambda each: each.place)
                again |= _bad_replies(steps[first:index], place[:-1])
            continue
        # A workflow may have dealt with a function's failure, so that is tried again only if the run failed.
        outcome = step.outcome or {}
        is_error = outcome.keys() == {"error"} and (has_failed or step.kind != "CallTool")
        if is_error and (is_last or (has_threads and outcome["error"] == error and _code_went_on(steps, step))):
            again.add(step.step)
        for depth, number in enumerate(place):
            if depth not in step.branches:
                latest.setdefault(place[:depth], number)
    return again


def _is_hook(step: StepRecord, *names: str) -> bool:
    return step.kind == "CallHook" and step.effect["name"] in names


def _is_bad_reply(error_type: str, code: str) -> bool:
    return code in _BAD_REPLY_CODES or error_type == "CodeFailed"


def _bad_replies(steps: Sequence[StepRecord], flow: Place) -> set[str]:
    """Of one agent's steps, those since the last that must stand. A workflow's agents answer for their own."""
    lasting = [step.place for step in steps if step.kind in _LASTING or _is_hook(step, *RECALLING)]
    agents = (step.place[:-1] for step in steps if step.kind == "StartAgent")
    last = max([(0,), *lasting, *((*each, sys.maxsize) for each in agents if each != flow)])
    return {step.step for step in steps if step.follows(last)}


def _code_went_on(steps: Sequence[StepRecord], call: StepRecord) -> bool:
    """Code with threads goes on for a while after a call has failed, though that failure ends the run."""
    later = {step.kind for step in steps if step.follows(call.place)}
    return "AttendCode" in later and "RunCode" not in later


def before(steps: Sequence[StepRecord], path: str) -> list[StepRecord]:
    """What a fork at `path` keeps: the steps that came before it, or ran beside it without depending on it."""
    inside = {step.step for step in steps if f"{step.step}/".startswith(f"{path}/")}
    if not inside:
        raise InputError(f"The run has no step {path!r}. store.steps(run_id) lists those it has.")
    place = tuple(map(int, path.split("/")))
    tasks = set(dependents(steps, place))
    inside |= {step.step for step in steps if any(step.place[:depth] in tasks for depth in range(len(step.place)))}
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
    return step.ended({"result": codec.result_to_json(CallTool, outcome)})
