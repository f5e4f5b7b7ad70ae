"""Finding the column names among a sheet's first rows."""

from __future__ import annotations

import re
from collections import Counter

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING, looks_like_date, looks_numeric, quoted
from codeagent.data.columns import plain_letters
from codeagent.data.options import spell_option

Row = list[str | None]
_UNIT = re.compile(r"[(\[].*[)\]]|-|units?", re.IGNORECASE)
_YEAR = re.compile(r"(18|19|20|21)\d\d")


def filled(row: Row) -> list[str]:
    return [cell for cell in row if cell]


def quoted_row(row: Row) -> str:
    return quoted(", ".join(filled(row)))


def cell_type(cell: str | None) -> str | None:
    """One of "date", "number" and "text"; None for a missing value."""
    if not cell or cell in MISSING:
        return None
    return "date" if looks_like_date(cell) else "number" if looks_numeric(cell) else "text"


def typed_columns(rows: list[Row]) -> dict[int, str]:
    """The columns in which most of these rows have a number, or a date."""
    typed = {}
    for index, cells in enumerate(zip(*rows, strict=True)):
        kinds = [kind for cell in cells if (kind := cell_type(cell))]
        for kind in ("number", "date"):
            if kinds.count(kind) * 2 > len(kinds):
                typed[index] = kind
    return typed


