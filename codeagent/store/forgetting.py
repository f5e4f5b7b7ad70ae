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


def forgetting(scope: str | None, *deletions: sa.Delete) -> list[sa.Delete | sa.Update]:
    """For `Database.erase`: the deletions within the scope, and that of the nodes which only they named."""
    key = scope_key(scope)
    is_named = sa.exists().where(edges.c.subject == nodes.c.id) | sa.exists().where(edges.c.object == nodes.c.id)
    return [
        memory_scopes.update().where(memory_scopes.c.scope == key).values(erasure=new_id()),
        *(each.where(each.table.c.scope == key) for each in deletions),
        nodes.delete().where(nodes.c.scope == key, ~nodes.c.is_declared, ~is_named),
    ]


def forgetting_thread(name: str, scope: str | None) -> list[sa.Delete | sa.Update]:
    checked(name, "thread")
    derived = (memories, edges, lessons, trials)
    return forgetting(scope, *(table.delete().where(table.c.thread == name) for table in derived))


def forgetting_run(run_id: str, scope: str | None) -> list[sa.Delete]:
    key, id = scope_key(scope), checked(run_id, "run_id")
    return [table.delete().where(table.c.scope == key, table.c.run_id == id) for table in (runs, lessons, trials)]


def forgetting_scope(scope: str | None) -> list[sa.Delete]:
    """A table without a scope of its own follows one that has, by a cascade."""
    return [
        table.delete().where(table.c.scope == scope_key(scope))
        for table in metadata.sorted_tables
        if "scope" in table.c
    ]
