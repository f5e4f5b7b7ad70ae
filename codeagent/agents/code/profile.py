"""What a script's tables held, with no cell's value but the labels that its code names, and how new ones differ."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from codeagent.agents.code.columns import ColumnChange, is_in_query, kind_of
from codeagent.agents.code.measures import Measured, Sizes, Unmeasured, folded
from codeagent.agents.code.reliance import Label, Reliance, is_identifier
from codeagent.core.text import clip, nearest_names

# Sizes are logarithms to base 10, and are recorded in steps that are too coarse to give a cell's value away.
_STEP = 0.25
_JUMP, _JUMP_AMONG_FEW, _FEW = 0.85, 1.5, 10  # A factor of 7, or of 32 where there are under ten numbers.
_STANDARD_ERRORS = 2.5
_HALF_EMPTY, _NEWLY_EMPTY, _SURELY_SOME = 0.4, 0.3, 20
_UNIQUE_BY_DESIGN = 200  # Among fewer rows, a column that may repeat is often unique by chance.
_CALENDAR = re.compile(r"(?:^|(?<!per)[\W_])(?:month|week|day|weekday|quarter|hour|period|day_?of_?year)$", re.I)
_LARGEST_OF_A_CALENDAR = 2.6  # About 366.
_MOST_LISTED = 5


@dataclass(frozen=True, slots=True)
class ColumnProfile:
    """`empty` is the share of empty cells. `scale` and `spread` are the rounded `Sizes`, of `numbers` numbers.

    `labels` are those that the code names and that the column held, each with how many spellings it had.
    """

    empty: float
    scale: float | None = None
    spread: float = 0.0
    numbers: int = 0
    is_counter: bool = False
    labels: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TableProfile:
    """`columns` are those that the code may use. No two rows shared one of the `keys`, or one of the `ids`.

    The code relies on the keys. The ids only tell rows apart.
    """

    rows: int
    columns: dict[str, ColumnProfile] = field(default_factory=dict)
    keys: list[list[str]] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)


Profile = Mapping[str, TableProfile]


def profile_of(code: str, tables: Mapping[str, Measured]) -> dict[str, TableProfile]:
    """A table that cannot be measured is left out."""
    reliance, profile = Reliance(code, tables), {}
    labels, keys = _labels_held(reliance, tables), _keys(reliance, tables)
    for name, table in tables.items():
        with suppress(Unmeasured):
            columns = {column: _column(table, column, labels.get((name, column), {})) for column in table.used}
            ids = list(filter(is_identifier, table.columns))[:1]
            ids = [column for column in ids if table.rows > 1 and not table.repeats([column])]
            joined = reliance.joins(table.name, table.columns, ())
            own = [[column] for column in ids if column in columns and (column,) not in joined]
            own = [key for key in own if not (reliance.counts_by(key[0]) or columns[key[0]].labels)]
            profile[name] = TableProfile(table.rows, columns, [*keys[name], *own], ids)
    return profile


def content_changes(code: str, before: Profile, tables: Mapping[str, Measured]) -> Iterator[ColumnChange]:
    """How the tables differ in ways that would make the code's answer wrong. A text may quote cells."""
    reliance = Reliance(code, tables)
    for name, table in tables.items():
        if before and name not in before:
            yield ColumnChange(f"The script has no profile of {table.name}, so its contents are not compared.", False)
        try:
            yield from _changes(table, before.get(name), reliance)
        except Unmeasured as error:
            yield ColumnChange(f"The contents of {table.name} could not be compared with the profile: {error}", False)


def _changes(table: Measured, old: TableProfile | None, reliance: Reliance) -> Iterator[ColumnChange]:
    if not table.rows and (old is None or old.rows):
        yield ColumnChange(f"{table.name} has no rows.", True)
    if not table.rows or not old or not old.rows:
        return
    joined = {column for key in reliance.joins(table.name, table.columns, ()) for column in key}
    for column in (column for column in table.used if column in old.columns):
        was, texts = old.columns[column], [_emptied(table, column, old)]
        if not texts[0]:
            jump = "" if is_identifier(column) or column in joined else _jump(column, was, table.sizes(column))
            texts = [jump, *_label_changes(table, column, was, reliance)]
        yield from (ColumnChange(f"The column {column!r} of {table.name} {text}.", True) for text in texts if text)
    yield from _repeats(table, old, reliance)


