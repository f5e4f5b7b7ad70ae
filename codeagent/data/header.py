"""Finding the column names among a sheet's first rows."""

from __future__ import annotations

import re
from collections import Counter

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING, looks_numeric, quoted
from codeagent.data.columns import plain_letters
from codeagent.data.dates import looks_like_date
from codeagent.data.options import spell_option

Row = list[str | None]
_UNIT = re.compile(r"[(\[].*[)\]]|-|units?", re.IGNORECASE)
_YEAR = re.compile(r"(18|19|20|21)\d\d")


def filled(row: Row) -> list[str]:
    return [cell for cell in row if cell]


def show(row: Row) -> str:
    return quoted(", ".join(filled(row)))


def kind_of(cell: str | None) -> str | None:
    if not cell or cell in MISSING:
        return None
    return "date" if looks_like_date(cell) else "number" if looks_numeric(cell) else "text"


def typed_columns(rows: list[Row]) -> dict[int, str]:
    """The columns in which most of these rows have a number, or a date."""
    typed = {}
    for index, cells in enumerate(zip(*rows, strict=True)):
        kinds = [kind for cell in cells if (kind := kind_of(cell))]
        for kind in ("number", "date"):
            if kinds.count(kind) * 2 > len(kinds):
                typed[index] = kind
    return typed


def find_header(rows: list[Row]) -> int:
    """The index of the row of names: the first that spans the table, unless that one is data."""
    present = [index for index, row in enumerate(rows) if any(row)]
    body = present[len(present) // 2 :]
    uses = Counter(column for index in body for column, cell in enumerate(rows[index]) if cell)
    used = sorted(column for column, count in uses.items() if count * 2 >= len(body))
    # An index column often has no name.
    at = next((index for index in present if all(rows[index][column] for column in used[1:] or used)), present[0])
    below = [rows[index] for index in present if index > at][:6]
    typed = typed_columns(below)
    values = _values_in(rows[at], below, typed)
    above = [index for index in present if index < at]
    if typed and len(values) == len(typed) and all(len(filled(rows[index])) == 1 for index in above):
        raise _no_names(rows, at)
    if above and (values or all(kind_of(rows[at][index]) is None for index in typed)):
        at = _header_with_gaps(rows, at, above, is_data=bool(values))
    elif at + 2 < len(rows) and _repeats_groups(rows[at], rows[at + 1], typed):
        at += 1
    elif below and below[0] is rows[at + 1] and _may_be_names(below[0], typed_columns(below[1:])):
        raise _two_headers(rows, at, at + 1)
    _refuse_lone_title(rows, at)
    _refuse_second_header(rows, at)
    return at


def column_names(rows: list[Row], at: int) -> list[str | None]:
    """The names in a row. Where they repeat under a row of group names, each gets its group's name."""
    names = [cell and plain_letters(cell) for cell in rows[at]]
    if not at or len(set(filled(names))) == len(filled(names)) or len(filled(rows[at - 1])) < 2:
        return names
    group = None
    for index, top in enumerate(rows[at - 1]):
        group = top or group
        names[index] = " ".join(filled([group, names[index]])) if names[index] else top
    return names


def is_units_row(row: Row, below: list[Row]) -> bool:
    """Words over columns of numbers, and over the other columns nothing, or words in brackets."""
    if len(row) < 2 or not any(row) or any(kind_of(cell) in ("number", "date") for cell in row):
        return False
    typed = typed_columns(below)
    others = [cell for index, cell in enumerate(row) if cell and index not in typed]
    bracketed = all(_UNIT.fullmatch(cell) for cell in others)
    return bracketed and any(kind_of(row[index]) == "text" or row[index] == "-" for index in typed)


def _values_in(row: Row, below: list[Row], typed: dict[int, str]) -> list[int]:
    """The columns in which the row has a value like those below it. Years, and counts such as 0, 1, 2, are names."""
    alike = [index for index, kind in typed.items() if kind_of(row[index]) == kind]
    cells = [row[index] or "" for index in alike]
    if all(map(_YEAR.fullmatch, cells)) and not all(_YEAR.fullmatch(below[0][index] or "") for index in alike):
        return []
    counts = [list(map(str, range(start, start + len(cells)))) for start in ((0, 1) if len(cells) > 3 else (0,))]
    return [] if cells in counts and (len(cells) > 1 or len(row) == 1) else alike


def _header_with_gaps(rows: list[Row], full: int, above: list[int], *, is_data: bool) -> int:
    """Choose between the first full row and a shorter one above it, where types do not mark the full one as names."""
    best = max(above, key=lambda index: sum(kind_of(cell) == "text" for cell in rows[index]))
    count, width = len(filled(rows[best])), len(filled(rows[full]))
    if count > 1 and (is_data or (count * 2 > width and any(rows[best + 1]))):
        return best
    if not is_data and (not any(rows[full - 1]) or (count == 1 and width > 2)):
        return full
    raise _two_headers(rows, best, full)


def _repeats_groups(row: Row, below: Row, typed: dict[int, str]) -> bool:
    sparse = len(set(filled(row))) < len(filled(below))
    return (
        sparse
        and bool(typed)
        and all(kind_of(cell) == "text" for cell in filled(below))
        and all(below[index] for index in typed)
    )


def _may_be_names(row: Row, typed: dict[int, str]) -> bool:
    """Distinct words over every column, several of which hold numbers or dates."""
    words = {cell for cell in filled(row) if kind_of(cell) == "text" and not _UNIT.fullmatch(cell)}
    return len(typed) > 1 and len(words) == len(filled(row)) and all(row[index] for index in (0, *typed))


def _refuse_lone_title(rows: list[Row], at: int) -> None:
    """Over a table of one column, or a sparse one, a title spans as much as the data does."""
    after = next((index for index in range(at + 1, len(rows) - 1) if any(rows[index])), None)
    if after is None or len(filled(rows[at])) > 1 or any(kind_of(cell) != "text" for cell in filled(rows[after])):
        return
    if (after > at + 1 and any(rows[after + 1])) or (rows[at][0] and len(filled(rows[after])) > 1):
        raise _two_headers(rows, at, after)


def _refuse_second_header(rows: list[Row], at: int) -> None:
    """After an empty row, words over every column of numbers start another table."""
    for index in range(at + 2, len(rows) - 1):
        row = rows[index]
        if any(rows[index - 1]) or len(filled(row)) < 2 or any(kind_of(cell) != "text" for cell in filled(row)):
            continue
        typed = typed_columns(rows[index + 1 : index + 7])
        if typed and all(row[column] for column in typed):
            raise _two_headers(rows, at, index)


def _no_names(rows: list[Row], at: int) -> InputError:
    return InputError(
        f"Row {at + 1} ({show(rows[at])}) looks like data, not like column names. "
        f"Give {spell_option('header_row', 0)} if there is no header, or the header's row number. "
        f"If the row is split wrongly, give the separator, such as {spell_option('separator', ';')}."
    )


def _two_headers(rows: list[Row], first: int, second: int) -> InputError:
    return InputError(
        f"Both row {first + 1} ({show(rows[first])}) and row {second + 1} ({show(rows[second])}) could be the header. "
        f"Give {spell_option('header_row', first + 1)} or {spell_option('header_row', second + 1)}."
    )
