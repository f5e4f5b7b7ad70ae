"""A query as its server will split it into tokens, and the check that it is one statement that only reads.

The server gets the query as it was written, less its comments. A parser that wrote it out again would rename columns,
change the meaning of some functions and refuse syntax that it does not know.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from codeagent.databases.errors import BAD_SYNTAX, NOT_ALLOWED, NOT_READ_ONLY, QueryError

MOST_CHARACTERS = 1_000_000

_LETTER = r"A-Za-z_\x80-\U0010ffff"
_STARTS = ("select", "with", "values", "table")
_WRITES = ("insert", "update", "delete", "merge", "replace")
_LOCKS = (("for", "update"), ("for", "share"), ("for", "no", "key"), ("for", "key", "share"), ("lock", "in", "share"))
_SCHEMA_VIEWS = (
    *("tables", "columns", "views", "schemata", "statistics", "table_constraints", "key_column_usage"),
    *("referential_constraints", "constraint_column_usage", "check_constraints"),
)
_ODD_SPACE = re.compile(r"[\s\u200b-\u200d\u2060\ufeff]")
_LOWER = str.maketrans(ascii_uppercase, ascii_lowercase)  # Servers leave other letters as they are.
_COMMENT_MARK = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    """`key` is a word in lower case, or a sign. `name` is what a word or a quoted name stands for."""

    kind: str
    key: str = ""
    name: str = ""


_NOTHING = Token("nothing")


@dataclass(frozen=True)
class Syntax:
    """How a server reads quotes and comments. `text` and `name` are the patterns of quoted ones."""

    text: str
    name: str
    comment: str
    word: str = rf"[{_LETTER}][{_LETTER}0-9$]*+"
    nests_comments: bool = False
    starts: tuple[str, ...] = _STARTS

    @property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(
            rf"(?P<space>[ \t\r\n\f]+)|(?P<comment>{self.comment})|(?P<block>/\*)|(?P<text>{self.text})"
            rf"|(?P<name>{self.name})|(?P<number>(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)"
            rf"|(?P<word>{self.word})|(?P<sign>@@|[!-~])",
            re.DOTALL,
        )


def quoted(mark: str, *, backslash: bool = False) -> str:
    """The pattern of text between two marks, in which a doubled mark stands for itself."""
    return rf"{mark}(?:[^{mark}\\]++|\\.|{mark}{mark})*+{mark}" if backslash else rf"(?:{mark}[^{mark}]*+{mark})++"


class Statement:
    """Making one raises `QueryError` unless the query is a single SELECT. `text` is what the server is to get."""

    def __init__(self, query: str, syntax: Syntax) -> None:
        self.tokens: list[Token] = []
        self.text = "".join(self._read(query, syntax)).strip(" \t\r\n\f")
        first = next((token for token in self.tokens if token.key != "("), _NOTHING)
        if first.key not in syntax.starts:
            raise QueryError(NOT_READ_ONLY, f"This begins with {first.key.upper() or 'no keyword'}.")
        for at, token in enumerate(self.tokens):
            if token.kind == "word" and (clause := self._writing_clause(at)):
                raise QueryError(NOT_READ_ONLY, f"This has {clause.upper()}.")
            if token.name.lower() == "information_schema" and self[at + 2].name.lower() not in _SCHEMA_VIEWS:
                raise QueryError(NOT_ALLOWED, f"Of information_schema, only these are: {', '.join(_SCHEMA_VIEWS)}.")

    def __getitem__(self, at: int) -> Token:
        return self.tokens[at] if 0 <= at < len(self.tokens) else _NOTHING

    def calls(self) -> Iterator[int]:
        """The places of names before a parenthesis, but for those that list the columns of a WITH query."""
        opened: list[int] = []
        for at, token in enumerate(self.tokens):
            if token.key == "(":
                opened.append(at - 1)
            elif token.key == ")" and opened and self[name := opened.pop()].name:
                after = [self[at + step].key for step in range(1, 5)]
                # `f(x) AS (n int)` is a call, so a query has to follow.
                if after[:2] != ["as", "("] or not (
                    after[2] in ("select", "with", "(") or after[2:] == ["values", "("]
                ):
                    yield name
        yield from (name for name in opened if self[name].name)

    def _writing_clause(self, at: int) -> str:
        word = self[at].key
        if word == "into" or (word in _WRITES and self[at - 1].key in ("(", ")") and self[at + 1].name):
            return word
        words = (word, self[at + 1].key, self[at + 2].key)
        return next((" ".join(lock) for lock in _LOCKS if words[: len(lock)] == lock), "")

    def _read(self, query: str, syntax: Syntax) -> Iterator[str]:
        if len(query) > MOST_CHARACTERS or re.search("[\0\ud800-\udfff]", query):
            raise QueryError(BAD_SYNTAX, f"It must be text of at most {MOST_CHARACTERS:,} characters, with no NUL.")
        pattern, at, has_ended, last = syntax.pattern, 0, False, ""
        while at < len(query):
            found = pattern.match(query, at)
            kind, text = (found.lastgroup or "", found[0]) if found else ("", "")
            # Servers differ on what these mean outside quotes, so the tokens after one could not be trusted.
            if not text or text in ("'", '"', "`", "\\") or (kind == "word" and _ODD_SPACE.search(text)):
                raise QueryError(BAD_SYNTAX, f"An open quote or a stray character is at: {query[at : at + 40]!a}")
            at = _end_of_comment(query, at, syntax) if kind == "block" else at + len(text)
            if kind in ("space", "comment", "block") or text == ";":
                has_ended = has_ended or text == ";"
                yield text if kind == "space" else " "
                continue
            if has_ended:
                raise QueryError(NOT_READ_ONLY, "This has several statements. Send each in a call of its own.")
            # PostgreSQL would read on with the first one's escapes, and would decode a name after U&.
            if kind == "text" == self[len(self.tokens) - 1].kind and last[0] in "eE":
                raise QueryError(BAD_SYNTAX, "Join an E'...' string to the next with ||.")
            if kind == "name" and query[max(0, at - len(text) - 2) : at - len(text)].lower() == "u&":
                raise QueryError(BAD_SYNTAX, 'Write the name plainly, without U&"...".')
            key = text.translate(_LOWER) if kind in ("word", "sign") else ""
            name = text[1:-1].replace(text[-1] * 2, text[-1]) if kind == "name" else key * (kind == "word")
            if kind == "word" and found and query[found.start() - 1 : found.start()].isdigit():
                name = last + name  # MySQL may take `1abs` for one name, or `1.0into` for a number and a word.
            self.tokens.append(Token(kind, key, name))
            yield (last := text)


def _end_of_comment(query: str, start: int, syntax: Syntax) -> int:
    if not syntax.nests_comments:
        if query.startswith(("!", "M!"), start + 2):
            raise QueryError(NOT_READ_ONLY, "MySQL runs what is in a /*! comment. Write it outside the comment.")
        if (end := query.find("*/", start + 2)) >= 0:
            return end + 2
    depth = 0
    for mark in _COMMENT_MARK.finditer(query, start) if syntax.nests_comments else ():
        if not (depth := depth + (1 if mark[0] == "/*" else -1)):
            return mark.end()
    raise QueryError(BAD_SYNTAX, "A comment is never closed.")


STANDARD = Syntax(
    text=rf"[eE]{quoted(chr(39), backslash=True)}|{quoted(chr(39))}"
    rf"|(?P<tag>\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$)(?:.*?(?P=tag)|.*)",
    name=quoted('"'),
    comment=r"--[^\r\n]*",
    nests_comments=True,
)
