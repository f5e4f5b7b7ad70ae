"""The statements that delete memories, threads, runs and scopes, with all that was derived from them."""

from __future__ import annotations

import sqlalchemy as sa

from codeagent.core.run import new_id
from codeagent.store.tables import (
    checked,
    edges,
    lessons,
    memories,
    memory_scopes,
    metadata,
    nodes,
    runs,
    scope_key,
    trials,
)


def new_erasure(scope: str | None) -> sa.Update:
    """Tells the scope's indexes, and any reflection that is under way, that something was deleted."""
    return memory_scopes.update().where(memory_scopes.c.scope == scope_key(scope)).values(erasure=new_id())


def forgetting(scope: str | None, *deletions: sa.Delete) -> list[sa.Delete | sa.Update]:
    """For `Database.erase`: the deletions within the scope, and that of the nodes which only they named."""
    key = scope_key(scope)
    is_named = sa.exists().where(edges.c.subject == nodes.c.id) | sa.exists().where(edges.c.object == nodes.c.id)
    return [
        new_erasure(scope),
        *(each.where(each.table.c.scope == key) for each in deletions),
        nodes.delete().where(nodes.c.scope == key, ~nodes.c.is_declared, ~is_named),
    ]


def forgetting_thread(name: str, scope: str | None) -> list[sa.Delete | sa.Update]:
    checked(name, "thread")
    derived = (memories, edges, lessons, trials)
    return forgetting(scope, *(table.delete().where(table.c.thread == name) for table in derived))


def forgetting_runs(ids: list[str] | sa.Select[str], scope: str | None) -> list[sa.Delete | sa.Update]:
    """The runs are locked before the scope, as when a thread is deleted, so that the two cannot deadlock."""
    key, tables = scope_key(scope), (runs, lessons, trials)
    own, *derived = (table.delete().where(table.c.scope == key, table.c.run_id.in_(ids)) for table in tables)
    return [own, new_erasure(scope), *derived]


def forgetting_scope(scope: str | None) -> list[sa.Delete]:
    """A table without a scope of its own follows one that has, by a cascade."""
    return [
        table.delete().where(table.c.scope == scope_key(scope))
        for table in metadata.sorted_tables
        if "scope" in table.c
    ]
