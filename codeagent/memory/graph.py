"""A graph of facts: typed nodes with aliases, and typed edges that hold for a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, Literal, TypedDict, Unpack

import sqlalchemy as sa

from codeagent.agents.options import reject_unknown
from codeagent.core.errors import InputError
from codeagent.core.model import Model
from codeagent.core.settings import checked_count
from codeagent.memory.extraction import extracted
from codeagent.memory.graph_rows import (
    EDGES,
    UNTYPED,
    Statement,
    add_name,
    checked_confidence,
    edge_of,
    holding_at,
    label,
    named,
    node_for,
    objects,
    seconds,
    subjects,
    tidy,
)
from codeagent.memory.graph_tools import GraphTools
from codeagent.memory.records import Edge, Node, When, moment
from codeagent.memory.rows import ROWS_PER_PAGE, insert, memory_row
from codeagent.store.forgetting import forgetting
from codeagent.store.store import Store, off_the_loop
from codeagent.store.tables import checked_id, edges, memories, node_names, nodes, scope_key
from codeagent.tools import Tool

Direction = Literal["out", "in", "both"]
Links = dict[str, list[tuple[Edge, str]]]  # By a node's name: the edges that lead on from it, each with its far end.

LONGEST_PATH = 6


class Filters(TypedDict, total=False):
    """Which edges count: those that hold `at` a time, by default now. `types` are those of the nodes they lead to."""

    scope: str | None
    relations: Collection[str] | None
    types: Collection[str] | None
    min_confidence: float
    inferred: bool
    at: When | None


class Graph:
    """Nodes are given by any of their names, in any letter case. Each method sees one `scope` only."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._store,)

    # Writing.

    def add_node(
        self, name: str, type: str = UNTYPED, *, aliases: Iterable[str] = (), scope: str | None = None
    ) -> None:
        """Add a node, or give one its type and more aliases. A node that only edges had named by an alias is merged."""
        with self._database.changing(scope) as connection:
            node = node_for(connection, name, type, scope)
            changes = {"is_declared": True} | ({} if type == UNTYPED else {"type": label(type, "type")})
            connection.execute(nodes.update().where(nodes.c.id == node).values(changes))
            for alias in _listed(aliases, "aliases"):
                other = connection.execute(nodes.select().where(nodes.c.id.in_(named(alias, scope)))).first()
                if other and other.id == node:
                    continue
                own_type = connection.scalar(sa.select(nodes.c.type).where(nodes.c.id == node))
                if other and (other.is_declared or other.type not in (UNTYPED, own_type)):
                    raise InputError(
                        f"{alias!r} cannot be an alias of {name!r}: it names the {other.type} {other.name!r}."
                    )
                if other:
                    for end in (edges.c.subject, edges.c.object):
                        connection.execute(edges.update().where(end == other.id).values({end: node}))
                    connection.execute(nodes.delete().where(nodes.c.id == other.id))
                add_name(connection, node, alias, scope)

    def add_edge(
        self,
        subject: str,
        relation: str,
        object: str,
        *,
        replaces: bool = False,
        confidence: float = 1.0,
        inferred: bool = False,
        source: str = "",
        since: When | None = None,
        until: When | None = None,
        scope: str | None = None,
        thread: str | None = None,
    ) -> int:
        """Gives its id. With `replaces`, the subject's earlier edges of this relation end where this one starts."""
        statement = Statement(
            subject=subject,
            relation=relation,
            object=object,
            change="replaces" if replaces else "adds",
            confidence=confidence,
            inferred=inferred,
            source=source,
            since=moment(since, "since"),
            until=None if until is None else moment(until, "until"),
        )
        return self.state(statement, scope, thread)

    def end_edge(
        self, subject: str, relation: str, object: str, *, when: When | None = None, scope: str | None = None
    ) -> int:
        """Say that a fact no longer holds. Gives an id, by which `forget_edge` takes that back."""
        ending = Statement(subject=subject, relation=relation, object=object, change="ends", since=moment(when))
        return self.state(ending, scope, None)

    def state(self, statement: Statement, scope: str | None, thread: str | None) -> int:
        with self._database.changing(scope) as connection:
            return statement.store(connection, scope, thread)

    def extract(
        self,
        text: str,
        model: Model | str | None = None,
        *,
        scope: str | None = None,
        thread: str | None = None,
        when: When | None = None,
    ) -> list[Edge]:
        """Add the text as a memory, and the facts that a model finds in it as edges, which go when it is forgotten."""
        row = memory_row(text, scope, thread, said := moment(when))
        usual = sa.select(edges.c.relation).where(edges.c.scope == scope_key(scope)).group_by(edges.c.relation)
        in_use = self._database.rows(usual.order_by(sa.func.count().desc(), edges.c.relation))
        statements = extracted(text, said, [each.relation for each in in_use], model)
        with self._database.changing(scope) as connection:
            memory = insert(connection, memories, row)
            for statement in statements:
                statement.store(connection, scope, thread, memory)
            return [edge_of(each) for each in connection.execute(EDGES.where(edges.c.memory == memory))]

    def forget_node(self, name: str, *, scope: str | None = None) -> bool:
        """Its edges go with it. False if there was no such node."""
        return self._database.erase(*forgetting(scope, nodes.delete().where(nodes.c.id.in_(named(name, scope)))))

    def forget_edge(self, id: int, *, scope: str | None = None) -> bool:
        """What it had superseded holds again. False if the scope has no such edge."""
        return self._database.erase(*forgetting(scope, edges.delete().where(edges.c.id == checked_id(id))))

    # Reading.

    def nodes(self, type: str | None = None, *, scope: str | None = None) -> list[Node]:
        query = sa.select(nodes.c.name, nodes.c.type, node_names.c.name.label("alias")).join(node_names)
        query = query.where(nodes.c.scope == scope_key(scope)).order_by(nodes.c.id)
        query = query.where(nodes.c.type == label(type, "type")) if type else query
        names: dict[tuple[str, str], set[str]] = defaultdict(set)
        for row in self._database.rows(query):
            names[row.name, row.type].add(row.alias)
        return [Node(name, kind, tuple(sorted(aliases - {name}))) for (name, kind), aliases in names.items()]

    def edges(self, node: str | None = None, *, history: bool = False, **filters: Unpack[Filters]) -> list[Edge]:
        """Those of one node or of all, oldest first. With `history`, every one that was ever stated."""
        query, scope = _matching(filters, history=history), filters.get("scope")
        if node is None:
            query = query.where(edges.c.scope == scope_key(scope), _is_of_type(objects, filters))
        else:
            own = named(node, scope).scalar_subquery()
            leaves, arrives = edges.c.subject == own, edges.c.object == own
            query = query.where((leaves & _is_of_type(objects, filters)) | (arrives & _is_of_type(subjects, filters)))
        rows = self._database.rows(query)
        return [edge_of(row) for row in (rows if history else _best_of_each(rows))]

    def traverse(
        self, start: str, depth: int = 1, direction: Direction = "both", **filters: Unpack[Filters]
    ) -> list[Edge]:
        """The edges within `depth` steps, the nearest first."""
        links = self._links(start, checked_count("depth", depth), direction, filters)
        return list(dict.fromkeys(edge for onward in links.values() for edge, _ in onward))

    def paths(
        self,
        start: str,
        end: str,
        depth: int = 4,
        direction: Direction = "both",
        limit: int = 10,
        **filters: Unpack[Filters],
    ) -> list[list[Edge]]:
        """Up to `limit` ways of at most `depth` edges that pass no node twice, the shortest first."""
        if checked_count("depth", depth) > LONGEST_PATH:
            raise InputError(f"depth={depth} is too far to look for paths. Give at most {LONGEST_PATH}.")
        links = self._links(start, depth, direction, filters)
        goal = self._database.scalar(sa.select(nodes.c.name).where(nodes.c.id.in_(named(end, filters.get("scope")))))
        found = _paths(links, next(iter(links)), goal, depth) if links and goal else ()
        return list(islice(found, checked_count("limit", limit)))

    def infer(
        self, first: str, second: str, gives: str, *, scope: str | None = None, at: When | None = None
    ) -> list[Edge]:
        """Wherever A `first` B and B `second` C hold, the edge A `gives` C. It is not stored, so is never stale."""
        at, onward, found = moment(at, "at"), defaultdict(list), []
        for edge in self.edges(relations=[second], scope=scope, at=at):
            onward[edge.subject].append(edge)
        for one in self.edges(relations=[first], scope=scope, at=at):
            for other in (each for each in onward[one.object] if each.object != one.subject):
                words, confidence = (
                    (one.subject, label(gives, "gives"), other.object),
                    one.confidence * other.confidence,
                )
                since, until = max(one.since, other.since), min(filter(None, (one.until, other.until)), default=None)
                found.append(Edge(None, *words, confidence, f"{one}; {other}", since, until, inferred=True))
        return found

    def tools(self, *, read_only: bool = False) -> list[Tool[..., Any]]:
        """For an agent's `tools=`. They see the scope of the run that calls them."""
        return GraphTools(self).tools(read_only)

    add_node_async = off_the_loop(add_node)
    add_edge_async = off_the_loop(add_edge)
    end_edge_async = off_the_loop(end_edge)
    extract_async = off_the_loop(extract)
    forget_node_async = off_the_loop(forget_node)
    forget_edge_async = off_the_loop(forget_edge)
    nodes_async = off_the_loop(nodes)
    edges_async = off_the_loop(edges)
    traverse_async = off_the_loop(traverse)
    paths_async = off_the_loop(paths)
    infer_async = off_the_loop(infer)

    def _links(self, start: str, depth: int, direction: Direction, filters: Filters) -> Links:
        """Breadth first, so `start` is the first key."""
        ways = {
            "out": [(subjects, objects)],
            "in": [(objects, subjects)],
            "both": [(subjects, objects), (objects, subjects)],
        }
        if direction not in tuple(ways):
            raise InputError(f'direction={direction!r} is not one of "out", "in" and "both".')
        query = _matching(filters)
        links: Links = defaultdict(list)
        with self._database.connect() as connection:
            frontier = list(connection.scalars(named(start, filters.get("scope"))))
            seen = set(frontier)
            while frontier and (depth := depth - 1) >= 0:
                pages = [frontier[at : at + ROWS_PER_PAGE] for at in range(0, len(frontier), ROWS_PER_PAGE)]
                reached = set()
                for page, (near, far) in ((page, way) for page in pages for way in ways[direction]):
                    step = query.add_columns(
                        near.c.name.label("near"), far.c.name.label("far"), far.c.id.label("far_id")
                    )
                    step = step.where(near.c.id.in_(page), _is_of_type(far, filters))
                    for row in _best_of_each(connection.execute(step)):
                        links[row.near].append((edge_of(row), row.far))
                        reached.add(row.far_id)
                frontier = sorted(reached - seen)
                seen |= reached
        return dict(links)


