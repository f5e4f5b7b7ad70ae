"""The ways in which a column of a large text file may spell its values, each with the SQL that reads it exactly.

DuckDB's own reading is lenient: as an integer, 007 is 7 and 1.5 is 2. So a column gets a type only if every cell
matches one of these patterns.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial

from codeagent.data.cells import ESCAPED_FORMULA, FULL_YEAR, MISSING, MISSING_IN_TEXT, UNCOMPOSED
from codeagent.data.options import ReadOptions
from codeagent_guest.queries import sql_text

_SQL_TYPES = {"int64": "BIGINT", "float64": "DOUBLE", "bool": "BOOLEAN", "date": "DATE", "timestamp": "TIMESTAMP"}
_SQL_TYPES |= {"timestamp UTC": "TIMESTAMPTZ", "str": "VARCHAR"}

_SPACE = r"\s\pZ"
UNTIDY = rf"[{UNCOMPOSED}]|[^\PZ ]"
"""A block is searched for these apart, since with them the pattern of a wide row is several times slower."""
_WHOLE = r"(?:0|[1-9]\d{0,14})"  # A float holds any of these exactly.
_YEAR, _LEAP_YEAR = FULL_YEAR, r"(?:[12]\d(?:0[48]|[2468][048]|[13579][26])|2000)"
_DAYS_BY_MONTHS = (
    (r"0?[1-9]|1\d|2[0-8]", "0?[1-9]|1[012]", _YEAR),
    ("29|30", "0?[13-9]|1[012]", _YEAR),
    ("31", "0?[13578]|1[02]", _YEAR),
    ("29", "0?2", _LEAP_YEAR),
)
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d"
_ISO_TIME = rf"[T ]{_CLOCK}:[0-5]\d(?:\.\d{{1,6}})?"
_TIME = rf"(?: {_CLOCK}(?::[0-5]\d)?| (?:0?[1-9]|1[012]):[0-5]\d(?::[0-5]\d)? [AP]M)?"
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass(frozen=True)
class Spelling:
    kind: str
    pattern: str
    conversion: str = ""
    """SQL that makes the cell `{}` fit for a cast."""
    option: str = ""
    setting: str | None = None
    """The value of `option` that this spelling implies. None if it leaves the option open."""
    is_loose: bool = False
    """Cells may have spaces around them, and any marker of a missing value."""
    may_be_codes: bool = False
    """Only the whole column tells. It may hold both 3.1 and 3.10, or nothing but the likes of 12e3."""

    def cell(self, banned: str = "") -> str:
        """An RE2 pattern for one cell. Within a block, text may not hold the characters in `banned`."""
        if self.kind == "str":
            doubled = '|""' if banned == '"' else ""
            if self.conversion:
                return rf"(?:[^\x00{banned}]{doubled})*"
            odd, space = (banned, r"\s") if banned else (UNCOMPOSED, _SPACE)
            first, inner, last = (rf"(?:[^\x00{odd}{more}]{doubled})" for more in (f"{space}'", "", space))
            value = f"(?:{first}(?:{inner}*{last})?)?"
        else:
            markers = "|".join(map(re.escape, MISSING if self.is_loose else MISSING_IN_TEXT))
            value = f"(?:{self.pattern}|{markers})?"
        return f" *{value} *" if self.is_loose else value

    @property
    def stored_as(self) -> str:
        """The type that DuckDB's reader gives the cell, before `sql`."""
        return "VARCHAR" if self.is_loose or self.conversion else _SQL_TYPES[self.kind]

    def sql(self, cell: str) -> str:
        if self.kind == "str" and self.conversion:
            cell = self.conversion.replace("{}", cell)
        if self.is_loose:
            markers = ", ".join(map(sql_text, ["", *(MISSING_IN_TEXT if self.kind == "str" else MISSING)]))
            # DuckDB would make a join of IN or list_contains, after which the rows come in any order.
            cell = f"CASE WHEN list_position([{markers}], trim({cell})) IS NULL THEN trim({cell}) END"
        wanted = _SQL_TYPES[self.kind]
        return cell if self.stored_as == wanted else f"CAST({(self.conversion or '{}').format(cell)} AS {wanted})"


