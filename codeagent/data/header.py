"""Finding the column names among a sheet's first rows. In doubt the upper row has them, so that no data is lost."""

from __future__ import annotations

import re
from collections import Counter

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING, looks_like_date, looks_numeric
from codeagent.data.notes import quoted
from codeagent.data.options import spell_option

Row = list[str | None]
_BRACKETED = re.compile(r"[(\[]\D.*[)\]]")
_UNIT = re.compile(
    r"[$€£¥₹%‰°]|\b(USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|[kmµ]?g|[kcmµ]?m[23²³]?|m?[sl]|[thL]|min|lbs?|[kM]?Wh?|[kh]?Pa"
    r"|ppm|pcs|(?i:units?|count|days|hours|years|percent|tonnes|thousands?|[mb]illions?))\b"
)
YEAR = re.compile(r"(18|19|20|21)\d\d")


def filled(row: Row) -> list[str]:
    return list(filter(None, row))


def quoted_row(row: Row) -> str:
    return quoted(", ".join(filled(row)))


def cell_type(cell: str | None) -> str | None:
    """One of "date", "number" and "text"; None for a missing value. A bound such as <0.5 counts as a number."""
    if not cell or cell in MISSING:
        return None
    return "date" if looks_like_date(cell) else "number" if looks_numeric(cell.strip("<>%")) else "text"


def typed_columns(rows: list[Row]) -> dict[int, str]:
    """The columns in which most of these rows have a number, or a date."""
    typed = {}
    for index, cells in enumerate(zip(*rows, strict=True)):
        kinds = [kind for cell in cells if (kind := cell_type(cell))]
        for kind in ("number", "date"):
            if kinds.count(kind) * 2 > len(kinds):
                typed[index] = kind
    return typed


