"""Columns of dates, however they are spelled."""

from __future__ import annotations

import re
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data.cells import cast, everywhere, first_values

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: number for number, name in enumerate(_NAMES.split(), 1) for end in (3, 4, None)}
_TIME = (
    r"(?:(?:T|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d{0,3})?)?"
    r"\s*(?P<half>[AP]M)?)?"
)
_DAY, _MONTH, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<m>[a-z]{3,9})\.?", r"(?P<y>\d{4}|\d\d)"
_SPELLINGS = [
    re.compile(date + _TIME, re.IGNORECASE | re.ASCII)
    for date in (
        r"(?P<y>[12]\d{3})(?P<gap>[-/.])(?P<m>\d\d?)(?P=gap)(?P<d>\d\d?)",
        r"(?P<a>\d\d?)(?P<gap>[-/.])(?P<b>\d\d?)(?P=gap)(?P<c>[12]\d{3})",
        r"(?P<a>\d\d?)(?P<gap>[-/])(?P<b>\d\d?)(?P=gap)(?P<c>\d\d)",
        r"(?P<a>\d\d)\.(?P<b>\d\d)\.(?P<c>\d\d)",  # Padded only, since 1.2.10 is a version.
        rf"{_DAY}\.?[-/ ]*{_MONTH},?[-/ ]*{_YEAR}",
        rf"{_MONTH}[- ]+{_DAY},?[- ]+{_YEAR}",
        rf"(?P<y>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}",
    )
]
_WITH_OFFSET = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[-+]\d\d:?\d\d)")


def looks_like_date(text: str) -> bool:
    return _match(text) is not None or _WITH_OFFSET.fullmatch(text) is not None


def date_readings(cells: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """The column's values under each date order that fits all of it. The key is "" where the order is of no matter."""
    first = first_values(cells, 1)[0]
    if not looks_like_date(first):
        return {}
    if (stamps := _iso_stamps(cells, first)) is not None:
        return {"": stamps}
    distinct = pc.unique(cells).drop_null()
    parts = [_match(text) for text in distinct.to_pylist()]
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return {}
    positions = pc.index_in(cells, distinct)
    readings = {}
    for order in ("dmy", "mdy", "ymd") if any("a" in part for part in found) else ("",):
        try:
            readings[order] = pc.take(pa.array([_moment(part, order) for part in found], pa.timestamp("us")), positions)
        except (ValueError, KeyError):
            continue
    values = list(readings.values())
    return {"": values[0]} if len(values) > 1 and all(values[0].equals(other) for other in values[1:]) else readings


def _iso_stamps(cells: pa.ChunkedArray, first: str) -> pa.ChunkedArray | None:
    zone = None
    if offset := _WITH_OFFSET.fullmatch(first):
        shared = offset[1] != "Z" and everywhere(pc.ends_with(cells, offset[1]))
        zone = f"{offset[1][:3]}:{offset[1][-2:]}" if shared else "UTC"
    stamps = cast(cells, pa.timestamp("us", zone))
    return cast(cells, pa.timestamp("ns", zone)) if stamps is None else stamps


def _match(text: str) -> dict[str, str] | None:
    return next((found.groupdict("") for spelling in _SPELLINGS if (found := spelling.fullmatch(text))), None)


def _moment(part: dict[str, str], order: str) -> datetime:
    date = dict(zip(order, (part["a"], part["b"], part["c"]), strict=True)) if "a" in part else part
    year, hour = int(date["y"]), int(part["hour"] or 0)
    if len(date["y"]) == 1 or (part["half"] and hour > 12):
        raise ValueError("not a date")
    if len(date["y"]) == 2:
        year += 1900 if year >= 69 else 2000  # As POSIX and pandas do.
    if part["half"]:
        hour = hour % 12 + (12 if part["half"].upper() == "PM" else 0)
    month = int(date["m"]) if date["m"].isdigit() else _MONTHS[date["m"].lower()]
    minute, second, microsecond = int(part["minute"] or 0), int(part["second"] or 0), part["fraction"].ljust(6, "0")
    return datetime(year, month, int(date["d"]), hour, minute, second, int(microsecond))
