"""The tables as they are at `REVISION`, and the names that key them. A change to a table needs a new migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.schema import SchemaItem

from codeagent.core.errors import InputError
from codeagent.core.settings import checked_count
from codeagent.core.text import clip

REVISION = "4"
VERSION_TABLE = "codeagent_version"

metadata = MetaData()
_Key = BigInteger().with_variant(Integer, "sqlite")


def _numbered(name: str, *parts: SchemaItem) -> Table:
    """A table whose rows have an `id` that is never used again."""
    return Table(name, metadata, Column("id", _Key, primary_key=True), *parts, sqlite_autoincrement=True)


# Content is JSON in text columns, since PostgreSQL's JSON types refuse NaN, NUL and lone surrogates.
# `scope` is "" where none was given, and times are seconds since 1970 by the database's clock.

threads = _numbered(
    "codeagent_threads",
    Column("scope", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("turns", Integer, nullable=False),
    Column("updated", Double, nullable=False),
    Column("summary", Text),  # Of the turns that no longer fit.
    Column("private_summary", Text),  # The same, for an agent that may see no values.
    UniqueConstraint("scope", "name", name="codeagent_threads_name"),
)

turns = Table(
    "codeagent_turns",
    metadata,
    Column("thread", _Key, ForeignKey(threads.c.id, ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("tokens", Integer, nullable=False),
    Column("messages", Text, nullable=False),
    Column("facts", Text),  # The other fields of the `Turn`, if it has any.
)

runs = _numbered(
    "codeagent_runs",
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
    Column("turn", Integer),  # The turn that stands for the run in its thread while it is unfinished.
    Column("reply", Text),  # What a server gave, or will give, the run's caller.
    UniqueConstraint("scope", "run_id", name="codeagent_runs_name"),
    Index("codeagent_runs_recent", "scope", "id"),
    Index("codeagent_runs_thread", "thread"),
    Index("codeagent_runs_status", "status", "id"),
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

states = _numbered(
    "codeagent_states",
    Column("scope", Text, nullable=False),
    Column("proxy", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("answered", Integer, nullable=False),
    Column("tickets", BigInteger, nullable=False),
    UniqueConstraint("scope", "proxy", "name", name="codeagent_states_name"),
)

state_calls = Table(
    "codeagent_state_calls",
    metadata,
    Column("state", _Key, ForeignKey(states.c.id, ondelete="CASCADE"), primary_key=True),
    Column("run_id", Text, primary_key=True),
    Column("path", Text, primary_key=True),
    Column("ticket", BigInteger, nullable=False),
    Column("lease_until", Double),  # Set while the call waits or runs.
    Column("seen", Integer),  # How many answered calls it was shown.
    Column("messages", Text),  # The call and its result, once it is answered.
    Index("codeagent_state_calls_queue", "state", "lease_until"),
)

# Whoever changes a scope's memories, graph, lessons or prompts locks its row here, so that ids commit in order.
memory_scopes = Table(
    "codeagent_memory_scopes",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("erasure", Text, nullable=False),  # Random, and new after each deletion, which tells indexes of it.
)

memories = _numbered(
    "codeagent_memories",
    Column("scope", Text, ForeignKey(memory_scopes.c.scope, ondelete="CASCADE"), nullable=False),
    Column("thread", Text),  # A name, since the thread may be kept elsewhere.
    Column("turn", Text),  # A digest of the run and its words, if an agent added it.
    Column("role", Text, nullable=False),  # "note", "user", "assistant", or "agent" for a sub-agent's task.
    Column("said", Text, nullable=False),  # When, in ISO 8601 as given, since the date that is searched is local.
    Column("text", Text, nullable=False),
    UniqueConstraint("turn", "role", name="codeagent_memories_turn"),
    Index("codeagent_memories_order", "scope", "id"),
    Index("codeagent_memories_thread", "scope", "thread"),
)

vectors = Table(
    "codeagent_vectors",
    metadata,
    Column("memory", _Key, ForeignKey(memories.c.id, ondelete="CASCADE"), primary_key=True),
    Column("embedder", Text, primary_key=True),
    Column("vector", LargeBinary, nullable=False),  # Little-endian 32-bit floats, of unit length.
)

nodes = _numbered(
    "codeagent_nodes",
    Column("scope", Text, ForeignKey(memory_scopes.c.scope, ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Column("type", Text, nullable=False),
    Column("is_declared", Boolean, nullable=False),  # If not, only edges named it, and it goes with the last of them.
    Index("codeagent_nodes_scope", "scope"),
)

node_names = Table(
    "codeagent_node_names",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("folded", Text, primary_key=True),  # The name in NFKC and case-folded.
    Column("node", _Key, ForeignKey(nodes.c.id, ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Index("codeagent_node_names_node", "node"),
)

# A row is one statement and is never changed. Which supersedes which is worked out when they are read.
edges = _numbered(
    "codeagent_edges",
    Column("scope", Text, ForeignKey(memory_scopes.c.scope, ondelete="CASCADE"), nullable=False),
    Column("subject", _Key, ForeignKey(nodes.c.id, ondelete="CASCADE"), nullable=False),
    Column("relation", Text, nullable=False),
    Column("object", _Key, ForeignKey(nodes.c.id, ondelete="CASCADE"), nullable=False),
    Column("change", Text, nullable=False),  # "adds", "replaces" or "ends".
    Column("confidence", Double, nullable=False),
    Column("inferred", Boolean, nullable=False),
    Column("since", Double, nullable=False),
    Column("until", Double),
    Column("source", Text, nullable=False),
    Column("thread", Text),
    Column("memory", _Key, ForeignKey(memories.c.id, ondelete="CASCADE")),
    Index("codeagent_edges_subject", "subject", "relation", "change", "since"),
    Index("codeagent_edges_object", "object"),
    Index("codeagent_edges_thread", "scope", "thread"),
    Index("codeagent_edges_memory", "memory"),
)

lessons = _numbered(
    "codeagent_lessons",
    Column("scope", Text, ForeignKey(memory_scopes.c.scope, ondelete="CASCADE"), nullable=False),
    Column("topic", Text, nullable=False),  # A digest of the agent's name and of which data it works on.
    Column("thread", Text),
    Column("run_id", Text, nullable=False),  # The run that `content` comes from.
    Column("content", Text, nullable=False),
    Column("helped", Integer, nullable=False),
    Column("missed", Integer, nullable=False),
    Index("codeagent_lessons_topic", "scope", "topic"),
)

prompt_versions = _numbered(
    "codeagent_prompt_versions",
    Column("scope", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("added", Double, nullable=False),
    Column("content", Text),  # Null once it is deleted, so that its number is not used again.
    UniqueConstraint("scope", "name", "number", name="codeagent_prompt_versions_number"),
)

# The latest of a name is in force.
deployments = _numbered(
    "codeagent_deployments",
    Column("scope", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("content", Text, nullable=False),
    Index("codeagent_deployments_name", "scope", "name", "id"),
)

# Which version a run had, and how it went. The `scope` is the run's, and the `owner` that of the version.
trials = _numbered(
    "codeagent_trials",
    Column("scope", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("thread", Text),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("deployment", _Key),
    Column("unit", Text, nullable=False),  # A digest of the key by which traffic is split.
    Column("success", Double),
    Column("score", Double),
    UniqueConstraint("scope", "run_id", "name", name="codeagent_trials_run"),
    *(
        Index(f"codeagent_trials_{each}", "owner", "name", "version", "id", sqlite_where=known, postgresql_where=known)
        for each in ("success", "score")
        for known in [text(f"{each} IS NOT NULL")]
    ),
)


LONGEST_NAME = 255


def checked(name: str, what: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()):
        raise InputError(
            f"{what}={clip(repr(name), 80)} cannot be used. Give a string of 1 to {LONGEST_NAME} printable characters."
        )
    return name


def checked_id(id: int) -> int:
    if type(id) is not int or not 0 <= id < 2**63:
        raise InputError(f"{clip(repr(id), 80)} is not an id. Give the whole number that adding or searching gave.")
    return id


def checked_limit(limit: int | None) -> int | None:
    """One that is too great for SQL is no limit."""
    return limit if limit is not None and checked_count("limit", limit) < 2**31 else None


def scope_key(scope: str | None) -> str:
    """An empty scope is refused, so that a missing tenant's name cannot reach what was stored without one."""
    return "" if scope is None else checked(scope, "scope")
