"""Threads, their turns, runs and their steps."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Integer, Text, UniqueConstraint

revision = "1"
down_revision = None


def upgrade() -> None:
    key = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "codeagent_threads",
        Column("id", key, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("scope", "name")),
        Column("turns", Integer, nullable=False),
        Column("updated", Double, nullable=False),
        UniqueConstraint("scope", "name", name="codeagent_threads_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "codeagent_turns",
        Column("thread", key, ForeignKey("codeagent_threads.id", ondelete="CASCADE"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("tokens", Integer, nullable=False),
        Column("messages", Text, nullable=False),
    )
    op.create_table(
        "codeagent_runs",
        Column("id", key, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("scope", "run_id", "status", "label")),
        Column("thread", key, ForeignKey("codeagent_threads.id", ondelete="CASCADE")),
        Column("started", Double, nullable=False),
        Column("owner", Text),
        Column("lease_until", Double),
        Column("ending", Text),
        Column("opening", Text, nullable=False),
        UniqueConstraint("scope", "run_id", name="codeagent_runs_name"),
        sqlite_autoincrement=True,
    )
    op.create_index("codeagent_runs_recent", "codeagent_runs", ["scope", "id"])
    op.create_index("codeagent_runs_thread", "codeagent_runs", ["thread"])
    op.create_table(
        "codeagent_steps",
        Column("run", key, ForeignKey("codeagent_runs.id", ondelete="CASCADE"), primary_key=True),
        Column("path", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("branches", "kind", "effect")),
        Column("outcome", Text),
    )
