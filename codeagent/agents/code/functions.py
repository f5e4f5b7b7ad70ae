"""A CodeAgent's many functions: the prompt describes those that match the question, and the model asks for others.

It asks in its reply, and not in the sandbox, so that asking works in private mode and is never taken for an answer.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.search import Index
from codeagent.tools.shelf import MOST_FOUND, MOST_TOOLS_SENT, best_matches, names_in_brief

MOST_SHOWN = 10
MOST_SEARCHES = 8

_SEARCH = re.compile(r"""\bsearch_functions\(\s*(?:\w+\s*=\s*)?(["'])(.+?)\1""")
_FUNCTION = re.compile(r"^def ([\w.]+)\(.*(?:\n    .*)*", re.MULTILINE)
_TYPE = re.compile(r"\n    # \w+ has .*")

_INTRODUCTION = (
    "{count} functions are already loaded. {names}\n"
    "Do not guess how one that is not described below is called. To see it, reply with only "
    'search_functions("its name, or what it does").'
)
_FOUND = "No code was run. These functions match:"
_NOT_FOUND = "No code was run, and no function matches. Try other words, or a function's name."


def with_types_once(descriptions: Iterable[str]) -> list[str]:
    """The descriptions of symbols, in which only the first function that uses a type describes it."""
    seen: set[str] = set()

    def once(line: re.Match[str]) -> str:
        is_new = line[0] not in seen
        seen.add(line[0])
        return line[0] if is_new else ""

    return [_TYPE.sub(once, text) for text in descriptions]


class Functions:
    """`listed` are the symbols that the prompt describes as usual. With few functions, that is all of them."""

    def __init__(self, run: Run, describe: Callable[[str, Any], str]) -> None:
        self._describe = describe
        owners = Counter(name.partition(".")[0] for name in run.tools)
        # A run that was stored before there was a search was told of every function, and must go on so.
        may_search = "search_functions" not in run.symbols and not run.session.began_before(3)
        are_many = may_search and len(run.tools) > MOST_TOOLS_SENT
        self._shelved = {
            name: value
            for name, value in run.symbols.items()
            if are_many and (name in run.tools or owners[name] > MOST_SHOWN)
        }
        self.listed = {name: value for name, value in run.symbols.items() if name not in self._shelved}

    def introduction(self, question: str) -> str:
        if not self._shelved:
            return ""
        names = names_in_brief(self._entries)
        notes = (
            _FUNCTION.sub("", text).strip() for text in self._texts if _FUNCTION.search(text)
        )  # Such as the docstring of a class.
        lead = _INTRODUCTION.format(count=len(self._entries), names=names)
        return paragraphs(lead, "\n".join(filter(None, notes)), self._described([question], MOST_SHOWN))

    def searched_by(self, reply: str) -> str | None:
        """What to answer, if the reply is a search."""
        if not (self._shelved and (queries := [found[2] for found in _SEARCH.finditer(reply)])):
            return None
        found = self._described(queries[:MOST_SEARCHES], MOST_FOUND)
        return f"{_FOUND}\n{found}" if found else _NOT_FOUND

    def _described(self, queries: list[str], most: int) -> str:
        names = dict.fromkeys(
            name for query in queries for name in best_matches(self._index, self._entries, query, most)
        )
        return "\n".join(with_types_once(self._entries[name] for name in names))

    @cached_property
    def _texts(self) -> list[str]:
        return [self._describe(name, value) for name, value in self._shelved.items()]

    @cached_property
    def _entries(self) -> dict[str, str]:
        """A text for each function, or for each symbol that a describer of the user's words in its own way."""
        entries: dict[str, str] = {}
        for name, text in zip(self._shelved, self._texts, strict=True):
            entries |= {found[1]: found[0] for found in _FUNCTION.finditer(text)} or {name: text}
        return entries

    @cached_property
    def _index(self) -> Index[str]:
        return Index({name: f"{name} {text}" for name, text in self._entries.items()})
