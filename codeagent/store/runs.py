"""The rows of runs and their steps. Only the holder of a run's lease can write to it."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from codeagent.core.background import in_thread
from codeagent.core.errors import ErrorCode, StoreError
from codeagent.core.run import new_id
from codeagent.core.usage import Usage
from codeagent.store.database import Database
from codeagent.store.records import Json, RunRecord, RunStatus, StepRecord
from codeagent.store.tables import checked, checked_limit, runs, scope_key, steps, threads, trials

Agents = Mapping[str, Mapping[str, str]]  # The `agent_marks` of each, by name.

RENEWALS_PER_LEASE = 5

_HELD = sa.and_(runs.c.id == sa.bindparam("key"), runs.c.owner == sa.bindparam("holder"))
_STEP_FIELDS = ("path", "branches", "kind", "effect", "outcome")
# One statement checks the lease and writes. The share lock makes a takeover wait for the write, and so see it.
_ADD_STEP = (
    steps.insert()
    .from_select(
        ["run", *_STEP_FIELDS],
        sa.select(runs.c.id, *(sa.bindparam(name, type_=sa.Text) for name in _STEP_FIELDS))
        .where(_HELD)
        .with_for_update(read=True),
    )
    .execution_options(preserve_rowcount=True)
)
_END_STEP = (
    steps.update()
    .where(
        steps.c.run == sa.select(runs.c.id).where(_HELD).with_for_update(read=True).scalar_subquery(),
        steps.c.path == sa.bindparam("step"),
    )
    .values(outcome=sa.bindparam("ending"))
)
_CHANGE_RUN = runs.update().where(_HELD)


@dataclass(frozen=True, slots=True)
class StoredRun:
    """`opening` holds what the run started from: its input, and the part of its thread that it was shown."""

    key: int
    record: RunRecord
    thread: int | None
    opening: Json
    lease_until: float | None

    @property
    def questions(self) -> list[str]:
        return questions_in(self.opening.get("asked") or self.opening.get("input"))


@dataclass(frozen=True, slots=True)
class Lease:
    key: int
    holder: str
    run_id: str


class Runs:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self._database = database
        self._renewals: dict[int, _Renewals] = {}  # By process id: a fork inherits neither leases nor threads.
        self._expiry = database.now + lease_seconds
        self._create = (
            database.insert(runs)
            .values(status="running", started=database.now, lease_until=self._expiry)
            .on_conflict_do_nothing()
            .execution_options(preserve_rowcount=True)
        )
        abandoned = sa.and_(runs.c.status == "running", runs.c.lease_until < database.now)
        score = sa.select(sa.func.avg(trials.c.score)).where(
            trials.c.scope == runs.c.scope, trials.c.run_id == runs.c.run_id
        )
        self._listing = sa.select(
            *runs.c["id", "scope", "run_id", "thread", "started", "label", "ending", "lease_until"],
            sa.case((abandoned, "interrupted"), else_=runs.c.status).label("status"),
            threads.c.name.label("thread_name"),
            score.scalar_subquery().label("score"),
        ).outerjoin_from(runs, threads)

    # Reading.

    def find(self, run_id: str, scope: str | None, agents: Agents | None = None) -> StoredRun | None:
        query = self._listing.add_columns(runs.c.opening).where(_named(run_id, scope))
        row = self._database.first(query.where(_made_by(agents)) if agents else query)
        if row is None:
            return None
        return StoredRun(row.id, _run_record(row), row.thread, json.loads(row.opening), row.lease_until)

    def get(self, run_id: str, scope: str | None) -> StoredRun:
        if (run := self.find(run_id, scope)) is None:
            where = "without a scope" if scope is None else f"in the scope {scope!r}"
            raise StoreError(f"The store has no run {run_id!r} {where}.", code=ErrorCode.RUN_NOT_FOUND)
        return run

    def recent(
        self, scope: str | None, thread: str | None, status: RunStatus | None, limit: int | None
    ) -> list[RunRecord]:
        query = self._listing.where(runs.c.scope == scope_key(scope))
        if thread is not None:
            query = query.where(threads.c.name == checked(thread, "thread"))
        return list(self._newest(query, status, limit).values())

    def due(self, scope: str | None, every_scope: bool) -> list[RunRecord]:
        waits = self._listing.add_columns(steps).join_from(runs, steps).order_by(runs.c.id)
        waits = waits.where(runs.c.status == "paused", sa.true() if every_scope else runs.c.scope == scope_key(scope))
        rows = self._database.rows(waits.where(steps.c.kind == "WaitUntil", steps.c.outcome.is_(None)))
        return list({row.id: _run_record(row) for row in rows if _step_record(row).is_due}.values())

    def page(
        self,
        agents: Agents,
        before: int | None,
        limit: int,
        *,
        status: RunStatus | None = None,
        thread: int | None = None,
    ) -> dict[int, RunRecord]:
        """These agents' runs in every scope, by key and the newest first. Their keys are less than `before`."""
        query = self._listing.where(_made_by(agents))
        if before is not None:
            query = query.where(runs.c.id < before)
        if thread is not None:
            query = query.where(runs.c.thread == thread)
        return self._newest(query, status, limit)

    def _newest(self, query: sa.Select[Any], status: RunStatus | None, limit: int | None) -> dict[int, RunRecord]:
        if status is not None:
            indexed = runs.c.status == status if status != "interrupted" else runs.c.status.in_([status, "running"])
            query = query.where(indexed, query.selected_columns.status == status)
        rows = self._database.rows(query.order_by(runs.c.id.desc()).limit(checked_limit(limit)))
        return {row.id: _run_record(row) for row in rows}

    def reply(self, key: int) -> str | None:
        return self._database.scalar(sa.select(runs.c.reply).where(runs.c.id == key))

    def steps(self, key: int) -> list[StepRecord]:
        rows = self._database.rows(steps.select().where(steps.c.run == key))
        return sorted(map(_step_record, rows), key=lambda step: step.place)

    # Changes that need no lease.

    def keep_reply(self, run_id: str, scope: str | None, reply: str) -> None:
        self._database.change(runs.update().where(_named(run_id, scope)).values(reply=reply))

    def decide(self, key: int, step: str, approved: bool) -> bool:
        waiting = steps.update().where(
            steps.c.run == key, steps.c.path == step, steps.c.kind == "AskApproval", steps.c.outcome.is_(None)
        )
        return self._database.change(waiting.values(outcome=json.dumps({"result": approved})))

    # Leases.

    def create(
        self, run_id: str, scope: str | None, thread: int | None, label: Json, opening: Json, kept: list[StepRecord]
    ) -> Lease | None:
        """None if the run exists already."""
        holder = new_id()
        row = {"scope": scope_key(scope), "run_id": checked(run_id, "run_id"), "thread": thread, "owner": holder}
        with self._database.transaction() if kept else self._database.connect() as connection:
            made = connection.execute(self._create, row | {"label": json.dumps(label), "opening": json.dumps(opening)})
            key = made.inserted_primary_key[0] if made.rowcount and made.inserted_primary_key else None
            if key is not None and kept:
                connection.execute(steps.insert(), [{"run": key, **_step_row(step)} for step in kept])
        return None if key is None else Lease(key, holder, run_id)

    def claim(self, run: StoredRun) -> Lease | None:
        """None if the run has succeeded, or its lease has not run out."""
        holder = new_id()
        is_free = sa.or_(runs.c.owner.is_(None), runs.c.lease_until < self._database.now)
        take = runs.update().where(runs.c.id == run.key, runs.c.status != "succeeded", is_free)
        taken = self._database.change(take.values(status="running", owner=holder, lease_until=self._expiry))
        return Lease(run.key, holder, run.record.run_id) if taken else None

    def write_steps(self, lease: Lease, added: Iterable[StepRecord] = (), ended: Iterable[StepRecord] = ()) -> None:
        """Add rows for some steps, and give others their outcomes, in one commit."""
        held = {"key": lease.key, "holder": lease.holder}
        changes = [(_ADD_STEP, held | _step_row(step)) for step in added]
        endings = [(_END_STEP, held | {"step": step.step, "ending": json.dumps(step.outcome)}) for step in ended]
        if not self._database.change_rows([*changes, *endings]):
            raise _lost(lease)

    def reopen(self, lease: Lease, dropped: Iterable[str]) -> None:
        """Forget some steps, and how the run last ended."""
        with self._database.transaction() as connection:
            _as_holder(connection, lease, ending=None)
            if paths := [{"step": path} for path in dropped]:
                each = steps.delete().where(steps.c.run == lease.key, steps.c.path == sa.bindparam("step"))
                connection.execute(each, paths)

    def lock(self, connection: sa.Connection, lease: Lease) -> None:
        """Lock the run's row until the transaction ends. Raises if the lease is lost."""
        _as_holder(connection, lease, status="running")

    def release(self, connection: sa.Connection, lease: Lease, status: RunStatus, ending: Json) -> None:
        _as_holder(connection, lease, status=status, ending=json.dumps(ending), owner=None, lease_until=None)

    def renewing(self, lease: Lease) -> AbstractContextManager[None]:
        return self._renewals.setdefault(os.getpid(), _Renewals(self._database, self.lease_seconds)).of(lease)