def _column(table: Measured, column: str, labels: dict[str, int]) -> ColumnProfile:
    empty = round(1 - table.filled(column) / table.rows, 2) if table.rows else 0.0
    if sizes := table.sizes(column):
        scale, spread = (round(each / _STEP) * _STEP for each in (sizes.mean, sizes.spread))
        return ColumnProfile(empty, scale, spread, sizes.count, sizes.is_counter, labels)
    return ColumnProfile(empty, labels=labels)


def _emptied(table: Measured, column: str, old: TableProfile) -> str:
    before, now = old.columns[column].empty, 1 - table.filled(column) / table.rows
    lost_all = now == 1 and (1 - before) * table.rows >= _SURELY_SOME
    is_emptier = now >= _HALF_EMPTY and now - before >= _NEWLY_EMPTY
    if lost_all or is_emptier:
        return f"is now {now:.0%} empty, and was {before:.0%} empty"
    expects_numbers = old.columns[column].numbers / old.rows * table.rows >= _SURELY_SOME
    is_all_zero = expects_numbers and kind_of(table.columns[column]) == "numbers" and not table.sizes(column)
    return "now holds only zeros" if is_all_zero else ""


def _jump(column: str, was: ColumnProfile, now: Sizes | None) -> str:
    if was.scale is None or now is None or not was.numbers or (was.is_counter and now.is_counter):
        return ""
    if _CALENDAR.search(column) and max(was.scale, now.mean) < _LARGEST_OF_A_CALENDAR:
        return ""  # Month 12 is followed by month 1.
    shift = now.mean - was.scale
    chance = _STANDARD_ERRORS * math.sqrt(was.spread**2 / was.numbers + now.spread**2 / now.count)
    if abs(shift) < max(chance, _JUMP if min(was.numbers, now.count) >= _FEW else _JUMP_AMONG_FEW):
        return ""
    factor = float(f"{10 ** min(abs(shift), 300):.1g}")
    return f"has changed its scale: its numbers are about {factor:,.12g} times {'larger' if shift > 0 else 'smaller'}"


def _labels_held(reliance: Reliance, tables: Mapping[str, Measured]) -> dict[tuple[str, str], dict[str, int]]:
    """A label belongs to the columns that are named beside it. If none of those holds it, then to any that does."""
    holders: dict[Label, dict[tuple[str, str], int]] = {label: {} for label in reliance.labels}
    names = {column for table in tables.values() for column in table.columns}
    wanted = [label for label in holders if label.value not in names or label.beside in names]
    for name, table in tables.items():
        with suppress(Unmeasured):
            for column in table.used:
                for label, (is_found, missed) in _found(table, column, wanted, reliance).items():
                    if is_found:
                        holders[label][name, column] = 1 + len(missed)
    held: dict[tuple[str, str], dict[str, int]] = {}
    for label, places in holders.items():
        for place in [place for place in places if is_in_query(place[1], label.beside)] or places:
            held.setdefault(place, {})[str(label.value)] = places[place]
    return held


def _found(
    table: Measured, column: str, labels: Sequence[Label], reliance: Reliance
) -> dict[Label, tuple[bool, list[Any]]]:
    """For each label that the column could hold: whether the code finds it, and the spellings that it would miss."""
    kind = kind_of(table.columns[column])
    found: dict[Label, tuple[bool, list[Any]]] = {}
    if kind not in ("numbers", "text", None):
        return {}
    labels = [
        label
        for label in labels
        if (kind != "numbers" if isinstance(label.value, str) else kind != "text" and is_in_query(column, label.beside))
    ]
    ignores_case = table.ignores_case or reliance.changes_case(column)
    ignores_spaces = table.ignores_case or reliance.strips(column)

    def finds(label: Label, cell: object) -> bool:
        if not isinstance(label.value, str):
            return cell == label.value
        wanted, text = label.value, str(cell)
        if ignores_case or label.ignores_case:
            wanted, text = wanted.lower(), text.lower()
        if ignores_spaces or label.ignores_spaces:
            wanted, text = wanted.strip(), text.strip()
        return wanted in text if label.is_part else wanted == text

    for is_part in {label.is_part for label in labels}:
        alike = [label for label in labels if label.is_part == is_part]
        cells = table.values(column, [label.value for label in alike], as_part=is_part)
        by_folded: dict[str, list[Any]] = {}
        for cell in () if is_part else cells:
            by_folded.setdefault(folded(cell), []).append(cell)
        for label in alike:
            key = folded(label.value)
            near = [cell for cell in cells if key in folded(cell)] if is_part else by_folded.get(key, [])
            missed = [cell for cell in near if not finds(label, cell)]
            found[label] = len(missed) < len(near), [] if is_part else missed
    return found


