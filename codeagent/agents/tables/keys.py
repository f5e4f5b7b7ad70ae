"""The columns by which tables are likely to be joined, and how well they match."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, islice, product

from codeagent.agents.tables.columns import KEY_NAME, Column, shown
from codeagent.agents.tables.profile import TableProfile
from codeagent.core.text import clip

MOST_TABLES = 16
MOST_COLUMNS = 40
MOST_KEYS_OF_A_PAIR = 2

_ROW_NUMBERS = ("id", "index", "key", "no", "unnamed0")


@dataclass(frozen=True, slots=True)
class _Side:
    table: str
    profile: TableProfile
    position: int
    word: str  # The column's name, in lower case and without punctuation.
    spellings: frozenset[str]  # What another table may call it, such as "customerid" for the "id" of "customers".

    @property
    def column(self) -> Column:
        return self.profile.column(self.position)


def likely_keys(profiles: Mapping[str, TableProfile]) -> Iterator[tuple[str, str]]:
    """The name of a table, and a line about a key by which it refers to another."""
    if len(profiles) < 2:
        return
    sides = {name: list(_sides(name, profile)) for name, profile in islice(profiles.items(), MOST_TABLES)}
    for one, other in combinations(sides, 2):
        if profiles[one].names == profiles[other].names and len(profiles[one].names) > 2:
            continue  # These are parts of one table, to be stacked.
        ranked = [(rank, pair) for pair in product(sides[one], sides[other]) if (rank := _rank(*pair))]
        best = max((rank for rank, _ in ranked), default=0)
        lines = (line for rank, pair in ranked if rank >= min(best, 2) and (line := _line(*pair, rank)))
        yield from islice(lines, MOST_KEYS_OF_A_PAIR)


def _sides(table: str, profile: TableProfile) -> Iterator[_Side]:
    plural = _word(table)
    stems = {plural, plural.removesuffix("s"), plural.removesuffix("es"), re.sub("ies$", "y", plural)}
    for position, name in enumerate(profile.names[:MOST_COLUMNS]):
        if profile.column(position).kind in ("text", "number", "time"):
            spellings = {stem + _word(name) for stem in stems} | (stems if _word(name) == "id" else set())
            yield _Side(table, profile, position, _word(name), frozenset(spellings))


def _word(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _rank(one: _Side, other: _Side) -> int:
    """2 for a likely key, 1 for one that will do if there is no other, and 0 for none."""
    if one.word in other.spellings or other.word in one.spellings:
        return 2
    left, right = one.column, other.column
    if one.word != other.word:
        return 2 if left.kind == right.kind == "text" and (_is_among(left, right) or _is_among(right, left)) else 0
    if one.word in _ROW_NUMBERS:
        return 1
    if KEY_NAME.search(str(left.name)):
        return 2
    kinds = left.kind, right.kind
    if "number" in kinds and "time" not in kinds:  # Most are amounts, but a year may be a key.
        return int(all(type(next(iter(each.counts))) is int for each in (left, right)) and _is_among(left, right))
    return 2 if left.kind == "text" and (left.is_unique or right.is_unique) else 1


def _is_among(column: Column, key: Column) -> bool:
    if not (key.is_unique or column.name == key.name) or len(column.counts) < 3:
        return False
    some = list(islice(column.counts, 20))
    return 2 * sum(value in key.counts for value in some) > len(some)


def _line(one: _Side, other: _Side, rank: int) -> tuple[str, str] | None:
    for side in (one, other):
        side.column.count_exactly()
    many, few = sorted((one, other), key=lambda side: (side.column.is_unique, -len(side.column.cells)))
    known = many.profile.joins
    if (entry := (many.position, id(few.column))) not in known:
        known[entry] = few.column, _match(many.column, few.column)
    if not (match := known[entry][1]):
        return None
    left, right = (clip(repr(side.column.name), 80) for side in (many, few))
    states = ["unique" if side.column.is_unique else "repeats" for side in (many, few)]
    what = "likely key" if rank == 2 else "shared column"
    return many.table, f"  {what}: {left} ({states[0]}) to {few.table}[{right}] ({states[1]}); {match}"


def _match(many: Column, few: Column) -> str:
    """Empty if nothing but their names suggests that the columns belong together."""
    is_named_as_key = bool(KEY_NAME.search(str(many.name)))
    if many.kind != few.kind:
        return "their types differ" if is_named_as_key or "time" in (many.kind, few.kind) else ""
    if many.is_complete and few.is_complete:
        absent = [value for value in many.counts if value not in few.counts]
        unmatched = sum(map(many.counts.__getitem__, absent))
    elif type(many.cells) is type(few.cells) and (many.kind != "time" or _have_one_type(many, few)):
        cells = many.cells.absent_from(few.cells)
        absent, unmatched = cells.spread(1), len(cells)
    else:
        return "matches not counted"
    matched, rows = len(many.cells) - unmatched, len(many.cells) + many.missing
    if not (matched or is_named_as_key):
        return ""
    example = f"; the rest have keys such as {shown(absent[0])}" if absent else ""
    return "all rows match" if matched == rows else f"{matched} of {rows} rows match{example}"


def _have_one_type(one: Column, other: Column) -> bool:
    return bool(one.cells.series.dtype == other.cells.series.dtype)