class _Renewals:
    """One thread renews all the leases that this process holds, and ends when there are none."""

    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._seconds = seconds
        self._lock = threading.Lock()
        self._held: set[Lease] = set()
        self._is_running = False

    @contextmanager
    def of(self, lease: Lease) -> Iterator[None]:
        with self._lock:
            self._held.add(lease)
            if not self._is_running:
                self._is_running = True
                in_thread(self._renew)
        try:
            yield
        finally:
            with self._lock:
                self._held.discard(lease)

    def _renew(self) -> None:
        renew = runs.update().values(lease_until=self._database.now + self._seconds)
        while held := self._after_a_pause():
            # If this keeps failing, another process may take the runs over, and then their next write fails.
            with suppress(StoreError):
                keys, holders = [lease.key for lease in held], [lease.holder for lease in held]
                self._database.change(renew.where(runs.c.id.in_(keys), runs.c.owner.in_(holders)))

    def _after_a_pause(self) -> list[Lease]:
        time.sleep(self._seconds / RENEWALS_PER_LEASE)
        with self._lock:
            self._is_running = bool(self._held)
            return list(self._held)


def questions_in(stored: Any) -> list[str]:
    """The text of each user's turn in an input or a list of messages, as the store keeps them."""
    match stored:
        case str(text) | {"role": "user", "content": str(text)}:
            return [text]
        case {"role": "user", "parts": parts}:
            return ["\n".join(part["text"] for part in parts if part["kind"] == "text")]
        case {"messages": messages}:  # A CodeRequest.
            return questions_in(messages)
        case list():
            return [text for each in stored for text in questions_in(each)]
    return []


