"""Long-term memories, their embeddings, and the graph of facts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "codeagent_memory_scopes",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("erasure", sa.Text, nullable=False),
    )
    _create_scoped_table(
        "codeagent_memories",
        sa.Column("thread", sa.Text),
        sa.Column("turn", sa.Text),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("said", sa.Text, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.UniqueConstraint("turn", "role", name="codeagent_memories_turn"),
        sa.Index("codeagent_memories_order", "scope", "id"),
        sa.Index("codeagent_memories_thread", "scope", "thread"),
    )
    op.create_table(
        "codeagent_vectors",
        sa.Column("memory", _KEY, _part_of("codeagent_memories.id"), primary_key=True),
        sa.Column("embedder", sa.Text, primary_key=True),
        sa.Column("vector", sa.LargeBinary, nullable=False),
    )
    _create_scoped_table(
        "codeagent_nodes",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("is_declared", sa.Boolean, nullable=False),
        sa.Index("codeagent_nodes_scope", "scope"),
    )
    op.create_table(
        "codeagent_node_names",
        sa.Column("scope", sa.Text, primary_key=True),
        sa.Column("folded", sa.Text, primary_key=True),
        sa.Column("node", _KEY, _part_of("codeagent_nodes.id"), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Index("codeagent_node_names_node", "node"),
    )
    _create_scoped_table(
        "codeagent_edges",
        sa.Column("subject", _KEY, _part_of("codeagent_nodes.id"), nullable=False),
        sa.Column("relation", sa.Text, nullable=False),
        sa.Column("object", _KEY, _part_of("codeagent_nodes.id"), nullable=False),
        sa.Column("change", sa.Text, nullable=False),
        sa.Column("confidence", sa.Double, nullable=False),
        sa.Column("inferred", sa.Boolean, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
        sa.Column("until", sa.Double),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("thread", sa.Text),
        sa.Column("memory", _KEY, _part_of("codeagent_memories.id")),
        sa.Index("codeagent_edges_subject", "subject", "relation", "change", "since"),
        sa.Index("codeagent_edges_object", "object"),
        sa.Index("codeagent_edges_thread", "scope", "thread"),
        sa.Index("codeagent_edges_memory", "memory"),
    )


def _create_scoped_table(name: str, *parts: Any) -> None:
    scope = sa.Column("scope", sa.Text, _part_of("codeagent_memory_scopes.scope"), nullable=False)
    op.create_table(name, sa.Column("id", _KEY, primary_key=True), scope, *parts, sqlite_autoincrement=True)


def _part_of(column: str) -> sa.ForeignKey:
    return sa.ForeignKey(column, ondelete="CASCADE")
