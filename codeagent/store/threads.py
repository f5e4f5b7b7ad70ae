"""Conversations. A turn is all that one run added, so cutting between turns never parts a call from its result."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

import sqlalchemy as sa

from codeagent.core.messages import Image, Message, Part, Text, ToolCall, ToolResult
from codeagent.store.codec import from_json, to_json
from codeagent.store.database import Database
from codeagent.store.keys import checked, scope_key
from codeagent.store.records import ThreadRecord
from codeagent.store.tables import threads, turns

BYTES_PER_TOKEN = 3  # Fewer than in most text, so that an estimate errs on the high side.
TOKENS_PER_PART = 8
TOKENS_PER_IMAGE = 1600
TURNS_PER_PAGE = 128
LONGEST_CACHED = 2000  # Characters of one turn's JSON.


@dataclass(frozen=True, slots=True)
class Window:
    """The turns that a run was shown. With `abridged`, the first has only its question and its answer."""

    first: int
    last: int
    abridged: bool = False


def estimate_tokens(messages: Iterable[Message]) -> int:
    return sum(TOKENS_PER_PART + _tokens(part) for message in messages for part in message.parts)


def _tokens(part: Part) -> int:
    if isinstance(part, Image):
        return TOKENS_PER_IMAGE
    text = part.arguments if isinstance(part, ToolCall) else part.content if isinstance(part, ToolResult) else part.text
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN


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
        for number, tokens in self._sizes_back_from(key, last):
            if tokens > room:
                abridged = estimate_tokens(self.read(key, Window(number, number, abridged=True))) <= room
                return Window(number if abridged else number + 1, last, abridged)
            room -= tokens
        return Window(1, last)

    def _sizes_back_from(self, key: int, last: int) -> Iterator[tuple[int, int]]:
        sizes = sa.select(turns.c.number, turns.c.tokens).where(turns.c.thread == key).order_by(turns.c.number.desc())
        for top in range(last, 0, -TURNS_PER_PAGE):
            with self._database.connect() as connection:
                page = connection.execute(sizes.where(turns.c.number.between(top - TURNS_PER_PAGE + 1, top))).all()
            yield from ((row.number, row.tokens) for row in page)

    def read(self, key: int, window: Window | None = None) -> list[Message]:
        query = sa.select(turns.c.number, turns.c.messages).where(turns.c.thread == key).order_by(turns.c.number)
        if window:
            query = query.where(turns.c.number.between(window.first, window.last))
        with self._database.connect() as connection:
            rows = connection.execute(query).all()
        found = [_short_turn(number, text) if len(text) < LONGEST_CACHED else _turn(text) for number, text in rows]
        if window and window.abridged and found:
            found[0] = _abridged(found[0])
        return [message for turn in found for message in turn]

    def add_turn(self, connection: sa.Connection, key: int, messages: Sequence[Message]) -> None:
        """The update locks the thread until the transaction ends, so concurrent turns are numbered without a gap."""
        count = (
            threads.update().where(threads.c.id == key).values(turns=threads.c.turns + 1, updated=self._database.now)
        )
        if (number := connection.scalar(count.returning(threads.c.turns))) is not None:
            text = json.dumps(to_json(list(messages), list[Message]))
            row = {"thread": key, "number": number, "tokens": estimate_tokens(messages), "messages": text}
            connection.execute(turns.insert(), row)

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


def _turn(text: str) -> list[Message]:
    messages: list[Message] = from_json(json.loads(text), list[Message])
    return messages


@lru_cache(maxsize=4096)
def _short_turn(number: int, text: str) -> list[Message]:
    """Each run reads hundreds of these again. `number` keeps equal turns apart, as messages are told by identity."""
    return _turn(text)


def _abridged(turn: list[Message]) -> list[Message]:
    answer = tuple(part for part in turn[-1].parts if isinstance(part, Text))
    return [turn[0], Message(turn[-1].role, answer)] if len(turn) > 1 else turn
