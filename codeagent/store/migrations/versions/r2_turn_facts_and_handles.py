"""A turn says what its code gave apart from its messages, and opening a sandbox gives a handle."""

import json

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_ANSWER_LEAD = "\nIt gave:\n"  # In format 1, the last part of a CodeAgent's reply is this and the answer.


def upgrade() -> None:
    op.add_column("codeagent_turns", sa.Column("facts", sa.Text))
    turns = sa.table("codeagent_turns", *map(sa.column, ("thread", "number", "messages", "facts")))
    connection = op.get_bind()
    with_answers = sa.select(turns.c.thread, turns.c.number).where(turns.c.messages.contains("It gave:"))
    for thread, number in connection.execute(with_answers).all():
        this = sa.and_(turns.c.thread == thread, turns.c.number == number)
        parts = json.loads(connection.execute(sa.select(turns.c.messages).where(this)).scalar_one())[-1]["parts"]
        if len(parts) > 1 and (text := parts[-1].get("text", "")).startswith(_ANSWER_LEAD):
            facts = json.dumps({"answer": text.removeprefix(_ANSWER_LEAD)})
            connection.execute(turns.update().where(this).values(facts=facts))

    steps = sa.table("codeagent_steps", *(sa.column(name, sa.Text) for name in ("path", "kind", "outcome")))
    opened = sa.and_(steps.c.kind == "OpenSandbox", steps.c.outcome == json.dumps({"result": None}))
    connection.execute(steps.update().where(opened).values(outcome='{"result": "' + steps.c.path + '"}'))