# What the reader does to text. It is slow, so only a column that needs it gets it.
_TIDIED = f"regexp_replace(nfc_normalize(replace({{}}, chr(160), ' ')), '^[{_SPACE}]+|[{_SPACE}]+$', '', 'g')"
_TIDIED = rf"regexp_replace({_TIDIED}, {sql_text(f'^{ESCAPED_FORMULA}')}, '\1')"
TEXT = (Spelling("str", ""), Spelling("str", "", is_loose=True), Spelling("str", "", _TIDIED, is_loose=True))


def spellings(options: ReadOptions) -> list[Spelling]:
    """Those that the options allow. Of two that match the same cell, the earlier matches no cell that the later misses.

    The one exception is a long integer, which comes before floats and is no float.
    """
    iso_day = _day("{y}-{m}-{d}")
    found = [
        Spelling("float64", ""),  # For a column with no value.
        Spelling("bool", "[Tt]rue|[Ff]alse|TRUE|FALSE"),
        Spelling("int64", f"-?{_WHOLE}"),
        Spelling("int64", r"-?(?:0|[1-9]\d{0,17}|[1-8]\d{18})"),
        *_numbers(options.decimal or ("." if options.separator == "," else None)),
        Spelling("date", iso_day),
        Spelling("timestamp", f"{iso_day}(?:{_ISO_TIME}|[T ]{_CLOCK})?"),
        Spelling("timestamp UTC", rf"{iso_day}{_ISO_TIME}(?:Z|\+00:00)"),
        *_dates(options.date_order),
    ]
    return [*(replace(each, is_loose=is_loose) for each in found for is_loose in (False, True)), *TEXT]


def _numbers(given: str | None) -> list[Spelling]:
    found = []
    if given is None:
        either = (rf"-?(?:{_WHOLE}|[1-9]\d?\d?[{marks}]\d{{3}})" for marks in (".", ",", ".,"))
        found += [Spelling("float64", pattern, "", "decimal") for pattern in either]
    for mark in given or ".,":
        group = "," if mark == "." else "."
        plain = rf"-?(?:(?:{_WHOLE}(?:[{mark}]\d+)?|[{mark}]\d+)(?:(?:e[-+]?|E[-+])[012]?\d?\d)?|inf)"
        grouped = rf"-?[1-9]\d?\d?(?:[{group}]\d{{3}}){{1,4}}"
        ungroup, point = f"replace({{}}, '{group}', '')", "{}" if mark == "." else "replace({}, ',', '.')"
        number = partial(Spelling, option="decimal", setting=mark, may_be_codes=True)
        found += [
            Spelling("float64", rf"-?{_WHOLE}(?:[{mark}]\d[1-9]?)?", "" if mark == "." else point, "decimal", mark),
            number("float64", plain, "" if mark == "." else point),
            number("int64", f"-?{_WHOLE}|{grouped}", ungroup),
            number("float64", rf"{plain}|{grouped}(?:[{mark}]\d+)?", point.format(ungroup)),
        ]
    return found


def _dates(given: str | None) -> list[Spelling]:
    either = rf"(?:(?:0?[1-9]|1[012])[-/.]){{2}}{_YEAR}{_TIME}"
    found = [] if given else [Spelling("timestamp", either, "", "date_order")]
    for order in [given] if given else ["dmy", "mdy"]:
        day = "/".join(f"%{part.upper() if part == 'y' else part}" for part in order)
        conversion = f"strptime(translate({{}}, '-.', '//'), {[day + time for time in _TIME_FORMATS]})"
        pattern = _day("[-/.]".join(f"{{{part}}}" for part in order)) + _TIME
        found.append(Spelling("timestamp", pattern, conversion, "date_order", order))
    return found


def _day(layout: str) -> str:
    """A pattern for the days that exist."""
    return "(?:{})".format("|".join(layout.format(d=f"(?:{d})", m=f"(?:{m})", y=y) for d, m, y in _DAYS_BY_MONTHS))
