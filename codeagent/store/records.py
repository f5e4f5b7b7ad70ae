"""What a store gives back."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from codeagent.core.events import TaskStatus
from codeagent.core.text import clip
from codeagent.core.usage import Usage

RunStatus = Literal["running", "paused", "interrupted", "failed", "succeeded"]
Json = dict[str, Any]

_OPEN = {"AskApproval": "(waits for approval)", "WaitUntil": "(waits)"}


@dataclass(frozen=True, slots=True)
class RunRecord:
    """`title` is the start of the last question. `usage` and `error` date from the run's latest end or pause."""

    run_id: str
    agent: str
    status: RunStatus
    title: str
    started: datetime
    usage: Usage
    error: Json | None
    thread: str | None
    forked_from: str | None
    scope: str | None = None
    score: float | None = None  # What `Prompts.score` gave it.


@dataclass(frozen=True, slots=True)
class ThreadRecord:
    name: str
    turns: int
    updated: datetime


@dataclass(frozen=True, slots=True)
class TaskRecord:
    """A plan's task. A subtask is named as in `parent/child`, and the paths of a task's steps start with `step`."""

    name: str
    agent: str
    after: tuple[str, ...]
    status: TaskStatus
    step: str


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One effect, as JSON. `outcome` is `{"result": ...}` or `{"error": ...}`, or None while the step is open.

    `branches` says which numbers of the path `step`, counted from 0, tell parallel flows apart.
    """

    step: str
    kind: str
    effect: Json
    outcome: Json | None = None
    branches: tuple[int, ...] = field(default=(), repr=False)

    @property
    def place(self) -> tuple[int, ...]:
        return tuple(map(int, self.step.split("/")))

    @property
    def is_due(self) -> bool:
        """Whether it is a wait whose time has come."""
        return self.kind == "WaitUntil" and datetime.fromisoformat(self.effect["time"]).timestamp() <= time.time()

    @property
    def arguments(self) -> Json:
        """Those of a call or a request for approval, by name or position. What JSON cannot hold is in words."""
        call = self.effect
        given = call["arguments"] if "arguments" in call else dict(enumerate(call["args"])) | call["kwargs"]
        return {str(name): value["shown"] if is_tagged(value) else value for name, value in given.items()}

    def ended(self, outcome: Json) -> StepRecord:
        return StepRecord(self.step, self.kind, self.effect, outcome, self.branches)

    def follows(self, place: tuple[int, ...]) -> bool:
        """Whether it started after the step at `place` had ended, as opposed to before it or beside it."""
        for depth, (mine, theirs) in enumerate(zip(self.place, place, strict=False)):
            if mine != theirs:
                return mine > theirs and depth not in self.branches
        return False

    @property
    def asked(self) -> str:
        """The effect in words."""
        match self.kind, self.effect:
            case "CallModel", effect:
                return "\n".join(f"{each['role']}: {_message(each)}" for each in effect["new"])
            case "CallTool", call:
                return _call(call["name"], call["args"], call["kwargs"])
            case _, {"code": str(code)}:
                return code
            case "AskApproval", request:
                return _call(request["tool"], [], request["arguments"])
            case "StartAgent", start:
                return str(start["agent"])
            case "WaitUntil", wait:
                return f"until {wait['time']}"
        return ", ".join(f"{name}={_value(value)}" for name, value in self.effect.items())

    @property
    def answered(self) -> str:
        """The outcome in words."""
        if self.outcome is None:
            return _OPEN.get(self.kind, "(started; outcome unknown)")
        if error := self.outcome.get("error"):
            return f"{error['code']}: {error['message']}"
        match self.kind, self.outcome["result"]:
            case "AttendCode", {"progress": progress, "pulled": pulled}:
                count = sum(len(each["items"]) for each in pulled)
                then = replace(self, kind="RunCode", outcome={"result": progress})
                lead = f"reads {count} items; " if count else ""
                return lead + (then.answered if isinstance(progress, dict) else "waits")
            case "RunCode" | "ContinueCode", {"name": "" | "<next>" as name}:
                return "asks for an item" if name else "waits"
            case "CallModel", reply:
                return _message(reply["message"])
            case "CallTool", {"error_type": str(kind), "error_message": message}:
                return f"{kind}: {message}"
            case "CallTool", {"value": value}:
                return str(value) if self.effect["as_text"] else _value(value)
            case "RunCode" | "ContinueCode", {"name": name, "args": args, "kwargs": kwargs}:
                return f"calls {_call(name, args, kwargs)}"
            case "RunCode" | "ContinueCode", {"stdout": stdout, "error": {"type": kind, "message": message}}:
                return f"{stdout}{kind}: {message}"
            case "RunCode" | "ContinueCode", done:
                return f"{done['stdout']}{done['preview'] or _value(done['value'])}"
        return "" if self.outcome["result"] is None else _value(self.outcome["result"])


@dataclass(frozen=True, slots=True)
class Difference:
    """A step at which two runs differ. A side is None if that run has no such step."""

    step: str
    left: StepRecord | None
    right: StepRecord | None


def _message(message: Json) -> str:
    return "\n".join(_part(part) for part in message["parts"] if part["kind"] != "reasoning")


def _part(part: Json) -> str:
    if part["kind"] == "tool_call":
        return f"calls {part['name']} {part['arguments']}"
    return str(part.get("text", part.get("content", f"({part['kind']})")))


def _call(name: str, args: list[Any], kwargs: Json) -> str:
    return f"{name}({', '.join([*map(_value, args), *(f'{key}={_value(each)}' for key, each in kwargs.items())])})"


def _value(value: Any) -> str:
    return str(value["shown"]) if is_tagged(value) else clip(repr(value), 10_000)


def is_tagged(value: Any) -> bool:
    return isinstance(value, dict) and "$tagged" in value
