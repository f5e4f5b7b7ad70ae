"""Turns get facts beside their messages, threads summaries, unfinished runs a turn, and sandboxes handles."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_ANSWER_LEAD = "\nIt gave:\n"  # In format 1, the last part of a CodeAgent's reply is this and the answer.


def upgrade() -> None:
    _add_states()
    op.add_column("codeagent_runs", sa.Column("reply", sa.Text))
    op.create_index("codeagent_runs_status", "codeagent_runs", ["status", "id"])
    op.add_column("codeagent_turns", sa.Column("facts", sa.Text))
    op.add_column("codeagent_threads", sa.Column("summary", sa.Text))
    op.add_column("codeagent_threads", sa.Column("private_summary", sa.Text))
    op.add_column("codeagent_runs", sa.Column("turn", sa.Integer))

    turns = sa.table("codeagent_turns", *map(sa.column, ("thread", "number", "messages", "facts")))
    connection = op.get_bind()
    with_answers = sa.select(turns.c.thread, turns.c.number).where(turns.c.messages.contains("It gave:"))
    for thread, number in connection.execute(with_answers).all():
        this = sa.and_(turns.c.thread == thread, turns.c.number == number)
        parts = json.loads(connection.execute(sa.select(turns.c.messages).where(this)).scalar_one())[-1]["parts"]
        if len(parts) > 1 and (text := parts[-1].get("text", "")).startswith(_ANSWER_LEAD):
            facts = json.dumps({"question": "", "answer": text.removeprefix(_ANSWER_LEAD)})
            connection.execute(turns.update().where(this).values(facts=facts))

    steps = sa.table("codeagent_steps", *(sa.column(name, sa.Text) for name in ("path", "kind", "outcome")))
    opened = sa.and_(steps.c.kind == "OpenSandbox", steps.c.outcome == json.dumps({"result": None}))
    connection.execute(steps.update().where(opened).values(outcome='{"result": "' + steps.c.path + '"}'))


def _add_states() -> None:
    """The tables that keep the state of a stateful proxy."""
    key = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "codeagent_states",
        sa.Column("id", key, primary_key=True),
        sa.Column("scope", sa.Text, nullable=False),
        sa.Column("proxy", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("answered", sa.Integer, nullable=False),
        sa.Column("tickets", sa.BigInteger, nullable=False),
        sa.UniqueConstraint("scope", "proxy", "name", name="codeagent_states_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "codeagent_state_calls",
        sa.Column("state", key, sa.ForeignKey("codeagent_states.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("path", sa.Text, primary_key=True),
        sa.Column("ticket", sa.BigInteger, nullable=False),
        sa.Column("lease_until", sa.Double),
        sa.Column("seen", sa.Integer),
        sa.Column("messages", sa.Text),
    )
    op.create_index("codeagent_state_calls_queue", "codeagent_state_calls", ["state", "lease_until"])
