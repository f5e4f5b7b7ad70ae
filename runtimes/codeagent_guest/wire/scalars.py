"""The standard library's numbers, times and identifiers, in both directions."""

from __future__ import annotations

import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from codeagent_guest.wire.types import Builder, Tagged, TooLarge

# Converting between kinds of number takes time in the square of their length, and the host would spend it.
MAX_INT_BITS = 2**21
MAX_DIGITS = 20_000

TYPES = frozenset({datetime, date, time, timedelta, Decimal, UUID})  # The common ones, for a short cut.
_WRITTEN_AS_TEXT = ("ipaddress", "pydantic.networks")


def describe(value: Any) -> Tagged | None:
    match value:
        case datetime():
            return "datetime", datetime.isoformat(value.replace(tzinfo=None)), portable_zone(value), value.fold
        case date():
            return "date", value.isoformat()
        case time():
            return "time", value.replace(tzinfo=None).isoformat(), portable_zone(value), value.fold
        case timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case ZoneInfo() if value.key:
            return "zone", value.key
        case timezone():
            return "offset", value.utcoffset(None)
        case Decimal():
            return "decimal", str(value)
        case Fraction():
            return "fraction", value.numerator, value.denominator
        case complex():
            return "complex", value.real, value.imag
        case UUID():
            return "uuid", value.hex
        case range():
            return "range", value.start, value.stop, value.step
    return ("as", str(value)) if type(value).__module__ in _WRITTEN_AS_TEXT else None


def named_zone(zone: tzinfo | None) -> tzinfo | None:
    """The standard library's form of a time zone, if it has one."""
    if isinstance(zone, timezone) or (isinstance(zone, ZoneInfo) and zone.key):
        return zone
    if zone is None:
        return None
    if (offset := zone.utcoffset(None)) is not None:
        return timezone(offset)
    from_dateutil = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([A-Z].*)'\)", repr(zone))
    name = from_dateutil[1] if from_dateutil else getattr(zone, "zone", None)  # pytz has the attribute.
    return ZoneInfo(name) if name else None


def portable_zone(moment: datetime | time) -> tzinfo | None:
    """The moment's zone by name where that gives the same instant, else its offset."""
    offset = moment.utcoffset()
    zone = named_zone(moment.tzinfo)
    if zone is not None and (zone is moment.tzinfo or moment.replace(tzinfo=zone).utcoffset() == offset):
        return zone
    return None if offset is None else timezone(offset)


def _int(digits: str) -> int:
    if len(digits) * 4 > MAX_INT_BITS:
        raise TooLarge(f"an integer has more than {MAX_INT_BITS:,} bits")
    return int(digits, 16)


def _decimal(text: str) -> Decimal:
    if len(text) > MAX_DIGITS or abs((number := Decimal(text)).adjusted()) > MAX_DIGITS:
        raise TooLarge(f"a Decimal spans more than {MAX_DIGITS:,} digits")
    return number


def _fraction_weight(numerator: int, denominator: int) -> int:
    return 4 + numerator.bit_length() * denominator.bit_length() // 100_000


def range_weight(start: int, stop: int, step: int, *_: Any) -> int:
    """A range is small here, but whoever receives it may well list it."""
    if max(abs(start), abs(stop), abs(step)).bit_length() > 128:
        raise TooLarge("a range has bounds of more than 128 bits")
    return max(0, (stop - start) // step) // 8


_Zone = tzinfo | None

BUILDERS = {
    "int": Builder(_int, (str,)),
    "datetime": Builder(
        lambda text, zone, fold: datetime.fromisoformat(text).replace(tzinfo=zone, fold=fold), (str, _Zone, int)
    ),
    "date": Builder(date.fromisoformat, (str,)),
    "time": Builder(
        lambda text, zone, fold: time.fromisoformat(text).replace(tzinfo=zone, fold=fold), (str, _Zone, int)
    ),
    "timedelta": Builder(timedelta, (int, int, int)),
    "zone": Builder(ZoneInfo, (str,)),
    "offset": Builder(timezone, (timedelta,)),
    "decimal": Builder(_decimal, (str,)),
    "fraction": Builder(Fraction, (int, int), _fraction_weight),
    "complex": Builder(complex, (float, float)),
    "uuid": Builder(UUID, (str,)),
    "range": Builder(range, (int, int, int), range_weight),
}
