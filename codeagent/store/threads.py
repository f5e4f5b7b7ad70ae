"""The rows of threads and their turns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import lru_cache

import sqlalchemy as sa

from codeagent.core.history import History, Summary, Turn, Window
from codeagent.store.codec import from_json, to_json
from codeagent.store.database import Database
from codeagent.store.records import ThreadRecord
from codeagent.store.tables import checked, runs, scope_key, threads, turns

TURNS_PER_PAGE = 128
LONGEST_CACHED = 2000  # Characters of one turn's JSON.
MOST_TURNS_SUMMARISED = 500  # In one go. Only a thread from before summaries existed can have more waiting.


class Threads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, name: str, scope: str | None) -> int | None:
        with self._database.connect() as connection:
            key: int | None = connection.scalar(sa.select(threads.c.id).where(_named(name, scope)))
        return key

    def open(self, name: str, scope: str | None) -> int:
        while (key := self.find(name, scope)) is None:
            new = self._database.insert(threads).values(
                scope=scope_key(scope), name=name, turns=0, updated=self._database.now
            )
            with self._database.connect() as connection:
                connection.execute(new.on_conflict_do_nothing())
        return key

    def fit(self, key: int, room: int, *, private: bool) -> tuple[Window, Summary]:
        """The latest turns that fit in `room` tokens, and the stored summary with excerpts of any others added."""
        with self._database.connect() as connection:
            last, summary = _stored_summary(connection, key, private)
        sizes = self._sizes_back_from(key, last)
        window = Window.fitting(
            last, sizes, room, lambda at: self.turns(key, at, at, private=private)[0], has_summary=False
        )
        if window.first == 1:
            return window, Summary()
        with self._database.connect() as connection:
            return window, _extended(connection, key, summary, window.first - 1, private)

    def keep_summary(self, key: int, source: Summary, summary: Summary, *, private: bool) -> None:
        """`source` is what `fit` gave. Nothing is kept if another run has changed what it was made of."""
        with self._database.transaction() as connection:
            _, stored = _stored_summary(connection, key, private)
            if summary != stored and _extended(connection, key, stored, source.through, private) == source:
                _put_summary(connection, key, summary, private)

    def _sizes_back_from(self, key: int, last: int) -> Iterator[int]:
        sizes = sa.select(turns.c.tokens).where(turns.c.thread == key).order_by(turns.c.number.desc())
        for top in range(last, 0, -TURNS_PER_PAGE):
            with self._database.connect() as connection:
                page = connection.scalars(sizes.where(turns.c.number.between(top - TURNS_PER_PAGE + 1, top))).all()
            yield from page

    def history(self, key: int, window: Window, summary: Summary, *, private: bool) -> History:
        return window.history(self.turns(key, window.first, window.last, private=private), summary)

    def turns(self, key: int, first: int = 1, last: int = 2**31 - 1, *, private: bool = False) -> list[Turn]:
        with self._database.connect() as connection:
            return _read_turns(connection, key, first, last, private)

    def add_turn(self, connection: sa.Connection, key: int, turn: Turn) -> int | None:
        """The update locks the thread until the transaction ends, so concurrent turns are numbered without a gap."""
        count = (
            threads.update().where(threads.c.id == key).values(turns=threads.c.turns + 1, updated=self._database.now)
        )
        connection.execute(count)
        number: int | None = connection.scalar(sa.select(threads.c.turns).where(threads.c.id == key))
        if number is not None:
            connection.execute(turns.insert(), {"thread": key, "number": number, **_turn_row(turn)})
        return number

    def put_turn(self, connection: sa.Connection, key: int, run: int, turn: Turn) -> None:
        """Add the turn of a run that may be unfinished, or replace the one that it has."""
        if (number := connection.scalar(sa.select(runs.c.turn).where(runs.c.id == run))) is None:
            connection.execute(runs.update().where(runs.c.id == run).values(turn=self.add_turn(connection, key, turn)))
            return
        connection.execute(
            turns.update().where(turns.c.thread == key, turns.c.number == number).values(_turn_row(turn))
        )
        for private in (False, True):
            if (summary := _stored_summary(connection, key, private)[1]).through >= number:
                _put_summary(connection, key, summary.amended(turn.for_private_agent() if private else turn), private)

    def recent(self, scope: str | None, limit: int | None) -> list[ThreadRecord]:
        query = sa.select(threads).where(threads.c.scope == scope_key(scope))
        with self._database.connect() as connection:
            rows = connection.execute(query.order_by(threads.c.updated.desc(), threads.c.id.desc()).limit(limit))
            return [ThreadRecord(row.name, row.turns, datetime.fromtimestamp(row.updated, UTC)) for row in rows]

    def delete(self, name: str, scope: str | None) -> bool:
        return self._database.erase(threads.delete().where(_named(name, scope)))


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


def _extended(connection: sa.Connection, key: int, summary: Summary, through: int, private: bool) -> Summary:
    if through <= summary.through:
        return summary
    start = max(summary.through, through - MOST_TURNS_SUMMARISED) + 1
    first = _read_turns(connection, key, 1, 1, private) if start > 1 and not summary.through else []
    found = [*first, *_read_turns(connection, key, start, through, private)]
    return summary.extended(found, through) if found else summary  # The thread may just have been deleted.


def _read_turns(connection: sa.Connection, key: int, first: int, last: int, private: bool) -> list[Turn]:
    wanted = sa.and_(turns.c.thread == key, turns.c.number.between(first, last))
    query = sa.select(turns.c.number, turns.c.messages, turns.c.facts).where(wanted).order_by(turns.c.number)
    found = [
        _short_turn(number, messages, facts) if len(messages) < LONGEST_CACHED else _turn(messages, facts)
        for number, messages, facts in connection.execute(query)
    ]
    return [turn.for_private_agent() for turn in found] if private else found


def _turn_row(turn: Turn) -> dict[str, object]:
    facts = to_json(turn, Turn)
    messages = json.dumps(facts.pop("messages"))
    has_facts = turn.question is not None or any(facts.values())
    return {"tokens": turn.tokens, "messages": messages, "facts": json.dumps(facts) if has_facts else None}


def _turn(messages: str, facts: str | None) -> Turn:
    turn: Turn = from_json({"messages": json.loads(messages), **json.loads(facts or "{}")}, Turn)
    return turn


@lru_cache(maxsize=4096)
def _short_turn(number: int, messages: str, facts: str | None) -> Turn:
    """Each run reads hundreds of these again. `number` keeps equal turns apart, as messages are told by identity."""
    return _turn(messages, facts)
