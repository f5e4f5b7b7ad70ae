"""The stored runs of one served agent: their outcomes, the decisions that they wait for, and their threads."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from codeagent.agents.base import BaseAgent
from codeagent.agents.images.encoding import own_texts
from codeagent.agents.images.input import ImageInputAgent
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError
from codeagent.core.messages import Message
from codeagent.core.usage import Usage
from codeagent.identity import agent_marks
from codeagent.serve.contracts import Contract
from codeagent.serve.runs import Call, Failure, Pending, Policy, Reply, failure_by_code, in_store, invalid, sendable

if TYPE_CHECKING:
    from codeagent.store import RunRecord, StepRecord, Store
    from codeagent.store.runs import StoredRun

Status = Literal["running", "paused", "interrupted", "failed", "succeeded"]

MOST_REPEATED_QUESTIONS = 50

_MESSAGES = TypeAdapter(list[Message])
_NEXT = Field(description="Give it as `before` for the next page. Null on the last.")


class StaffRun(BaseModel):
    scope: str | None = Field(description="The caller's id.")
    run_id: str
    agent: str
    thread: str | None
    status: Status
    started: datetime
    title: str
    usage: Usage
    pending: list[Pending]


class StaffPage(BaseModel):
    runs: list[StaffRun]
    next: int | None = _NEXT


class ThreadTurn(BaseModel):
    run_id: str
    status: Status
    started: datetime
    input: str
    output: Any


class ThreadPage(BaseModel):
    turns: list[ThreadTurn]
    next: int | None = _NEXT


class StoredRuns:
    """The runs of any other agent in the store are not found. All methods raise `Failure`."""

    def __init__(self, store: Store, contracts: Sequence[Contract], policy: Policy) -> None:
        self.policy = policy
        self.contracts = {each.agent.name: each for each in contracts}
        self._store = store
        self._rows = store.run_rows
        for agent in (each.agent for each in contracts):
            is_unnamed = agent.name == type(agent).__name__ and type(agent).__module__.startswith("codeagent.")
            if policy.has_deciders and is_unnamed:
                raise ConfigurationError(
                    f"Those who approve this {agent.name}'s runs would reach those of any other in its store. "
                    'Give it a name of its own, as in name="support".'
                )

    # One run.

    async def find(self, run_id: str, scope: str | None) -> StoredRun:
        def get() -> StoredRun:
            with suppress(InputError):  # No run has such a name.
                if run := self._rows.find(run_id, scope, self._agents()):
                    return run
            raise failure_by_code(ErrorCode.RUN_NOT_FOUND, None)

        return await in_store(get)

    async def outcome(self, run: StoredRun) -> Reply:
        """What the request that started the run would get now."""
        record, call = run.record, self._call(run.record)
        if record.status == "failed":
            raise failure_by_code(ErrorCode((record.error or {})["code"]), record.run_id)
        if record.status != "succeeded":
            waiting = await in_store(partial(self._waiting, run.key, record))
            return call.unfinished(record.status, record.usage, waiting)
        # There is no kept reply if the app's own code ran or resumed it.
        return await in_store(partial(self._kept_reply, run.key)) or await call.resume({}, ())

    async def decide(self, run: StoredRun, step: str, approved: bool) -> None:
        is_waiting = step.isprintable() and await in_store(partial(self._rows.decide, run.key, step, approved))
        if not is_waiting:
            message = "No approval waits at this step. It may have been decided already."
            raise Failure(409, ErrorCode.RUN_CONFLICT, message, run_id=run.record.run_id)

    async def resume(self, run: StoredRun, results: Mapping[str, Any], rerun: Collection[str]) -> Reply:
        if run.record.status == "succeeded":
            return await self.outcome(run)
        waiting = await in_store(partial(self._waiting, run.key, run.record))
        if {*results, *rerun} - {step.step for step in waiting if step.kind == "CallTool"}:
            raise invalid("`results` and `rerun` take only the pending steps whose reason is outcome_unknown.")
        return await self._call(run.record).resume(results, rerun)

    async def go_on(self, run: StoredRun, decisions: Mapping[str, bool]) -> Reply:
        """For the run's own caller, who can resume it only when no step waits. A repeated decision is ignored."""
        if not (self.policy.has_deciders and run.record.status in ("paused", "interrupted")):
            return await self.outcome(run)

        def is_decided() -> bool:
            for step in self._waiting(run.key, run.record):
                if step.step in decisions:
                    self._rows.decide(run.key, step.step, decisions[step.step])
            waiting = self._waiting(run.key, run.record)
            return all(step.kind == "WaitUntil" for step in waiting)  # A run that is not due yet pauses again.

        return await (self.resume(run, {}, ()) if await in_store(is_decided) else self.outcome(run))

    def questions(self, run: StoredRun) -> list[str]:
        """The user's own words. A thread's messages will not do, as they hold instructions and a `code_prefix` too."""
        agent = self.contracts[run.record.agent].agent
        if agent.input_type not in (None, str):
            return []
        if (asked := run.opening.get("asked")) and isinstance(agent, ImageInputAgent):
            return ["\n".join(own_texts(each.parts)) for each in _MESSAGES.validate_python(asked)]
        return [] if asked and type(agent).input_messages is not BaseAgent.input_messages else run.questions

    def _agents(self) -> dict[str, dict[str, str]]:
        return {name: agent_marks(each.agent, is_served=True) for name, each in self.contracts.items()}

    def _call(self, record: RunRecord) -> Call:
        return replace(self.contracts[record.agent].call(None, record.scope, record.thread), run_id=record.run_id)

    def _waiting(self, key: int, record: RunRecord) -> list[StepRecord]:
        if record.status in ("running", "succeeded"):
            return []
        return [step for step in self._rows.steps(key) if step.outcome is None]

    def _kept_reply(self, key: int) -> Reply | None:
        text = self._rows.reply(key)
        return None if text is None else Reply(json.loads(text), text.encode())

    # Many runs.

    async def for_staff(self, status: Status, before: int | None, limit: int) -> StaffPage:
        def listed(key: int, record: RunRecord) -> StaffRun:
            pending = [Pending.of(step, in_full=True) for step in self._waiting(key, record)]
            fields = {name: getattr(record, name) for name in StaffRun.model_fields if name != "pending"}
            return StaffRun(**sendable(fields), pending=pending)

        def read() -> StaffPage:
            page, following = self._page(before, limit, status=status)
            return StaffPage(runs=[listed(*each) for each in page], next=following)

        return await in_store(read)

    async def thread(self, key: int, before: int | None, limit: int) -> ThreadPage:
        """The latest turns, in the order in which they were asked."""
        page, following = await in_store(partial(self._page, before, limit, thread=key))
        turns = [await self._turn(record) for _, record in reversed(page) if not record.forked_from]
        return ThreadPage(turns=turns, next=following)

    async def delete_thread(self, name: str, scope: str) -> None:
        await in_store(partial(self._store.delete_thread, name, scope=scope))

    async def latest_questions(self, thread: str, scope: str, among: set[str]) -> set[str]:
        """What the thread's latest runs were asked, back to the first that was asked something else."""

        def read() -> set[str]:
            asked: set[str] = set()
            for record in self._store.runs(scope=scope, thread=thread, limit=MOST_REPEATED_QUESTIONS):
                run = self._rows.find(record.run_id, scope, self._agents())
                if run is None or not (questions := set(self.questions(run))) <= among:
                    break
                asked |= questions
            return asked

        return await in_store(read)

    async def _turn(self, record: RunRecord) -> ThreadTurn:
        run, output = await self.find(record.run_id, record.scope), None
        if run.record.status == "succeeded":
            try:
                output = (await self.outcome(run)).data["output"]
            except Failure as failure:  # One run that can no longer be replayed must not hide the others.
                if failure.problem.code == ErrorCode.STORE_UNAVAILABLE:
                    raise
        input = sendable("\n".join(self.questions(run)))
        return ThreadTurn(
            run_id=record.run_id, status=run.record.status, started=record.started, input=input, output=output
        )

    def _page(self, before: int | None, limit: int, **where: Any) -> tuple[list[tuple[int, RunRecord]], int | None]:
        rows = list(self._rows.page(self._agents(), before, limit + 1, **where).items())
        return rows[:limit], rows[limit - 1][0] if len(rows) > limit else None
