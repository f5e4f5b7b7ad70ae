"""The rows of threads and their turns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import sqlalchemy as sa

from codeagent.core.history import History, Summary, Turn, Window
from codeagent.store.codec import from_json, to_json
from codeagent.store.database import Database
from codeagent.store.forgetting import forgetting_thread
from codeagent.store.records import ThreadRecord
from codeagent.store.tables import checked, checked_limit, runs, scope_key, threads, turns
from codeagent.store.turns import extended, fitted, turn_row, turns_from_rows


class Threads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, name: str, scope: str | None) -> int | None:
        return self._database.scalar(sa.select(threads.c.id).where(_named(name, scope)))

    def open(self, name: str, scope: str | None) -> int:
        while (key := self.find(name, scope)) is None:
            new = self._database.insert(threads).values(
                scope=scope_key(scope), name=name, turns=0, updated=self._database.now
            )
            self._database.change(new.on_conflict_do_nothing())
        return key

    def fit(self, key: int, room: int, *, private: bool) -> tuple[Window, Summary]:
        """The latest turns that fit in `room` tokens, and the stored summary with excerpts of any others added."""
        with self._database.connect() as connection:
            last, summary = _stored_summary(connection, key, private)
        return fitted(last, summary, partial(self._sizes, key), partial(self.turns, key, private=private), room)

    def keep_summary(self, key: int, source: Summary, summary: Summary, *, private: bool) -> None:
        """`source` is what `fit` gave. Nothing is kept if another run has changed what it was made of."""
        with self._database.transaction() as connection:
            _, stored = _stored_summary(connection, key, private)
            read = partial(_read_turns, connection, key, private)
            if summary != stored and extended(stored, source.through, read) == source:
                _put_summary(connection, key, summary, private)

    def _sizes(self, key: int, first: int, last: int) -> Sequence[int]:
        sizes = sa.select(turns.c.tokens).where(turns.c.thread == key, turns.c.number.between(first, last))
        with self._database.connect() as connection:
            return connection.scalars(sizes.order_by(turns.c.number)).all()

    def history(self, key: int, window: Window, summary: Summary, *, private: bool) -> History:
        return window.history(self.turns(key, window.first, window.last, private=private), summary)

    def turns(self, key: int, first: int = 1, last: int = 2**31 - 1, *, private: bool = False) -> list[Turn]:
        with self._database.connect() as connection:
            return _read_turns(connection, key, private, first, last)

    def add_turn(self, connection: sa.Connection, key: int, turn: Turn) -> int | None:
        """The update locks the thread until the transaction ends, so concurrent turns are numbered without a gap."""
        count = (
            threads.update().where(threads.c.id == key).values(turns=threads.c.turns + 1, updated=self._database.now)
        )
        connection.execute(count)
        number: int | None = connection.scalar(sa.select(threads.c.turns).where(threads.c.id == key))
        if number is not None:
            connection.execute(turns.insert(), {"thread": key, "number": number, **turn_row(turn)})
        return number

    def put_turn(self, connection: sa.Connection, key: int, run: int, turn: Turn) -> None:
        """Add the turn of a run that may be unfinished, or replace the one that it has."""
        if (number := connection.scalar(sa.select(runs.c.turn).where(runs.c.id == run))) is None:
            connection.execute(runs.update().where(runs.c.id == run).values(turn=self.add_turn(connection, key, turn)))
            return
        connection.execute(turns.update().where(turns.c.thread == key, turns.c.number == number).values(turn_row(turn)))
        for private in (False, True):
            if (summary := _stored_summary(connection, key, private)[1]).through >= number:
                _put_summary(connection, key, summary.amended(turn.for_private_agent() if private else turn), private)

    def recent(self, scope: str | None, limit: int | None) -> list[ThreadRecord]:
        query = sa.select(threads).where(threads.c.scope == scope_key(scope))
        query = query.order_by(threads.c.updated.desc(), threads.c.id.desc()).limit(checked_limit(limit))
        rows = self._database.rows(query)
        return [ThreadRecord(row.name, row.turns, datetime.fromtimestamp(row.updated, UTC)) for row in rows]

    def delete(self, name: str, scope: str | None) -> bool:
        return self._database.erase(threads.delete().where(_named(name, scope)), *forgetting_thread(name, scope))


def _named(name: str, scope: str | None) -> sa.ColumnElement[bool]:
    return sa.and_(threads.c.scope == scope_key(scope), threads.c.name == checked(name, "thread"))


def _summary_column(private: bool) -> sa.Column[str]:
    return threads.c.private_summary if private else threads.c.summary


def _stored_summary(connection: sa.Connection, key: int, private: bool) -> tuple[int, Summary]:
    """The number of the last turn, and the summary. In a transaction, this locks the thread."""
    query = sa.select(threads.c.turns, _summary_column(private)).where(threads.c.id == key)
    last, stored = connection.execute(query.with_for_update(key_share=True)).first() or (0, None)
    return last, from_json(json.loads(stored or "{}"), Summary)


def _put_summary(connection: sa.Connection, key: int, summary: Summary, private: bool) -> None:
    values = {_summary_column(private): json.dumps(to_json(summary, Summary))}
    connection.execute(threads.update().where(threads.c.id == key).values(values))


def _read_turns(connection: sa.Connection, key: int, private: bool, first: int, last: int) -> list[Turn]:
    wanted = sa.and_(turns.c.thread == key, turns.c.number.between(first, last))
    query = sa.select(turns.c.number, turns.c.messages, turns.c.facts).where(wanted).order_by(turns.c.number)
    return turns_from_rows(connection.execute(query), private)
