"""Threads: the rows of their turns, and the layer that copes with a history that proves too long."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from codeagent.core.actions import Steps
from codeagent.core.effects import CallModel
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.events import Retry
from codeagent.core.history import History, Turn, Window
from codeagent.core.run import Perform, Step
from codeagent.store.codec import from_json, to_json
from codeagent.store.database import Database
from codeagent.store.records import ThreadRecord
from codeagent.store.tables import checked, scope_key, threads, turns

TURNS_PER_PAGE = 128
LONGEST_CACHED = 2000  # Characters of one turn's JSON.
_EVERY_TURN = Window(1, 2**31 - 1)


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

    def window(self, key: int, room: int) -> Window:
        """The latest turns that fit in `room` tokens. Older ones are not read."""
        with self._database.connect() as connection:
            last = connection.scalar(sa.select(threads.c.turns).where(threads.c.id == key)) or 0
        sizes = self._sizes_back_from(key, last)
        return Window.fitting(last, sizes, room, lambda number: self.read(key, Window(number, number)).turns[0])

    def _sizes_back_from(self, key: int, last: int) -> Iterator[int]:
        sizes = sa.select(turns.c.tokens).where(turns.c.thread == key).order_by(turns.c.number.desc())
        for top in range(last, 0, -TURNS_PER_PAGE):
            with self._database.connect() as connection:
                page = connection.scalars(sizes.where(turns.c.number.between(top - TURNS_PER_PAGE + 1, top))).all()
            yield from page

    def read(self, key: int, window: Window = _EVERY_TURN) -> History:
        wanted = sa.and_(turns.c.thread == key, turns.c.number.between(window.first, window.last))
        query = sa.select(turns.c.number, turns.c.messages, turns.c.facts).where(wanted).order_by(turns.c.number)
        with self._database.connect() as connection:
            rows = connection.execute(query).all()
        return window.history(
            _short_turn(number, messages, facts) if len(messages) < LONGEST_CACHED else _turn(messages, facts)
            for number, messages, facts in rows
        )

    def add_turn(self, connection: sa.Connection, key: int, turn: Turn) -> None:
        """The update locks the thread until the transaction ends, so concurrent turns are numbered without a gap."""
        count = (
            threads.update().where(threads.c.id == key).values(turns=threads.c.turns + 1, updated=self._database.now)
        )
        if (number := connection.scalar(count.returning(threads.c.turns))) is not None:
            facts = to_json(turn, Turn)
            row = {
                "thread": key,
                "number": number,
                "tokens": turn.tokens,
                "messages": json.dumps(facts.pop("messages")),
            }
            connection.execute(turns.insert(), row | {"facts": json.dumps(facts) if any(facts.values()) else None})

    def recent(self, scope: str | None, limit: int | None) -> list[ThreadRecord]:
        query = sa.select(threads).where(threads.c.scope == scope_key(scope))
        with self._database.connect() as connection:
            rows = connection.execute(query.order_by(threads.c.updated.desc(), threads.c.id.desc()).limit(limit))
            return [ThreadRecord(row.name, row.turns, datetime.fromtimestamp(row.updated, UTC)) for row in rows]

    def delete(self, name: str, scope: str | None) -> bool:
        with self._database.connect() as connection:
            return connection.execute(threads.delete().where(_named(name, scope))).rowcount > 0


def _named(name: str, scope: str | None) -> sa.ColumnElement[bool]:
    return sa.and_(threads.c.scope == scope_key(scope), threads.c.name == checked(name, "thread"))


def _turn(messages: str, facts: str | None) -> Turn:
    turn: Turn = from_json({"messages": json.loads(messages), **json.loads(facts or "{}")}, Turn)
    return turn


@lru_cache(maxsize=4096)
def _short_turn(number: int, messages: str, facts: str | None) -> Turn:
    """Each run reads hundreds of these again. `number` keeps equal turns apart, as messages are told by identity."""
    return _turn(messages, facts)


class ForgetOnOverflow:
    """A layer that answers a request that was too long by leaving out the older half of the history."""

    def __init__(self, history: History) -> None:
        self._shown = history
        self._whole = {id(each) for each in history.messages}  # By id(), since the run itself may say the same words.
        self._is_cut = False

    def __call__(self, step: Step, perform: Perform) -> Steps[Any]:
        if not isinstance(effect := step.effect, CallModel):
            return (yield from perform(step))
        while True:
            try:
                return (yield from perform(replace(step, effect=self._shortened(effect)) if self._is_cut else step))
            except ModelError as error:
                is_too_long = error.code == ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED
                if not (is_too_long and self._shown.turns and self._places(effect)):
                    raise
            self._shown, self._is_cut = self._shown.latest(self._shown.tokens // 2), True
            yield from step.run.announce(Retry("The thread is too long for the model; sending less.", reset=True))

    def _places(self, call: CallModel) -> list[int]:
        return [at for at, message in enumerate(call.request.messages) if id(message) in self._whole]

    def _shortened(self, call: CallModel) -> CallModel:
        if not (places := self._places(call)):
            return call
        messages = call.request.messages
        shorter = (*messages[: places[0]], *self._shown.messages, *messages[places[-1] + 1 :])
        return replace(call, request=replace(call.request, messages=shorter))
