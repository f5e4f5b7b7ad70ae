"""A database's tables, and what a model is told of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from codeagent.core.text import clip, printable
from codeagent.search import Index

_MOST_COMMENT = 300
_MOST_TYPE = 200
_LEAST_SHARE = 600  # However small the room is, a table may take this many characters of it.
_LABELS = re.compile(r"(?is)\b(enum|set)\s*\(.*\)")
# The reserved words that are common as names. PostgreSQL quotes names itself.
_RESERVED_WORDS = """
    all and as asc between by case change check column condition create cross current_date current_time current_user
    database default delete desc describe distinct drop else end exists for from group groups having in index inner
    insert interval into is join key keys left like limit lines load lock match not null offset on option or order outer
    over partition pivot primary range rank read references release right row rows schema select set show signal system
    table then to transaction trigger union unique update usage use using values when where window with
"""
_RESERVED = frozenset(_RESERVED_WORDS.split())


def written(name: str, mark: str = '"') -> str:
    """A name as a query has to write it."""
    is_plain = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and name.lower() not in _RESERVED
    return name if is_plain else mark + name.replace(mark, mark * 2) + mark


def unquoted(name: str) -> str:
    return re.sub(r'(["`])((?:(?!\1).|\1\1)*)\1', lambda found: found[2].replace(found[1] * 2, found[1]), name)


class Column(NamedTuple):
    name: str
    type: str
    nullable: bool
    comment: str

    @property
    def bare_type(self) -> str:
        """Without the labels of an enum, which are values."""
        return _LABELS.sub(r"\1", self.type)


class Key(NamedTuple):
    """`kind` is PRIMARY KEY, UNIQUE or FOREIGN KEY. The last refers to `target_columns` of the table `target`."""

    kind: str
    columns: Sequence[str]
    target: str | None = None
    target_columns: Sequence[str] | None = None

    def __str__(self) -> str:
        listed = f"({', '.join(self.target_columns)})" if self.target_columns else ""
        return f"{self.kind} ({', '.join(self.columns)})" + (f" REFERENCES {self.target}{listed}" * bool(self.target))


@dataclass
class Table:
    """All names are as a query has to write them. `rows` may be the database's estimate."""

    name: str
    kind: str
    rows: int | None
    comment: str
    columns: list[Column] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)

    def describe(self, *, private: bool, room: int, question: str) -> str:
        """Where not all columns fit, those of the keys and those that the question names come first."""
        size = "" if private or self.rows is None else f", {_about(self.rows)} rows"
        head = f"{self.name} ({self.kind}{size}){_remark(self.comment, private)}"
        keys = [f"  {key}" for key in self.keys]
        lines = {
            each.name: f"  {each.name} {each.bare_type if private else clip(each.type, _MOST_TYPE)}".rstrip()
            + " NOT NULL" * (not each.nullable)
            + _remark(each.comment, private)
            for each in self.columns
        }
        if len(whole := "\n".join([head, *lines.values(), *keys])) <= room:
            return printable(whole)
        keys = _fitting(keys, room // 4)
        named = Index({each.name: f"{each.name} {each.comment}" for each in self.columns}).search(question, None)
        order = [name for name, _ in named] + [name for key in self.keys for name in key.columns if name in lines]
        ranked = [lines[name] for name in dict.fromkeys([*order, *lines])]
        shown = set(_fitting(ranked, room - len("\n".join([head, *keys])) - 30))
        rest = [f"  and {len(lines) - len(shown):,} more columns"] * (len(shown) < len(lines))
        return printable("\n".join([head, *(line for line in lines.values() if line in shown), *rest, *keys]))


class Catalog:
    """It is made of rows: those of `tables` are the fields of `Table`, and the others begin with a table's name."""

    def __init__(
        self,
        dialect: str,
        tables: Iterable[Sequence[Any]],
        columns: Iterable[Sequence[Any]],
        keys: Iterable[Sequence[Any]],
    ) -> None:
        self.dialect = dialect
        self.tables = {
            name: Table(name, kind, rows, comment or "") for name, kind, rows, comment in sorted(map(tuple, tables))
        }
        for table, name, kind, nullable, comment in columns:
            if table in self.tables:
                self.tables[table].columns.append(Column(name, kind, bool(nullable), comment or ""))
        for table, *key in keys:
            if table in self.tables:
                self.tables[table].keys.append(Key(*key))

    def search(self, words: str) -> list[Table]:
        return [self.tables[name] for name, _ in self._index.search(words, None)]

    def describe(self, *, private: bool, room: int, question: str) -> tuple[str, bool]:
        """Also says whether that is all. The text depends on the question only where it is not."""
        texts: list[str] = []
        left = room
        for table in self.tables.values():
            texts.append(table.describe(private=private, room=2**62, question=""))
            if (left := left - len(texts[-1]) - 1) < 0:
                break
        else:
            return "\n".join(texts) or "It has no table that this user may read.", True
        ranked = self._ranked(question)
        # The tables that are not described are named, in up to a third of the room.
        left = room - min(room // 3, sum(len(table.name) + 2 for table in ranked) + 50)
        share, texts = min(left, max(left // min(len(ranked), 4), _LEAST_SHARE)), []
        for table in ranked:
            if len(text := table.describe(private=private, room=share - 1, question=question)) >= left:
                break
            texts.append(text)
            left -= len(text) + 1
        if others := [printable(table.name) for table in ranked[len(texts) :]]:
            names = _fitting(others, room - len("\n".join(texts)) - 40, gap=2)
            more = [f"and {len(others) - len(names):,} more"] * (len(names) < len(others))
            texts.append(f"Other tables: {', '.join([*names, *more])}")
        return "\n".join(texts), False

    def _ranked(self, question: str) -> list[Table]:
        """A question seldom names the tables that it has to join through, so a table shares its neighbours' scores."""
        own = dict(self._index.search(question, None))
        neighbours: dict[str, set[str]] = {name: set() for name in self.tables}
        for table in self.tables.values():
            for target in (key.target for key in table.keys if key.target != table.name):
                if target in neighbours:
                    neighbours[table.name].add(target)
                    neighbours[target].add(table.name)

        def rank(table: Table) -> tuple[float, int]:
            best = sorted((own.get(name, 0.0) for name in neighbours[table.name]), reverse=True)[:2]
            return -own.get(table.name, 0.0) - sum(best) / 3, -len(neighbours[table.name])

        return sorted(self.tables.values(), key=rank)

    @cached_property
    def _index(self) -> Index[str]:
        def text(table: Table) -> str:
            columns = (f"{each.name} {each.comment}" for each in table.columns)
            return " ".join([*[table.name] * 3, table.comment, *columns])

        return Index({name: text(table) for name, table in self.tables.items()})


def _about(rows: int) -> str:
    """Rounded, so that a model takes no estimate for a count, and the prompt seldom changes as a table grows."""
    return f"about {int(float(f'{rows:.2g}')):,}"


def _remark(comment: str, private: bool) -> str:
    """A comment may quote values."""
    return f" -- {clip(' '.join(comment.split()), _MOST_COMMENT)}" if comment and not private else ""


def _fitting(texts: Sequence[str], room: int, gap: int = 1) -> list[str]:
    for count, text in enumerate(texts):
        if (room := room - len(text) - gap) < 0:
            return list(texts[:count])
    return list(texts)