def _as_holder(connection: sa.Connection, lease: Lease, **values: Any) -> None:
    if not connection.execute(_CHANGE_RUN, {"key": lease.key, "holder": lease.holder, **values}).rowcount:
        raise _lost(lease)


def _lost(lease: Lease) -> StoreError:
    return StoreError(
        f"Run {lease.run_id} was deleted, or taken over by another process, so this one has stopped.",
        code=ErrorCode.RUN_CONFLICT,
    )


def _named(run_id: str, scope: str | None) -> sa.ColumnElement[bool]:
    return sa.and_(runs.c.scope == scope_key(scope), runs.c.run_id == checked(run_id, "run_id"))


def _made_by(agents: Agents) -> sa.ColumnElement[bool]:
    """A label starts with the agent's name. A title cannot pass for a mark, since JSON escapes its quotes."""
    label, conditions = runs.c.label, []
    for name, marks in agents.items():
        start = json.dumps({"agent": name}).removesuffix("}")
        shared = (label.contains(json.dumps({kind: mark})[1:-1]) for kind, mark in marks.items())
        is_unmarked = ~label.contains('"settings": "')  # Earlier releases wrote no marks.
        # LIKE would ignore the name's case on SQLite.
        conditions.append(sa.and_(sa.func.substr(label, 1, len(start)) == start, sa.or_(is_unmarked, *shared)))
    return sa.or_(*conditions)


def _run_record(row: Any) -> RunRecord:
    label, ending = json.loads(row.label), json.loads(row.ending or "{}")
    return RunRecord(
        run_id=row.run_id,
        agent=label["agent"],
        status=row.status,
        title=label["title"],
        started=datetime.fromtimestamp(row.started, UTC),
        usage=Usage(**ending.get("usage", {})),
        error=ending.get("error"),
        thread=row.thread_name,
        forked_from=label["forked_from"],
        scope=row.scope or None,
        score=row.score,
    )


def _step_row(step: StepRecord) -> Json:
    return {
        "path": step.step,
        "branches": json.dumps(step.branches),
        "kind": step.kind,
        "effect": json.dumps(step.effect),
        "outcome": step.outcome and json.dumps(step.outcome),
    }


def _step_record(row: sa.Row[Any]) -> StepRecord:
    outcome = row.outcome and json.loads(row.outcome)
    return StepRecord(row.path, row.kind, json.loads(row.effect), outcome, tuple(json.loads(row.branches)))
