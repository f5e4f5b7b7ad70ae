"""The rows of memories, and the index over them that each process keeps in step with the database."""

from __future__ import annotations

import json
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import sqlalchemy as sa

from codeagent.core.errors import InputError, ModelError
from codeagent.core.text import clip
from codeagent.memory.embedders import TEXTS_PER_CALL, Embedder, unit_vectors
from codeagent.memory.records import Recollection, Role
from codeagent.search import Array, ContextIndex
from codeagent.store.database import Database
from codeagent.store.tables import checked, memories, memory_scopes, scope_key, vectors

LONGEST_TEXT = 100_000
LONGEST_QUERY = 4000
ROWS_PER_PAGE = 2000
IDS_PER_COUNT = 4000
_MONTHS = "January February March April May June July August September October November December"  # In any locale.

_IN_SCOPE = memories.c.scope == sa.bindparam("scope")
_STATE = sa.select(memory_scopes.c.erasure, sa.select(sa.func.max(memories.c.id)).where(_IN_SCOPE).scalar_subquery())
_STATE = _STATE.where(memory_scopes.c.scope == sa.bindparam("scope"))
_IDS_IN_SPAN = sa.select(memories.c.id).where(
    _IN_SCOPE, memories.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
)
_COUNT_IN_SPAN = _IDS_IN_SPAN.with_only_columns(sa.func.count(), maintain_column_froms=True)
_BY_ID = memories.select().where(memories.c.id.in_(sa.bindparam("ids", expanding=True)))


def memory_row(text: str, scope: str | None, thread: str | None, when: datetime, role: Role = "note") -> dict[str, Any]:
    if not (isinstance(text, str) and text.strip() and len(text) <= LONGEST_TEXT):
        given = f"{len(text.strip()):,} characters" if isinstance(text, str) else f"a {type(text).__name__}"
        raise InputError(f"A memory is text of 1 to {LONGEST_TEXT:,} characters, not {given}.")
    place = {"scope": scope_key(scope), "thread": None if thread is None else checked(thread, "thread")}
    return place | {"role": role, "said": when.isoformat(), "text": json.dumps(text)}


def insert(connection: sa.Connection, table: sa.Table, row: dict[str, Any]) -> int:
    key = connection.execute(table.insert(), row).inserted_primary_key
    assert key
    return int(key[0])


def recollection(row: sa.Row[Any], score: float = 0.0) -> Recollection:
    return Recollection(row.id, json.loads(row.text), datetime.fromisoformat(row.said), score, row.thread, row.role)


def searched_text(text: str, when: datetime) -> str:
    """With its date, so that a question about May 2023 finds what was said then."""
    return f"{when.day} {_MONTHS.split()[when.month - 1]} {when.year}: {text}"


