"""Finding the column names among a sheet's first rows."""

from __future__ import annotations

import re
from collections import Counter
from itertools import accumulate, pairwise

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING, looks_numeric, quoted
from codeagent.data.columns import plain_letters
from codeagent.data.dates import looks_like_date
from codeagent.data.options import spell_option

Row = list[str | None]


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
        typed |= {index: kind for kind in ("number", "date") if kinds.count(kind) * 2 > len(kinds)}
    return typed


def find_header(rows: list[Row]) -> int:
    """The index of the row of names: the first that spans the table, unless that one is data."""
    present = [index for index, row in enumerate(rows) if any(row)]
    body = present[len(present) // 2 :]
    uses = Counter(column for index in body for column, cell in enumerate(rows[index]) if cell)
    used = sorted(column for column, count in uses.items() if count * 2 >= len(body))
    # An index column often has no name.
    at = next((index for index in present if all(rows[index][column] for column in used[1:] or used)), present[0])
    typed = typed_columns([rows[index] for index in present if index > at][:6])
    above = [index for index in present if index < at]
    if above and not _names_typed_columns(rows[at], typed):
        at = _header_with_gaps(rows, at, above[-1], typed)
    elif _is_data(rows[at], typed):
        raise _no_names(rows, at)
    if at + 2 < len(rows) and _repeats_groups(rows[at], rows[at + 1], typed):
        at += 1
    _refuse_second_header(rows, at)
    return at


def column_names(rows: list[Row], at: int) -> list[str | None]:
    """The names in a row. Where they repeat under a row of group names, each gets its group's name."""
    names = [cell and plain_letters(cell) for cell in rows[at]]
    if at and len(set(filled(names))) < len(filled(names)) and len(filled(rows[at - 1])) > 1:
        groups = accumulate(rows[at - 1], lambda last, cell: cell or last)
        return [
            f"{group} {name}" if group and name else name or top
            for group, name, top in zip(groups, names, rows[at - 1], strict=True)
        ]
    return names


def is_units_row(row: Row, below: list[Row]) -> bool:
    """Words over columns of numbers, and over the other columns nothing, or words in brackets."""
    if not any(row) or any(kind_of(cell) in ("number", "date") for cell in row):
        return False
    typed = typed_columns(below)
    others = [cell for index, cell in enumerate(row) if cell and index not in typed]
    bracketed = all(re.fullmatch(r"[(\[].*[)\]]|-|units?", cell, re.IGNORECASE) for cell in others)
    return bracketed and any(kind_of(row[index]) == "text" for index in typed)


def _names_typed_columns(row: Row, typed: dict[int, str]) -> bool:
    alike = [row[index] or "" for index, kind in typed.items() if kind_of(row[index]) == kind]
    return any(row[index] for index in typed) and (not alike or _are_labels(alike))


def _is_data(row: Row, typed: dict[int, str]) -> bool:
    alike = bool(typed) and all(kind_of(row[index]) == kind for index, kind in typed.items())
    return alike and not _are_labels([row[index] or "" for index in typed])


def _are_labels(cells: list[str]) -> bool:
    """Years, or a count such as 0, 1, 2."""
    if not all(cell.isascii() and cell.isdigit() and len(cell) <= 4 for cell in cells):
        return False
    numbers = list(map(int, cells))
    counts = (len(numbers) > 1 or numbers == [0]) and all(b == a + 1 for a, b in pairwise(numbers))
    return counts or all(1800 <= number <= 2200 for number in numbers)


def _header_with_gaps(rows: list[Row], full: int, above: int, typed: dict[int, str]) -> int:
    """Choose between the first full row and the shorter one above it, where types do not mark the full one as names."""
    lone = len(filled(rows[above])) == 1
    if typed and not lone:
        return above
    if _is_data(rows[full], typed):
        raise _no_names(rows, full)
    if above + 1 < full or (lone and len(filled(rows[full])) > 2):
        return full
    if not lone and len(filled(rows[above])) * 2 > len(filled(rows[full])):
        return above
    raise _two_headers(rows, above, full)


def _repeats_groups(row: Row, below: Row, typed: dict[int, str]) -> bool:
    sparse = len(set(filled(row))) < len(filled(below))
    return (
        sparse
        and bool(typed)
        and all(kind_of(cell) == "text" for cell in filled(below))
        and all(below[index] for index in typed)
    )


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
        f"Row {at + 1} ({show(rows[at])}) looks like data, not like column names. Give "
        f"{spell_option('header_row', 0)} if there is no header, or {spell_option('header_row', at + 1)} if this is it."
    )


def _two_headers(rows: list[Row], first: int, second: int) -> InputError:
    return InputError(
        f"Both row {first + 1} ({show(rows[first])}) and row {second + 1} ({show(rows[second])}) could be the header. "
        f"Give {spell_option('header_row', first + 1)} or {spell_option('header_row', second + 1)}."
    )
