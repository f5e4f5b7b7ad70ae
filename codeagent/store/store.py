"""The store as its users see it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Coroutine
from functools import lru_cache, partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from codeagent.core.background import in_thread
from codeagent.core.errors import ConfigurationError, ErrorCode, StoreError
from codeagent.core.messages import Message
from codeagent.store.alignment import path
from codeagent.store.database import Database, parse_url
from codeagent.store.diagram import run_diagram
from codeagent.store.forgetting import forgetting_runs, forgetting_scope
from codeagent.store.plans import tasks_in
from codeagent.store.records import Difference, RunRecord, RunStatus, StepRecord, TaskRecord, ThreadRecord
from codeagent.store.runs import Runs
from codeagent.store.tables import checked
from codeagent.store.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")

DEFAULT_FILE = "codeagent.db"


def off_the_loop(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]]:
    async def twin(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.wrap_future(in_thread(partial(method, owner, *args, **kwargs)))

    return twin


class Store:
    """Keeps threads and the journals of runs. `url` is a SQLite file's path, or a `postgresql://` URL.

    A run whose process has died can be taken over after `lease_seconds`. Each method sees one `scope` only.
    """

    def __init__(self, url: str | os.PathLike[str] = DEFAULT_FILE, *, lease_seconds: float = 10.0) -> None:
        if not 0 < lease_seconds < float("inf"):
            raise ConfigurationError(f"lease_seconds={lease_seconds!r} is no length of time; give a positive number.")
        self.database = Database(parse_url(url))
        self.run_rows = Runs(self.database, lease_seconds)
        self.thread_rows = Threads(self.database)

    def __repr__(self) -> str:
        return f"<Store {self.database.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.database.in_memory:
            raise ConfigurationError("A store in memory cannot go to another process. Give it a file's path.")
        return _shared, (self.database.url.render_as_string(hide_password=False), self.run_rows.lease_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Further use opens new ones."""
        self.database.close()

    def threads(self, *, scope: str | None = None, limit: int | None = None) -> list[ThreadRecord]:
        """The most recently continued first."""
        return self.thread_rows.recent(scope, limit)

    def messages(self, thread: str, *, scope: str | None = None) -> list[Message]:
        key = self.thread_rows.find(thread, scope)
        return [] if key is None else [each for turn in self.thread_rows.turns(key) for each in turn.messages]

    def delete_thread(self, thread: str, *, scope: str | None = None) -> bool:
        """Its runs, memories and lessons go with it, since they hold the same words. False if there was none."""
        return self.thread_rows.delete(thread, scope)

    def runs(
        self,
        *,
        scope: str | None = None,
        thread: str | None = None,
        status: RunStatus | None = None,
        limit: int | None = None,
    ) -> list[RunRecord]:
        """The newest first."""
        return self.run_rows.recent(scope, thread, status, limit)

    def run(self, run_id: str, *, scope: str | None = None) -> RunRecord:
        return self.run_rows.get(run_id, scope).record

    def steps(self, run_id: str, *, scope: str | None = None) -> list[StepRecord]:
        return self.run_rows.steps(self.run_rows.get(run_id, scope).key)

    def due(self, *, scope: str | None = None, every_scope: bool = False) -> list[RunRecord]:
        """The paused runs with a wait whose time has come, the oldest first. Resume each with its agent."""
        return self.run_rows.due(scope, every_scope)

    def tasks(self, run_id: str, *, scope: str | None = None) -> list[TaskRecord]:
        """The tasks of the plans in a run, each with its status."""
        run = self.run_rows.get(run_id, scope)
        return tasks_in(self.run_rows.steps(run.key), run.record.status)

    def diagram(self, run_id: str, *, scope: str | None = None) -> str:
        """The run as a Mermaid flowchart."""
        run = self.run_rows.get(run_id, scope)
        return run_diagram(run.record, self.run_rows.steps(run.key))

    def delete_run(self, run_id: str, *, scope: str | None = None) -> bool:
        """Its lessons and its score go too. The turn that it added to a thread stays. False if there was none."""
        return self.database.erase(*forgetting_runs([checked(run_id, "run_id")], scope))

    def delete_scope(self, scope: str | None) -> bool:
        """All that the database holds of a tenant. False if it held nothing."""
        return self.database.erase(*forgetting_scope(scope))

    def diff(self, left: str, right: str, *, scope: str | None = None) -> list[Difference]:
        """The steps at which two runs asked or got something else, in order. Token counts and call ids are ignored."""
        ours, theirs = ({step.place: step for step in self.steps(each, scope=scope)} for each in (left, right))
        pairs = ((path(place), ours.get(place), theirs.get(place)) for place in sorted(ours | theirs))
        return [Difference(step, one, other) for step, one, other in pairs if not _alike(one, other)]

    def pending(self, run_id: str, *, scope: str | None = None) -> list[StepRecord]:
        """The approvals that wait for a decision, the long waits, and the calls that started and have no outcome."""
        return [step for step in self.steps(run_id, scope=scope) if step.outcome is None]

    def approve(self, run_id: str, step: str, *, scope: str | None = None) -> None:
        self._decide(run_id, step, scope, approved=True)

    def deny(self, run_id: str, step: str, *, scope: str | None = None) -> None:
        self._decide(run_id, step, scope, approved=False)

    def _decide(self, run_id: str, step: str, scope: str | None, *, approved: bool) -> None:
        if not self.run_rows.decide(self.run_rows.get(run_id, scope).key, checked(step, "step"), approved):
            raise StoreError(
                f"Run {run_id} waits for no approval at step {step!r}; it may have been decided already. "
                "store.pending(run_id) lists what waits.",
                code=ErrorCode.RUN_CONFLICT,
            )

    threads_async = off_the_loop(threads)
    messages_async = off_the_loop(messages)
    delete_thread_async = off_the_loop(delete_thread)
    runs_async = off_the_loop(runs)
    run_async = off_the_loop(run)
    steps_async = off_the_loop(steps)
    due_async = off_the_loop(due)
    tasks_async = off_the_loop(tasks)
    diagram_async = off_the_loop(diagram)
    delete_run_async = off_the_loop(delete_run)
    delete_scope_async = off_the_loop(delete_scope)
    diff_async = off_the_loop(diff)
    pending_async = off_the_loop(pending)
    approve_async = off_the_loop(approve)
    deny_async = off_the_loop(deny)


@lru_cache(maxsize=16)
def _shared(url: str, lease_seconds: float) -> Store:
    """A worker unpickles the store with each task, and keeps its connections between them."""
    return Store(url, lease_seconds=lease_seconds)


def _alike(left: StepRecord | None, right: StepRecord | None) -> bool:
    return left is not None and right is not None and _substance(left) == _substance(right)


def _substance(step: StepRecord) -> Any:
    if step.kind == "CallModel":
        return step.kind, step.asked, step.answered
    effect = {name: value for name, value in step.effect.items() if name != "sandbox"}
    return (step.kind,) if step.kind in ("OpenSandbox", "ForkSandbox") else (step.kind, effect, step.outcome)