class ScopeIndex:
    """Holds no text, which is read for each result. With `private`, it has only the user's own words and notes."""

    def __init__(self, database: Database, embedder: Embedder | None, scope: str, private: bool) -> None:
        self._database, self._embedder, self._scope, self._private = database, embedder, scope, private
        self.reset()
        _indexes.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._empty(width=0)

    def _empty(self, width: int) -> None:
        self._index: ContextIndex[int] = ContextIndex()
        self._erasure: str | None = None
        self._ids: list[int] = []  # All that were read, in order.
        self._hashes: dict[int, int] = {}  # Of each text, by its id.
        self._latest = 0
        self._width = width  # Of its vectors. Another model may come to answer to an embedder's name.

    def search(self, query: str, limit: int, unlike: Collection[str] | None = None) -> list[Recollection]:
        """With `unlike`, those texts are left out, and repeats do not crowd out the others."""
        if not (query := clip(query, LONGEST_QUERY)).strip():
            return []
        vector = unit_vectors(self._embedder, [query])[0] if self._embedder else None
        with self._lock:
            if vector is not None and len(vector) != self._width:
                self._empty(len(vector))
            self._catch_up()
            ranked = partial(self._index.search, query, vector=vector)
            scores = dict(ranked(limit)) if unlike is None else self._varied(ranked, limit, set(map(hash, unlike)))
        ids, found = list(scores), dict[int, sa.Row[Any]]()
        for at in range(0, len(ids), ROWS_PER_PAGE):
            found |= {row.id: row for row in self._database.rows(_BY_ID, {"ids": ids[at : at + ROWS_PER_PAGE]})}
        return [recollection(found[id], score) for id, score in scores.items() if id in found]

    def _varied(
        self, ranked: Callable[[int], list[tuple[int, float]]], limit: int, unlike: set[int]
    ) -> dict[int, float]:
        """The last time that each text was said and then, if there is room, the time that matches best."""
        depth = 4 * limit + len(unlike)
        while True:
            scores, copies = dict(ranked(depth)), defaultdict(list)
            for id in scores:
                if self._hashes[id] not in unlike:
                    copies[self._hashes[id]].append(id)
            if len(copies) >= limit or len(scores) < depth:
                chosen = [*map(max, copies.values()), *(ids[0] for ids in copies.values())]
                return {id: scores[id] for id in list(dict.fromkeys(chosen))[:limit]}
            depth *= 8

    def _catch_up(self) -> None:
        with self._database.connect() as connection:
            erasure, latest = connection.execute(_STATE, {"scope": self._scope}).first() or (None, None)
            if erasure != self._erasure:
                self._drop_forgotten(connection)
        self._erasure = erasure
        while self._latest < (latest or 0) and (rows := self._next_page()):
            wanted = [row for row in rows if not self._private or row.role in ("note", "user")]
            texts = {row.id: searched_text(json.loads(row.text), datetime.fromisoformat(row.said)) for row in wanted}
            made = self._embed({row.id: texts[row.id] for row in wanted if row.vector is None})
            for row in wanted:
                vector = np.frombuffer(row.vector, "<f4") if row.vector else made.get(row.id)
                sequence = (row.thread, None) if row.thread else row.turn
                self._index.add(row.id, texts[row.id], sequence, vector)
                self._hashes[row.id] = hash(json.loads(row.text))
            self._ids += [row.id for row in rows]
            self._latest = rows[-1].id

    def _drop_forgotten(self, connection: sa.Connection) -> None:
        """A range of ids can only lose rows, so counting them shows whether it has to be read."""
        left: list[int] = []
        for at in range(0, len(self._ids), IDS_PER_COUNT):
            ids = self._ids[at : at + IDS_PER_COUNT]
            span = {"scope": self._scope, "first": ids[0], "last": ids[-1]}
            if connection.execute(_COUNT_IN_SPAN, span).scalar_one() < len(ids):
                kept = sorted(connection.scalars(_IDS_IN_SPAN, span))
                for id in set(ids).difference(kept):
                    self._index.remove(id)
                    self._hashes.pop(id, None)
                ids = kept
            left += ids
        self._ids = left

    def _next_page(self) -> Sequence[sa.Row[Any]]:
        is_own = vectors.c.embedder == (self._embedder.id if self._embedder else "")
        is_own &= sa.func.length(vectors.c.vector) == 4 * self._width
        query = sa.select(memories, vectors.c.vector).outerjoin(vectors, (vectors.c.memory == memories.c.id) & is_own)
        query = query.where(_IN_SCOPE, memories.c.id > self._latest).order_by(memories.c.id).limit(ROWS_PER_PAGE)
        return self._database.rows(query, {"scope": self._scope})

    def _embed(self, texts: dict[int, str]) -> dict[int, Array]:
        """For an agent's turns, and for what was added without this embedder."""
        made: dict[int, Array] = {}
        if self._embedder is None:
            return made
        all_ids, new = list(texts), self._database.insert(vectors)
        put = new.on_conflict_do_update(index_elements=["memory", "embedder"], set_={"vector": new.excluded.vector})
        for at in range(0, len(all_ids), TEXTS_PER_CALL):
            ids = all_ids[at : at + TEXTS_PER_CALL]
            given = unit_vectors(self._embedder, [texts[id] for id in ids])
            if (width := given.shape[1]) != self._width:
                raise ModelError(f"{self._embedder.id} has given vectors of both {self._width} and {width} numbers.")
            made |= zip(ids, given, strict=True)
            with self._database.changing(self._scope or None) as connection:
                kept = connection.scalars(sa.select(memories.c.id).where(memories.c.id.in_(ids)))
                if rows := [{"memory": id, "embedder": self._embedder.id, "vector": made[id].tobytes()} for id in kept]:
                    connection.execute(put, rows)
        return made


_indexes: weakref.WeakSet[ScopeIndex] = weakref.WeakSet()


def _after_fork() -> None:
    """The thread that was changing an index does not exist in the child."""
    for index in _indexes:
        if index._lock.locked():
            index.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
