"""The rows of the graph: which node a name stands for, and until when an edge holds."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa

from codeagent.core.errors import InputError
from codeagent.memory.records import Edge, When, in_utc, moment
from codeagent.memory.rows import insert
from codeagent.store.tables import checked, edges, node_names, nodes, scope_key

Change = Literal["adds", "replaces", "ends"]

UNTYPED = "thing"
LONGEST_SOURCE = 2000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

subjects, objects, _later = nodes.alias("subjects"), nodes.alias("objects"), edges.alias("later")

# When the first later statement about an edge's subject and relation starts. An inference overrules nothing stated,
# a statement below the reader's `floor` of confidence nothing at all, and one text's facts of one time hold together.
_NEXT = (
    sa.select(_later.c.since)
    .where(_later.c.subject == edges.c.subject, _later.c.relation == edges.c.relation)
    .where(_later.c.since >= edges.c.since, (_later.c.since > edges.c.since) | (_later.c.id > edges.c.id))
    .where(edges.c.inferred | ~_later.c.inferred, _later.c.confidence >= sa.bindparam("floor", 0.0))
    .order_by(_later.c.since)
    .limit(1)
)
_IS_APART = (_later.c.since > edges.c.since) | sa.func.coalesce(_later.c.memory != edges.c.memory, sa.true())
_REPLACED = _NEXT.where(_later.c.change == "replaces", _later.c.object != edges.c.object, _IS_APART).scalar_subquery()
_ENDED = _NEXT.where(_later.c.change == "ends", _later.c.object == edges.c.object).scalar_subquery()
EDGES = (
    sa.select(edges, subjects.c.name.label("subject_name"), objects.c.name.label("object_name"))
    .add_columns(_REPLACED.label("replaced"), _ENDED.label("ended"))
    .join(subjects, subjects.c.id == edges.c.subject)
    .join(objects, objects.c.id == edges.c.object)
    .where(edges.c.change != "ends")
    .order_by(edges.c.since, edges.c.id)
)


@dataclass(frozen=True, kw_only=True)
class Statement:
    """That a relation holds, or has ended. Making one checks it."""

    subject: str
    relation: str
    object: str
    subject_type: str = UNTYPED
    object_type: str = UNTYPED
    change: Change = "adds"
    confidence: float = 1.0
    inferred: bool = False
    since: datetime
    until: datetime | None = None
    source: str = ""

    def __post_init__(self) -> None:
        for name in ("subject", "object"):
            tidy(getattr(self, name), name)
        for name in ("relation", "subject_type", "object_type"):
            label(getattr(self, name), name)
        checked_confidence(self.confidence, "confidence")
        if self.until and in_utc(self.until) <= in_utc(self.since):
            raise InputError(f"until={self.until} is not after since={self.since}. For a past fact, give both.")
        if not isinstance(self.source, str) or len(self.source) > LONGEST_SOURCE:
            raise InputError(f"source= takes text of up to {LONGEST_SOURCE:,} characters.")

    def store(self, connection: sa.Connection, scope: str | None, thread: str | None, memory: int | None = None) -> int:
        row = {
            "scope": scope_key(scope),
            "subject": node_for(connection, self.subject, self.subject_type, scope),
            "relation": label(self.relation, "relation"),
            "object": node_for(connection, self.object, self.object_type, scope),
            "change": self.change,
            "confidence": self.confidence,
            "inferred": bool(self.inferred),
            "since": seconds(self.since),
            "until": self.until and seconds(self.until),
            "source": json.dumps(self.source),
            "thread": None if thread is None else checked(thread, "thread"),
            "memory": memory,
        }
        return insert(connection, edges, row)


def tidy(name: str, what: str = "name") -> str:
    spaced = " ".join(name.split()) if isinstance(name, str) else checked(name, what)
    checked(re.sub("[\u200c\u200d]", " ", spaced), what)  # Persian and Indian names are spelled with these joiners.
    return spaced


def folded(name: str) -> str:
    return tidy(unicodedata.normalize("NFKC", tidy(name)).casefold())


def label(name: str, what: str) -> str:
    """A relation or a type in one spelling: "Works at", "worksAt" and "WORKS_AT" are all works_at."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", tidy(name, what)).casefold()


def checked_confidence(value: float, what: str) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InputError(f"{what}={value!r} is not a confidence. Give a number from 0 to 1.")
    return value


def seconds(when: When | None, option: str = "when") -> float:
    return in_utc(moment(when, option)).timestamp()


def named(name: str, scope: str | None) -> sa.Select[Any]:
    return sa.select(node_names.c.node).where(
        node_names.c.scope == scope_key(scope), node_names.c.folded == folded(name)
    )


def add_name(connection: sa.Connection, node: int, name: str, scope: str | None) -> None:
    row = {"scope": scope_key(scope), "folded": folded(name), "node": node, "name": tidy(name)}
    connection.execute(node_names.insert(), row)


def node_for(connection: sa.Connection, name: str, type: str, scope: str | None) -> int:
    """The node of that name or alias, which is made if there is none. It keeps the first type that it is given."""
    type = label(type, "type")
    if (node := connection.scalar(named(name, scope))) is None:
        node = insert(
            connection, nodes, {"scope": scope_key(scope), "name": tidy(name), "type": type, "is_declared": False}
        )
        add_name(connection, node, name, scope)
    elif type != UNTYPED:
        connection.execute(nodes.update().where(nodes.c.id == node, nodes.c.type == UNTYPED).values(type=type))
    return int(node)


def holding_at(time: float) -> sa.ColumnElement[bool]:
    ends = (sa.func.coalesce(each, time + 1) > time for each in (edges.c.until, _REPLACED, _ENDED))
    return sa.and_(edges.c.since <= time, *ends)


def edge_of(row: sa.Row[Any]) -> Edge:
    ends = [_EPOCH + timedelta(seconds=each) for each in (row.until, row.replaced, row.ended) if each is not None]
    words, since = (row.subject_name, row.relation, row.object_name), _EPOCH + timedelta(seconds=row.since)
    return Edge(
        row.id, *words, row.confidence, json.loads(row.source), since, min(ends, default=None), row.inferred, row.memory
    )