def find_header(rows: list[Row], lengths: list[int]) -> int:
    """The index of the header. `lengths` has the number of fields in each row, where that varies."""
    present = [index for index, row in enumerate(rows) if any(row)]
    lower_half = zip(*(rows[index] for index in present[len(present) // 2 :]), strict=True)
    used = [column for column, cells in enumerate(lower_half) if any(cells)]

    def spans(row: Row) -> bool:  # An index column often has no name.
        return sum(bool(row[column]) for column in used) * 2 > len(used) or all(row[column] for column in used[1:])

    at = next((index for index in present if spans(rows[index])), present[0])
    above = [index for index in present if index < at]
    if above and not _are_clear_names(rows, at):
        best = max(above, key=lambda index: (sum(cell_type(cell) == "text" for cell in rows[index]), index))
        is_lone = len(filled(rows[best])) == 1 and any(rows[best][: used[0] + 1])
        is_apart = _is_apart(rows, lengths, best, at)
        if _is_data(rows, at):
            is_title = is_lone and is_apart
        elif is_names(rows, at):
            is_title = is_lone or is_apart or _has_values(rows[best])
        else:
            is_title = is_apart or (is_lone and len(used) > 2 and not _recurs(rows, at))
        at = at if is_title else best
    # A row further down has the names if it is wider than all above it, and those are set apart from it.
    widest = 0
    for index in present:
        width = len(filled(rows[index]))
        if index > at and width > widest and _follows_preamble(rows, lengths, at, index):
            at = index
        widest = max(widest, width)
    if at + 1 < len(rows) and _is_group_row(rows, at):
        at += 1
    if _is_data(rows, at):
        raise InputError(
            f"Row {at + 1} ({quoted_row(rows[at])}) looks like data, not like column names. "
            f"Give {spell_option('header_row', 0)} if there is no header, or the header's row number. "
            f"If the row is split wrongly, give the separator, such as {spell_option('separator', ';')}."
        )
    return at


def _is_apart(rows: list[Row], lengths: list[int], upper: int, lower: int) -> bool:
    return not any(rows[lower - 1]) or (bool(lengths) and lengths[upper] < lengths[lower])


def _recurs(rows: list[Row], at: int) -> bool:
    """Whether a cell of the row comes again further down its column, as values do and names do not."""
    others = (row for row in rows[at + 1 :] if row != rows[at])
    return any(cell and cell == other for row in others for cell, other in zip(rows[at], row, strict=True))


def _follows_preamble(rows: list[Row], lengths: list[int], start: int, at: int) -> bool:
    """Whether the rows from `start` are details such as "Account, 12345", and `at` has the names of the table."""
    if _has_values(rows[at]):
        return False
    has_values = _has_values(rows[start])
    if not is_names(rows, at):
        return has_values and _is_apart(rows, lengths, start, at) and not typed_columns(_rows_below(rows, at))
    is_large = at - start > (3 if len(filled(rows[start])) > 2 else 4)  # Details come in a few pairs.
    if is_large and is_names(rows[:at], start) and not any(rows[at - 1]):
        raise two_headers_error(start, rows[start], at, rows[at])
    return has_values or _is_apart(rows, lengths, start, at)


def _has_values(row: Row) -> bool:
    return any(cell_type(cell) in ("number", "date") and not YEAR.fullmatch(cell) for cell in filled(row))


def is_names(rows: list[Row], at: int) -> bool:
    """Whether there are columns of numbers or dates below the row, and it has a word or a year over each."""
    row, below = rows[at], _rows_below(rows, at)
    typed = typed_columns(below)
    over = [row[index] for index in typed if index or row[index] or len(typed) == 1]
    return bool(over) and all(map(cell_type, over)) and not _values_in(row, below, typed)


def _are_clear_names(rows: list[Row], at: int) -> bool:
    """One word over numbers may be a value such as "unknown". Different words over several columns are names."""
    return is_names(rows, at) and len({rows[at][index] for index in typed_columns(_rows_below(rows, at))}) > 1


def _is_data(rows: list[Row], at: int) -> bool:
    """Whether the row has, over each column of numbers or dates, a value of that type or nothing."""
    below = _rows_below(rows, at)
    typed = typed_columns(below) if {"number", "date"} & set(map(cell_type, rows[at])) else {}
    values = _values_in(rows[at], below, typed)
    return bool(values) and not any(cell_type(rows[at][index]) for index in typed.keys() - values)


def _values_in(row: Row, below: list[Row], typed: dict[int, str]) -> list[int]:
    """The columns in which the row has a value like those below it. Years, and counts such as 0, 1, 2, are names."""
    alike = [index for index, kind in typed.items() if cell_type(row[index]) == kind]
    cells = [row[index] or "" for index in alike]
    if all(map(YEAR.fullmatch, cells)) and not all(YEAR.fullmatch(below[0][index] or "") for index in alike):
        return []
    counts = [list(map(str, range(start, start + len(cells)))) for start in ((0, 1) if len(cells) > 3 else (0,))]
    return [] if cells in counts and (len(cells) > 1 or len(row) == 1) else alike


def _rows_below(rows: list[Row], at: int) -> list[Row]:
    return [row for row in rows[at + 1 :] if any(row)][:6]


def _is_group_row(rows: list[Row], at: int) -> bool:
    """Whether the row only groups the columns, and the next one names them."""
    row, lower = rows[at], rows[at + 1]
    if _interlock(row, lower) and not _has_values(lower):
        return bool(typed_columns(_rows_below(rows, at + 1)))
    names, groups = filled(lower), Counter(filled(row))
    has_repeats = len(groups) + 1 < len(names) > len(set(names)) + 1 and _tells_apart(row, lower)
    is_sparse = groups.total() * 2 <= len(names) > 2
    is_spread = len(groups) > 1 and min(groups.values()) > 1
    return (is_sparse or has_repeats or is_spread) and _are_clear_names(rows, at + 1) and not _has_values(lower)


def _interlock(row: Row, lower: Row) -> bool:
    """Whether each row fills the other's gaps, as a survey's questions and their choices do."""
    choices = any(cell and not top for top, cell in zip(row, lower, strict=True))
    return bool(row[0]) and lower[0] in (None, row[0]) and choices and len(filled(lower)) > 1


def _tells_apart(row: Row, lower: Row) -> bool:
    """Whether a name repeats in the lower row, each time right under a different name of the upper one."""
    names = filled(lower)
    repeated = next((name for name in names if names.count(name) > 1), None)
    tops = [top for top, cell in zip(row, lower, strict=True) if repeated and cell == repeated]
    return bool(tops) and all(tops) and len(set(tops)) == len(tops)


def has_group_names(rows: list[Row], at: int) -> bool:
    """Whether the names need the row above them to be complete or to differ."""
    if at < 1 or _has_values(rows[at - 1]) or len(filled(rows[at - 1])) < 2:
        return False
    return _tells_apart(rows[at - 1], rows[at]) or _interlock(rows[at - 1], rows[at])


def column_names(rows: list[Row], at: int) -> Row:
    """The names in a row. Under a row of group names, each gets its group's name."""
    names = list(rows[at])
    group = None
    for index, top in enumerate(rows[at - 1] if has_group_names(rows, at) else ()):
        group = top or group
        names[index] = " ".join(filled([group, names[index]])) if names[index] not in (None, top) else top
    return names


def may_be_header(rows: list[Row], at: int, names: Row) -> bool:
    """Whether the first row of data could be the header, and the header a title."""
    row = rows[at]
    if _has_values(row):
        return False
    follows_title = len(filled(names)) == 1 and not any(rows[at - 1])
    is_fuller = len(filled(row[1:])) > len(filled(names[1:])) and not typed_columns(_rows_below(rows, at))
    return follows_title or is_fuller or (len(set(filled(row))) > 1 and is_names(rows, at))


def is_units_row(rows: list[Row], at: int) -> bool:
    """Whether the row has words over the numbers, and two of these signs: no label, brackets, and a known unit."""
    row, below = rows[at], _rows_below(rows, at)
    typed = {} if _has_values(row) else typed_columns(below)
    cells = {index: cell for index, cell in enumerate(row) if cell}
    if not cells.keys() & typed.keys():
        return False
    words = set(cells.values()) - {"-"}
    is_nameless = not row[0] and all(each[0] for each in below) and cells.keys() <= typed.keys()
    return is_nameless + all(map(_BRACKETED.fullmatch, words)) + any(map(_UNIT.search, words)) > 1


def next_header(rows: list[Row]) -> int | None:
    """The index of another table's header in the rows after an empty one. Its title may come first."""
    at = next((index for index, row in enumerate(rows[:4]) if len(filled(row)) > 1), None)
    return at if at is not None and is_names(rows, at) and not _has_values(rows[at]) else None


def two_headers_error(first: int, first_row: Row, second: int, second_row: Row) -> InputError:
    return InputError(
        f"It holds more than one table: row {first + 1} ({quoted_row(first_row)}) and row {second + 1} "
        f"({quoted_row(second_row)}) both look like column names. "
        f"Give {spell_option('header_row', first + 1)} or {spell_option('header_row', second + 1)}."
    )
