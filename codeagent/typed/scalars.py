"""Other spellings of a number, a date, a truth value or a choice. Each is read only if it has a single reading."""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from codeagent.typed.lenient import Number
from codeagent.typed.shape import Shape

NULL_WORDS = frozenset({"", "null", "none", "nil", "n/a"})

_TRUTH = {"true": True, "yes": True, "false": False, "no": False, "1": True, "0": False}
_WORD_BREAK = re.compile(r"(?<=[^\W\d_])[\s_\\-]++(?=\w)|(?<=\d)[\s_-]++(?=[^\W\d_])")
_ENUM_CLASS = re.compile(r"[A-Z][a-z]\w*+\.(?=[A-Z_]++\Z)")
_CURRENCY = r"[$£€¥₹₩]|US\$|USD|EUR|GBP|CHF|JPY|INR|CAD|AUD|"
_MONEY = re.compile(rf"(?P<sign>[-+]?)(?P<before>{_CURRENCY}) ?(?P<digits>.*?) ?(?P<after>{_CURRENCY})", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"-?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_GROUPED = re.compile(r"(-?[1-9][0-9]{0,2}([,._' \u00a0\u202f])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_TWO_READINGS = re.compile(r"-?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b(?: of)?|,")
_CLOCK = re.compile(
    r"(.+?)(?: at |[ T])(\d\d?(?::\d\d){1,2}(?: ?[AP]M)?|\d\d? ?[AP]M)( ?(?:UTC|GMT|Z))?", re.IGNORECASE
)
_DAY_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_CLOCK_FORMATS = ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p", "%I:%M:%S%p")
_LONGEST_SPELLING = 200


class Unclear(Exception):
    """pydantic would take the value, but only by a guess."""


def respell(value: Any, shape: Shape) -> Any:
    """The scalar as the shape spells it. What has no reading is given back, for the validator to refuse."""
    if isinstance(value, bool):
        if not any(value is choice for choice in shape.choices):
            raise Unclear("A truth value does not belong here")
        return value
    if value is not None and not shape.preprocessed:
        value = _from_text(value, shape) if isinstance(value, str) else _from_number(value, shape)
    if "number" in shape.types and not _is_finite(value):
        raise Unclear("Input should be a finite number")
    return value


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(float(value))
    except OverflowError:
        return False
    except (TypeError, ValueError):  # No number at all, which the validator will say.
        return True


def _from_number(value: int | Number, shape: Shape) -> Any:
    text = value.text if isinstance(value, Number) else str(value)
    if "number" in shape.types or value in shape.choices:
        return value
    if "integer" in shape.types:
        return _whole(_digits(text, whole=True) or text)
    if text in shape.text_choices or (shape.free_text and shape.types <= {"string", "null"}):
        return text
    if shape.formats & {"date", "date-time", "time", "duration"}:
        raise Unclear("Input should be an ISO 8601 string, not a number")
    return _TRUTH.get(text, value) if "boolean" in shape.types and not shape.free_text else value


def _whole(text: str) -> int:
    with suppress(InvalidOperation):
        if (exact := Decimal(text)) == exact.to_integral_value():
            return int(exact)
    raise Unclear("Input should be a whole number")


def _from_text(value: str, shape: Shape) -> Any:
    text = value.strip()
    if len(chosen := [choice for choice in shape.text_choices if _fold(choice) == _fold(text)]) == 1:
        return chosen[0]
    if shape.nullable and text.lower() in NULL_WORDS and not chosen:
        return None
    if len(text) > _LONGEST_SPELLING:
        return value
    takes_numbers = shape.types & {"integer", "number"} or any(type(c) in (int, float) for c in shape.choices)
    if takes_numbers and (digits := _digits(text, whole="number" not in shape.types)):
        if "decimal" in shape.formats:
            return digits
        if "number" not in shape.types and not shape.choices:
            return _whole(digits)
        return int(digits) if digits.lstrip("-").isdigit() else float(digits)
    if "boolean" in shape.types and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    return _date(text, shape) or value if shape.has_dates else value


def _fold(choice: str) -> str:
    """Keeps the marks that carry meaning, as in "A-", "C++" and "1-2"."""
    if prefix := _ENUM_CLASS.match(choice):
        choice = choice[prefix.end() :]
    return _WORD_BREAK.sub("", choice).removesuffix(".").casefold()


def _digits(text: str, *, whole: bool) -> str | None:
    """The number with a decimal point, and with no grouping or currency sign."""
    money = _MONEY.fullmatch(text.replace("−", "-"))
    assert money
    digits, currency = money["sign"].strip("+") + money["digits"], money["before"] + money["after"]
    if mark := _TWO_READINGS.fullmatch(digits):
        if mark[1] == "," and (whole or money["before"] in ("$", "£")):
            return digits.replace(",", "")
        if mark[1] == "," or whole or currency:
            raise Unclear("The mark could be a decimal point or group thousands; write a plain JSON number")
    if _PLAIN_NUMBER.fullmatch(digits):
        return digits
    if grouped := _GROUPED.fullmatch(digits):
        return grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    return digits.replace(",", ".") if _DECIMAL_COMMA.fullmatch(digits) else None


def _date(text: str, shape: Shape) -> str | None:
    if _PLAIN_NUMBER.fullmatch(text.removeprefix("+").removesuffix(".")):
        raise Unclear("Input should be an ISO 8601 date, not a number")
    clock = _CLOCK.fullmatch(text)
    if clock and "date-time" in shape.formats:
        if _ISO_DAY.match(text) and not text.upper().endswith(("M", "UTC", "GMT")) and clock[2][2] == ":":
            return None
        day, times = _day(clock[1]), _readings(clock[2].replace(" ", ""), _CLOCK_FORMATS)
        return f"{day}T{times.pop().time()}{'Z' if clock[3] else ''}" if day and times else None
    day = _day(text)
    if day and "date" not in shape.formats:
        raise Unclear("The time of day is missing; write YYYY-MM-DDTHH:MM:SS")
    return day.isoformat() if day else None


def _day(text: str) -> date | None:
    if _ISO_DAY.fullmatch(text):
        with suppress(ValueError):
            return date.fromisoformat(text)
    days = _readings(" ".join(re.split(r"[\s./-]+", _ORDINAL.sub("", text))), _DAY_FORMATS)
    if len(days) > 1:
        raise Unclear("The day and the month could be either way round; write YYYY-MM-DD")
    return days.pop().date() if days else None


def _readings(text: str, formats: tuple[str, ...]) -> set[datetime]:
    readings = set()
    for spelling in formats:
        with suppress(ValueError):
            readings.add(datetime.strptime(text, spelling))
    return readings
