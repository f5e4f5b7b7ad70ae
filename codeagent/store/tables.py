"""The tables as they are at `REVISION`. A change here needs a new file in migrations/versions."""

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, MetaData, Table, Text, UniqueConstraint

REVISION = "1"
VERSION_TABLE = "codeagent_version"

metadata = MetaData()
_Key = BigInteger().with_variant(Integer, "sqlite")

# Content is JSON in text columns, since PostgreSQL's JSON types refuse NaN, NUL and lone surrogates.
# `scope` is "" where none was given, and times are seconds since 1970 by the database's clock.

threads = Table(
    "codeagent_threads",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("turns", Integer, nullable=False),
    Column("updated", Double, nullable=False),
    UniqueConstraint("scope", "name", name="codeagent_threads_name"),
    sqlite_autoincrement=True,
)

turns = Table(
    "codeagent_turns",
    metadata,
    Column("thread", _Key, ForeignKey(threads.c.id, ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("tokens", Integer, nullable=False),
    Column("messages", Text, nullable=False),
)

runs = Table(
    "codeagent_runs",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("thread", _Key, ForeignKey(threads.c.id, ondelete="CASCADE")),
    Column("status", Text, nullable=False),
    Column("started", Double, nullable=False),
    Column("owner", Text),
    Column("lease_until", Double),
    Column("label", Text, nullable=False),
    Column("ending", Text),
    Column("opening", Text, nullable=False),
    UniqueConstraint("scope", "run_id", name="codeagent_runs_name"),
    Index("codeagent_runs_recent", "scope", "id"),
    Index("codeagent_runs_thread", "thread"),
    sqlite_autoincrement=True,
)

steps = Table(
    "codeagent_steps",
    metadata,
    Column("run", _Key, ForeignKey(runs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("path", Text, primary_key=True),
    Column("branches", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("effect", Text, nullable=False),
    Column("outcome", Text),
)
