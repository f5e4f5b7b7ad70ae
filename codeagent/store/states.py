"""The state of a stateful proxy: the calls that it has answered, and the queue in which calls take turns."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from codeagent.core.background import in_thread
from codeagent.core.errors import ErrorCode, StoreError
from codeagent.core.messages import Message
from codeagent.store.codec import from_json, to_json
from codeagent.store.forgetting import forgetting_runs
from codeagent.store.runs import RENEWALS_PER_LEASE
from codeagent.store.store import Store
from codeagent.store.tables import checked, scope_key, states
from codeagent.store.tables import state_calls as calls


class StateRows:
    def __init__(self, store: Store, scope: str | None, proxy: str, name: str) -> None:
        self.store = store
        self.title = f"The state {name!r} of {proxy}"
        self.key = {"scope": scope_key(scope), "proxy": checked(proxy, "name"), "name": checked(name, "state")}
        self.named = sa.and_(*(states.c[column] == value for column, value in self.key.items()))
        self.id = sa.select(states.c.id).where(self.named).scalar_subquery()

    def delete(self) -> bool:
        """The runs of its calls go too, since their journals hold the same words. A calling agent's run stays."""
        own_runs = sa.select(calls.c.run_id).where(calls.c.state == self.id, ~calls.c.path.contains("/"))
        with_lessons = forgetting_runs(own_runs, self.key["scope"] or None)
        return self.store.database.erase(*with_lessons, states.delete().where(self.named))


class StateCall:
    """One call, known by its place in its run. A run that is gone through again thus sees the state as it was then,
    and changes it only once."""

    def __init__(self, state: StateRows, run_id: str, path: str) -> None:
        self._state = state
        self._database = state.store.database
        self._seconds = state.store.run_rows.lease_seconds
        self._place = {"run_id": checked(run_id, "run_id"), "path": path}
        self._own = sa.and_(calls.c.state == state.id, calls.c.run_id == run_id, calls.c.path == path)
        self._ticket = 0

    # Taking turns.

    def join(self) -> None:
        """The first statement locks the state's row, so that tickets become visible in their order."""
        insert = self._database.insert
        draw = insert(states).values(**self._state.key, answered=0, tickets=1)
        draw = draw.on_conflict_do_update(index_elements=list(self._state.key), set_={"tickets": states.c.tickets + 1})
        with self._database.transaction() as connection:
            connection.execute(draw)
            drawn = sa.select(states.c.id, states.c.tickets).where(self._state.named)
            state, self._ticket = connection.execute(drawn).one()
            queued = {"ticket": self._ticket, "lease_until": self._database.now + self._seconds}
            add = insert(calls).values(state=state, **self._place, **queued)
            connection.execute(add.on_conflict_do_update(index_elements=list(calls.primary_key), set_=queued))

    def is_first(self) -> bool:
        """A call whose process has died holds up the others until its lease runs out."""
        ahead = sa.exists().where(
            calls.c.state == self._state.id, calls.c.lease_until > self._database.now, calls.c.ticket < self._ticket
        )
        return not self._database.scalar(sa.select(ahead))

    @contextmanager
    def renewing(self) -> Iterator[None]:
        ended = threading.Event()
        renew = calls.update().where(self._own, calls.c.lease_until.is_not(None))

        def work() -> None:
            while not ended.wait(self._seconds / RENEWALS_PER_LEASE):
                # If this keeps failing, another call may go first, and then `remember` refuses this one.
                with suppress(StoreError):
                    self._database.change(renew.values(lease_until=self._database.now + self._seconds))

        in_thread(work)
        try:
            yield
        finally:
            ended.set()

    def leave(self) -> None:
        self._database.change(calls.update().where(self._own, calls.c.ticket == self._ticket).values(lease_until=None))

    # Reading and writing.

    def begin(self, *, unless_overtaken: bool) -> None:
        """Fix which calls this one sees. `unless_overtaken` refuses early what `remember` would refuse in the end."""
        answered = sa.select(states.c.answered).where(self._state.named).scalar_subquery()
        fix = calls.update().where(self._own).values(seen=sa.func.coalesce(calls.c.seen, answered))
        with self._database.connect() as connection:
            connection.execute(fix)
            row = connection.execute(sa.select(calls.c.seen, calls.c.messages).where(self._own)).first()
            now = connection.scalar(sa.select(answered))
        if row is None or (unless_overtaken and row.messages is None and row.seen != now):
            raise self._conflict()

    def past(self) -> list[Message]:
        seen = sa.select(calls.c.seen).where(self._own).correlate(None).scalar_subquery()
        before = sa.and_(calls.c.state == self._state.id, calls.c.messages.is_not(None), calls.c.seen < seen)
        rows = self._database.rows(sa.select(calls.c.messages).where(before).order_by(calls.c.seen))
        return [message for row in rows for message in from_json(json.loads(row.messages), list[Message])]

    def remember(self, messages: Sequence[Message]) -> None:
        """Only if no other call was answered since this one began, so even a lost lease cannot split the state."""
        text = json.dumps(to_json(list(messages), list[Message]))
        with self._database.transaction() as connection:
            row = connection.execute(sa.select(calls.c.state, calls.c.seen, calls.c.messages).where(self._own)).first()
            if row is not None and row.messages == text:
                return
            if row is None:
                raise self._conflict()
            unchanged = states.update().where(states.c.id == row.state, states.c.answered == row.seen)
            if not connection.execute(unchanged.values(answered=states.c.answered + 1)).rowcount:
                raise self._conflict()
            connection.execute(calls.update().where(self._own).values(messages=text))

    def _conflict(self) -> StoreError:
        return StoreError(
            f"{self._state.title} was changed or deleted after this call began, so the call does not count. "
            "Make it again, as a new run.",
            code=ErrorCode.RUN_CONFLICT,
        )
