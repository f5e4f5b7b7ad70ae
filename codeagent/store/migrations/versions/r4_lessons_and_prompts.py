"""Lessons, and versions of prompts with their deployments and trials."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

_KEY = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _create_scoped_table(
        "codeagent_lessons",
        *_required(topic=sa.Text, run_id=sa.Text, content=sa.Text, helped=sa.Integer, missed=sa.Integer),
        sa.Column("thread", sa.Text),
        sa.ForeignKeyConstraint(["scope"], ["codeagent_memory_scopes.scope"], ondelete="CASCADE"),
        sa.Index("codeagent_lessons_topic", "scope", "topic"),
    )
    _create_scoped_table(
        "codeagent_prompt_versions",
        *_required(name=sa.Text, number=sa.Integer, added=sa.Double),
        sa.Column("content", sa.Text),
        sa.UniqueConstraint("scope", "name", "number", name="codeagent_prompt_versions_number"),
    )
    _create_scoped_table(
        "codeagent_deployments",
        *_required(name=sa.Text, content=sa.Text),
        sa.Index("codeagent_deployments_name", "scope", "name", "id"),
    )
    _create_scoped_table(
        "codeagent_trials",
        *_required(run_id=sa.Text, owner=sa.Text, name=sa.Text, version=sa.Integer, unit=sa.Text),
        sa.Column("thread", sa.Text),
        sa.Column("deployment", _KEY),
        *(sa.Column(name, sa.Double) for name in ("success", "score")),
        sa.UniqueConstraint("scope", "run_id", "name", name="codeagent_trials_run"),
    )
    for metric in ("success", "score"):
        columns, known = ["owner", "name", "version", "id"], sa.text(f"{metric} IS NOT NULL")
        op.create_index(
            f"codeagent_trials_{metric}", "codeagent_trials", columns, sqlite_where=known, postgresql_where=known
        )


def _required(**types: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in types.items()]


def _create_scoped_table(name: str, *parts: Any) -> None:
    id = sa.Column("id", _KEY, primary_key=True)
    op.create_table(name, id, *_required(scope=sa.Text), *parts, sqlite_autoincrement=True)