def _label_changes(table: Measured, column: str, was: ColumnProfile, reliance: Reliance) -> Iterator[str]:
    named = [label for label in reliance.labels if str(label.value) in was.labels]
    named = [label for label in named if is_in_query(column, label.beside)] + named
    found = _found(table, column, list({str(label.value): label for label in reversed(named)}.values()), reliance)
    gone = {label.value: missed for label, (is_found, missed) in found.items() if not is_found}
    # A mapping of all twelve months still serves when January gives way to February.
    if gone and (held := table.values(column)):
        needed = {label.value for label in named if not label.among.issuperset(held)}
        gone = {value: missed for value, missed in gone.items() if value in needed}
    for value, others in list(gone.items())[:_MOST_LISTED]:
        unnamed = (cell for cell in table.values(column) if str(cell) not in was.labels)
        nearest = others or (nearest_names(value, unnamed) if isinstance(value, str) else [])
        hint = f" (it has {clip(repr(nearest[0]), 100)})" if nearest else ""
        yield f"no longer holds {value!r}, which the script names{hint}"
    if len(gone) > _MOST_LISTED:
        yield f"has lost {len(gone) - _MOST_LISTED:,} more of the labels that the script names"
    for label, (is_found, missed) in found.items():
        others = [cell for cell in missed if all(cell != each.value for each in reliance.labels)]
        if is_found and others and 1 + len(missed) > was.labels[str(label.value)]:
            listed = clip(", ".join(map(repr, others)), 200)
            yield f"now also spells {label.value!r} as {listed}, which the script misses"


def _keys(reliance: Reliance, tables: Mapping[str, Measured]) -> dict[str, list[list[str]]]:
    """The columns that the code joins by, in each table where they were unique, and not by chance."""
    unique: dict[tuple[str, ...], list[str]] = {}
    for name, table in tables.items():
        others = [other.columns for other in tables.values() if other is not table]
        shared = [column for column in table.columns if any(column in columns for columns in others)]
        with suppress(Unmeasured):
            for key in reliance.joins(table.name, table.columns, shared):
                if not table.repeats(key):
                    unique.setdefault(key, []).append(name)
    keys: dict[str, list[list[str]]] = {name: [] for name in tables}
    for key, names in unique.items():
        for name in names:
            # With `left_on` and `right_on`, the other side goes by another name.
            sides = names if names[1:] else [other for each in unique.values() for other in each]
            if not any(_refers_to(key, tables[name], tables[other], reliance) for other in sides if other != name):
                keys[name].append(list(key))
    return keys


def _refers_to(key: Sequence[str], table: Measured, other: Measured, reliance: Reliance) -> bool:
    """Whether the key is rather the `other` table's, as `customer_id` is that of customers and not of orders."""
    if table.columns.keys() == other.columns.keys():
        return False
    stem = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", key[0])[0].lower().removesuffix("y")
    if len(stem) > 2 and (stem in table.name.lower()) != (stem in other.name.lower()):
        return stem in other.name.lower()
    is_left = reliance.looks_up_from(table.name) and not reliance.looks_up_from(other.name)
    with suppress(Unmeasured):
        return is_left and table.rows < _UNIQUE_BY_DESIGN
    return False


def _repeats(table: Measured, old: TableProfile, reliance: Reliance) -> Iterator[ColumnChange]:
    keys = [key for key in [*old.keys, *([column] for column in old.ids)] if table.columns.keys() >= set(key)]
    for key in dict.fromkeys(map(tuple, keys)):
        if reliance.drops_repeats(table.name, key) or not (count := table.repeats(key)):
            continue
        copies = table.repeats(list(table.columns))
        if copies == count and reliance.drops_repeated_rows(table.name):
            continue
        named = " and ".join(map(repr, key))
        text = f"The key {named} of {table.name} was unique, and is now duplicated in {_rows(count)}"
        # Whole rows that come twice spoil any total, whichever columns it is of.
        matters = list(key) in old.keys or copies > 0
        yield ColumnChange(f"{text}{f' ({_rows(copies)} copied whole)' if copies else ''}.", matters)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
