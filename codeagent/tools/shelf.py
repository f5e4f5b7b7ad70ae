"""Which tools a model is sent. Past a few dozen, it gets those that match the user's words, a tool that searches the
rest, and those that it has found.

All this is read from the conversation, so it lasts through a thread's turns and a resume.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from codeagent.core.messages import Message, ToolCall, ToolResult
from codeagent.core.model import ToolSpec
from codeagent.core.run import RunTool
from codeagent.core.text import clip
from codeagent.tools.tool import Tool

if TYPE_CHECKING:
    from codeagent.search import Index

MOST_TOOLS_SENT = 40
MOST_FOUND = 5
ROOM_FOR_NAMES = 3000
LONGEST_QUERY = 1000

_SEARCH = (
    "Find tools by what they do. You have {count} tools in all, and can call one once you have found it. "
    "Search before you say that something cannot be done. {names}"
)
_FOUND = "You can now call these tools:"
_NOT_FOUND = "No tool matches. Try other words, or a tool's name."


class Shelf:
    """`tools` are those that may be called, the one that searches included."""

    def __init__(self, tools: Mapping[str, RunTool]) -> None:
        self._specs = {name: tool.spec for name, tool in tools.items()}
        self._searcher: Tool[..., str] | None = None
        self.tools = tools
        if len(tools) > MOST_TOOLS_SENT:
            name = "search_tools"
            while name in tools:
                name += "_"
            description = _SEARCH.format(count=len(tools), names=names_in_brief(tools))
            self._searcher = Tool(self._search, name=name, description=description, side_effects=False)
            self.tools = {**tools, name: self._searcher}

    def offered(self, messages: Sequence[Message]) -> tuple[ToolSpec, ...]:
        if self._searcher is None:
            return tuple(self._specs.values())
        named: list[str] = []
        for message in messages:
            # A small model guesses a tool's parameters sooner than search for it, so the user's words are a search too.
            matches = self._matches(message.text[:LONGEST_QUERY]) if message.role == "user" else []
            if matches and matches[0] not in named[-MOST_TOOLS_SENT:]:
                named += matches
            named += (name for name in _names_in(message, self._searcher.name) if name in self._specs)
        latest = list(dict.fromkeys(reversed(named)))[:MOST_TOOLS_SENT]
        # In the order of finding, so that a provider's cache of the request holds until a new tool is found.
        return (self._searcher.spec, *(self._specs[name] for name in dict.fromkeys(named) if name in latest))

    def _search(self, query: str) -> str:
        """Search the tools.

        Args:
            query: A few English words for one thing to do, or the names of tools.
        """
        found = self._matches(query)
        lines = [f"{name}: {clip(' '.join(self._specs[name].description.split()), 200)}" for name in found]
        return "\n".join([_FOUND, *lines]) if found else _NOT_FOUND

    def _matches(self, query: str) -> list[str]:
        return best_matches(self._index, self._specs, query, MOST_FOUND)

    @cached_property
    def _index(self) -> Index[str]:
        specs = self._specs.items()
        return _index_of(
            *((name, " ".join([name, name, each.description, *_words(each.parameters)])) for name, each in specs)
        )


@lru_cache(maxsize=16)
def _index_of(*texts: tuple[str, str]) -> Index[str]:
    """Every run of an agent has the same tools."""
    from codeagent.search import Index  # Most agents have few tools, and need not load it.

    return Index(dict(texts))


def best_matches(index: Index[str], names: Collection[str], query: str, most: int) -> list[str]:
    """The names that the query gives exactly come first."""
    exact = [name for word in query.replace(",", " ").split() if (name := word.strip("'\"`().?")) in names]
    return list(dict.fromkeys([*exact, *(name for name, _ in index.search(query, most))]))[:most]


def names_in_brief(names: Collection[str]) -> str:
    """All the names, or as many as there is room for from all over the list, to show what there is to search for."""
    every = -(-len(", ".join(names)) // ROOM_FOR_NAMES)
    return f"{'Their names' if every <= 1 else 'Some of their names'}: {', '.join(list(names)[:: max(every, 1)])}"


def _names_in(message: Message, searcher: str) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, ToolCall):
            yield part.name
        elif isinstance(part, ToolResult) and part.name == searcher:
            yield from (line.partition(":")[0] for line in part.content.splitlines())


def _words(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices in a schema, without its keywords."""
    if isinstance(schema, dict):
        for key, part in schema.items():
            if key in ("properties", "enum") and isinstance(part, dict | list):
                yield from map(str, part)
            yield from [part] if key == "description" and isinstance(part, str) else _words(part)
    elif isinstance(schema, list):
        for part in schema:
            yield from _words(part)
