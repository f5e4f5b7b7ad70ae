"""The statements that delete memories, with all that was derived from them."""

from __future__ import annotations

import sqlalchemy as sa

from codeagent.core.run import new_id
from codeagent.store.tables import checked, edges, memories, memory_scopes, nodes, scope_key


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
    return forgetting(scope, *(table.delete().where(table.c.thread == name) for table in (memories, edges)))
