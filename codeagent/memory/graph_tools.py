"""The graph as an agent's tools."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from codeagent.core.errors import InputError, ToolError
from codeagent.core.run import ANONYMOUS, RunContext
from codeagent.core.text import nearest_names
from codeagent.memory.graph_rows import UNTYPED, Change, Statement
from codeagent.memory.records import Edge, Node, moment
from codeagent.tools import Tool

MOST_FACTS = 50
DEEPEST = 3


class _Graph(Protocol):
    def state(self, statement: Statement, scope: str | None, thread: str | None) -> int: ...

    def nodes(self, *, scope: str | None) -> list[Node]: ...

    def traverse(self, start: str, depth: int, *, scope: str | None, at: str | None) -> list[Edge]: ...

    def paths(self, start: str, end: str, *, scope: str | None) -> list[list[Edge]]: ...


class GraphTools:
    def __init__(self, graph: _Graph) -> None:
        self._graph = graph

    def tools(self, read_only: bool) -> list[Tool[..., Any]]:
        reading: list[Tool[..., Any]] = [
            Tool(self.find_facts, side_effects=False),
            Tool(self.find_paths, side_effects=False),
        ]
        return reading if read_only else [*reading, Tool(self.add_fact)]

    def find_facts(self, ctx: RunContext[Any], name: str, depth: int = 1, on: str | None = None) -> list[str]:
        """Look up what is known of a person, place or thing.

        Args:
            depth: How many relations away to look, from 1 to 3.
            on: A date such as 2024-05-31, for what was true then.
        """
        with _scope_of(ctx) as scope:
            found = self._graph.traverse(name, max(1, min(depth, DEEPEST)), scope=scope, at=on)
            if not found:
                names = (each for node in self._graph.nodes(scope=scope) for each in (node.name, *node.aliases))
                return [f"No fact was found. Similar names: {nearest_names(name, names, most=5, cutoff=0.4)}"]
        rest = [f"({len(found) - MOST_FACTS:,} more are not shown.)"] if len(found) > MOST_FACTS else []
        return [*map(_in_words, found[:MOST_FACTS]), *rest]

    def find_paths(self, ctx: RunContext[Any], start: str, end: str) -> list[Sequence[str]]:
        """Find the chains of facts that connect two names, the shortest first."""
        with _scope_of(ctx) as scope:
            return [[_in_words(edge) for edge in path] for path in self._graph.paths(start, end, scope=scope)]

    def add_fact(
        self,
        ctx: RunContext[Any],
        subject: str,
        relation: str,
        object: str,
        change: Change = "adds",
        subject_type: str = UNTYPED,
        object_type: str = UNTYPED,
        inferred: bool = False,
        confidence: float = 1.0,
    ) -> str:
        """Record a fact, such as Ada lives_in Oslo.

        Args:
            change: "replaces" if it takes the place of the subject's earlier object, "ends" if it is no longer true.
            inferred: True if you concluded it, and were not told it.
        """
        with _scope_of(ctx) as scope:
            statement = Statement(
                subject=subject,
                relation=relation,
                object=object,
                subject_type=subject_type,
                object_type=object_type,
                change=change,
                confidence=confidence,
                inferred=inferred,
                since=moment(None),
                source=f"run {ctx.run_id}",
            )
            self._graph.state(statement, scope, ctx.thread)
        return "Recorded."


@contextmanager
def _scope_of(ctx: RunContext[Any]) -> Iterator[str | None]:
    """A mistake in the arguments goes back to the model."""
    if ctx.scope == ANONYMOUS:
        raise ToolError("No facts are kept for a caller without an identity.")
    try:
        yield ctx.scope
    except InputError as error:
        raise ToolError(error.message) from None


def _in_words(edge: Edge) -> str:
    until = f" until {edge.until.date()}" if edge.until else ""
    return f"{edge}, since {edge.since.date()}{until}, confidence {edge.confidence:.2g}"