def find_header(rows: list[Row]) -> int:
    """The index of the header: the first row that spans the table, unless that row is data."""
    present = [index for index, row in enumerate(rows) if any(row)]
    first = present[0]
    if 0 in typed_columns(rows[first + 2 : first + 8]) and _continues_in_next_row(rows[first], rows[first + 1]):
        return first + 1
    body = present[len(present) // 2 :]
    uses = Counter(column for index in body for column, cell in enumerate(rows[index]) if cell)
    used = sorted(column for column, count in uses.items() if count * 2 >= len(body))
    # An index column often has no name.
    at = next((index for index in present if all(rows[index][column] for column in used[1:] or used)), present[0])
    below = _rows_below(rows, at)
    typed = typed_columns(below)
    values = _values_in(rows[at], below, typed)
    above = [index for index in present if index < at]
    if all(len(filled(rows[index])) == 1 for index in above):
        _refuse_data_as_header(rows, at)
    if above and (values or all(cell_type(rows[at][index]) is None for index in typed)):
        at = _header_with_gaps(rows, at, above, is_data=bool(values))
        _refuse_data_as_header(rows, at)
    elif at + 2 < len(rows) and _is_group_row(rows[at], rows[at + 1], typed):
        at += 1
    elif below and below[0] is rows[at + 1] and may_be_names(below[0], typed_columns(below[1:])):
        raise two_headers_error(at, rows[at], at + 1, rows[at + 1])
    _refuse_lone_title(rows, at)
    return at


def has_group_names(rows: list[Row], at: int) -> bool:
    """Whether the row above the names is part of the header: the names repeat, or have gaps that it fills."""
    names = filled(rows[at])
    return (
        at > 0
        and len(filled(rows[at - 1])) > 1
        and (len(set(names)) < len(names) or _continues_in_next_row(*rows[at - 1 : at + 1]))
    )


def column_names(rows: list[Row], at: int) -> list[str | None]:
    """The names in a row. Under a row of group names, each gets its group's name."""
    names = list(rows[at])
    group = None
    for index, top in enumerate(rows[at - 1] if has_group_names(rows, at) else ()):
        group = top or group
        names[index] = " ".join(filled([group, names[index]])) if names[index] not in (None, top) else top
    return [name and plain_letters(name) for name in names]


def _continues_in_next_row(row: Row, below: Row) -> bool:
    """Whether two rows are a survey's header: the second starts empty, and lists the choices of each question."""
    words = all(cell_type(cell) == "text" for cell in filled(row[:2]) + filled(below))
    return words and all(row[:2]) and not any(below[:2]) and any(b and not a for a, b in zip(row, below, strict=True))


def is_units_row(row: Row, below: list[Row]) -> bool:
    """Whether the row has words over numeric columns, and nothing or bracketed words over the other columns."""
    if len(row) < 2 or not any(row) or any(cell_type(cell) in ("number", "date") for cell in row):
        return False
    typed = typed_columns(below)
    others = [cell for index, cell in enumerate(row) if cell and index not in typed]
    bracketed = all(_UNIT.fullmatch(cell) for cell in others)
    return bracketed and any(cell_type(row[index]) == "text" or row[index] == "-" for index in typed)


def _values_in(row: Row, below: list[Row], typed: dict[int, str]) -> list[int]:
    """The columns in which the row has a value like those below it. Years, and counts such as 0, 1, 2, are names."""
    alike = [index for index, kind in typed.items() if cell_type(row[index]) == kind]
    cells = [row[index] or "" for index in alike]
    if all(map(_YEAR.fullmatch, cells)) and not all(_YEAR.fullmatch(below[0][index] or "") for index in alike):
        return []
    counts = [list(map(str, range(start, start + len(cells)))) for start in ((0, 1) if len(cells) > 3 else (0,))]
    return [] if cells in counts and (len(cells) > 1 or len(row) == 1) else alike


def _header_with_gaps(rows: list[Row], full: int, above: list[int], *, is_data: bool) -> int:
    """Choose the header from the first full row and a shorter one above it, when the cells' types do not decide."""
    best = max(above, key=lambda index: sum(cell_type(cell) == "text" for cell in rows[index]))
    count, width = len(filled(rows[best])), len(filled(rows[full]))
    if count > 1 and (is_data or (count * 2 > width and any(rows[best + 1]))):
        return best
    if not is_data and (not any(rows[full - 1]) or (count == 1 and width > 2)):
        return full
    raise two_headers_error(best, rows[best], full, rows[full])


def _is_group_row(row: Row, below: Row, typed: dict[int, str]) -> bool:
    sparse = len(set(filled(row))) < len(filled(below))
    return (
        sparse
        and bool(typed)
        and all(cell_type(cell) == "text" for cell in filled(below))
        and all(below[index] for index in typed)
    )


def may_be_names(row: Row, typed: dict[int, str]) -> bool:
    """Whether the row has only words, with differing ones over the columns of numbers or dates."""
    words = all(cell_type(cell) == "text" and not _UNIT.fullmatch(cell) for cell in filled(row))
    return words and len({row[index] for index in typed}) > 1 and all(row[index] for index in (0, *typed))


def _refuse_lone_title(rows: list[Row], at: int) -> None:
    """Refuse a header of one cell that may be a title. Over a narrow or sparse table, the two look alike."""
    after = next((index for index in range(at + 1, len(rows) - 1) if any(rows[index])), None)
    if after is None or len(filled(rows[at])) > 1 or any(cell_type(cell) != "text" for cell in filled(rows[after])):
        return
    if (after > at + 1 and any(rows[after + 1])) or (rows[at][0] and len(filled(rows[after])) > 1):
        raise two_headers_error(at, rows[at], after, rows[after])


def next_header(rows: list[Row]) -> int | None:
    """The index of another table's header in the rows after an empty one. It has words over every typed column."""
    at = int(len(filled(rows[0])) == 1 and len(rows) > 1)
    words = filled(rows[at])
    if len(words) < 2 or any(cell_type(cell) != "text" for cell in words):
        return None
    typed = typed_columns(rows[at + 1 :])
    return at if typed and all(rows[at][column] for column in typed) else None


def _rows_below(rows: list[Row], at: int) -> list[Row]:
    return [row for row in rows[at + 1 :] if any(row)][:6]


def _refuse_data_as_header(rows: list[Row], at: int) -> None:
    """Refuse a header that has, over each column of numbers or dates, a value of that type or nothing."""
    below = _rows_below(rows, at)
    typed = typed_columns(below)
    values = _values_in(rows[at], below, typed)
    if not values or any(cell_type(rows[at][index]) for index in typed.keys() - values):
        return
    raise InputError(
        f"Row {at + 1} ({quoted_row(rows[at])}) looks like data, not like column names. "
        f"Give {spell_option('header_row', 0)} if there is no header, or the header's row number. "
        f"If the row is split wrongly, give the separator, such as {spell_option('separator', ';')}."
    )


def two_headers_error(first: int, first_row: Row, second: int, second_row: Row) -> InputError:
    return InputError(
        f"Both row {first + 1} ({quoted_row(first_row)}) and row {second + 1} ({quoted_row(second_row)}) could be "
        f"the header. Give {spell_option('header_row', first + 1)} or {spell_option('header_row', second + 1)}."
    )