def _listed(names: Iterable[str], what: str) -> list[str]:
    return [
        tidy(each, what) for each in ([names] if isinstance(names, str) or not isinstance(names, Iterable) else names)
    ]


def _matching(filters: Filters, *, history: bool = False) -> sa.Select[Any]:
    reject_unknown(filters, Filters, "The graph")
    floor = checked_confidence(filters.get("min_confidence", 0), "min_confidence")
    query = EDGES.where(edges.c.confidence >= floor)
    if (relations := filters.get("relations")) is not None:
        query = query.where(edges.c.relation.in_([label(each, "relation") for each in _listed(relations, "relations")]))
    if not filters.get("inferred", True):
        query = query.where(~edges.c.inferred)
    if not history:
        query = query.where(holding_at(seconds(filters.get("at"), "at")))
    return query.params(floor=floor)


def _is_of_type(node: sa.FromClause, filters: Filters) -> sa.ColumnElement[bool]:
    types = filters.get("types")
    return sa.true() if types is None else node.c.type.in_([label(each, "type") for each in _listed(types, "types")])


def _best_of_each(rows: Iterable[sa.Row[Any]]) -> list[sa.Row[Any]]:
    """A fact that was stated several times counts once: a stated edge before an inferred one, and then the surest."""
    same: dict[tuple[int, str, int], list[sa.Row[Any]]] = defaultdict(list)
    for row in rows:
        same[row.subject, row.relation, row.object].append(row)
    return [max(each, key=lambda row: (not row.inferred, row.confidence)) for each in same.values()]


def _paths(links: Links, start: str, goal: str, depth: int) -> Iterator[list[Edge]]:
    within = [{goal}]  # By a number of steps: the nodes from which so many reach the goal, never by way of the start.
    for _ in range(depth - 1):
        ends = (name for name, onward in links.items() if any(far in within[-1] for _, far in onward))
        within.append(set(ends) - {start, goal})

    def walk(passed: list[str], steps: int) -> Iterator[list[Edge]]:
        if steps == 0:
            yield []
            return
        for edge, far in links[passed[-1]]:
            if far in within[steps - 1] and far not in passed:
                yield from ([edge, *rest] for rest in walk([*passed, far], steps - 1))

    for steps in range(1, depth + 1):
        yield from walk([start], steps)
