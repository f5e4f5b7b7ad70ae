"""Repairs JSON data to fit a type: its keys, its wrappers, and how numbers, dates and choices are spelt.

A repair is made only where there is a single reading, so the data itself never changes.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from typing import Any

from codeagent.typed.context import KEYS_FORMAT, STRICT_FORMAT, has_rules_of
from codeagent.typed.keys import merged_key_among
from codeagent.typed.lenient import MAX_DEPTH, Number
from codeagent.typed.mistakes import call_in_place_of_data, field_misspelt
from codeagent.typed.problems import Path, Problem, brief, located
from codeagent.typed.shape import (
    ArrayShape,
    ObjectShape,
    Shape,
    data_in_schema_echo,
    echoes_schema,
    embedded_json,
    fold_key,
    is_attempt_at,
    is_remark,
    shares_keys,
    wrapper_key,
)

_SEVERAL_ITEMS = re.compile(r"[,;|\n\[{]|\sand\s")
_SPACED_NUMBERS = re.compile(r"\D*+\d++ \d{3}\b")  # "100 200" is one number or two.
_WORD = re.compile(r"[^\W_]{3,}")
_MAX_PROBLEMS = 50

_NULL_WORDS = frozenset({"", "null", "none", "nil", "n/a"})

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


class Aligner:
    """One pass over one value. `keep_unknown` is for raw schemas, under which any key is allowed unless forbidden."""

    def __init__(self, *, keep_unknown: bool) -> None:
        self.repairs: list[str] = []
        self.problems: list[Problem] = []
        self._keep_unknown = keep_unknown
        self._chose_member = self._kept_unknown = False

    @property
    def must_use_every_key(self) -> bool:
        """True after a union: if the intended member is invalid, pydantic would pick another and drop spare keys."""
        return self._chose_member and not self._kept_unknown

    def align(self, value: Any, shape: Shape, path: Path = ()) -> Any:
        kind = type(value)
        if kind in shape.plain_types or len(self.problems) > _MAX_PROBLEMS:
            return value
        if kind is Number and "number" in shape.types:
            return value.text if "decimal" in shape.formats else float(value)  # A float would round a Decimal.
        if kind is str and value in shape.text_choices:
            return value
        if len(path) > MAX_DEPTH:
            self._refuse(path, f"Input is nested more than {MAX_DEPTH} levels deep")
            return value
        if kind is dict:
            return self._from_object(value, shape, path)
        if kind is list:
            return self._from_list(value, shape, path)
        return self._from_scalar(value, shape, path)

    def _from_object(self, value: dict[str, Any], shape: Shape, path: Path) -> Any:
        if len(shape.objects) == 1 and _has_only_fields(value, shape.objects[0]):
            return self._fields(value, shape.objects[0], path)
        if echoes_schema(value, shape):
            if data := data_in_schema_echo(value, shape):
                self._note(path, "removed the schema from the data")
                return self.align(data, shape, path)
            self._refuse(path, "This is the schema; give the data that it describes")
            return value
        if problem := call_in_place_of_data(value, shape):
            self._refuse(path, problem)
            return value
        lists_objects = len(shape.arrays) == 1 and shape.arrays[0].items.objects and not shape.objects
        is_item = lists_objects and any(o.fields and shares_keys(value, o) for o in shape.arrays[0].items.objects)
        if not is_item and (key := wrapper_key(value, shape)) is not None:
            self._note(path, f"unwrapped {brief(key)}")
            return self.align(value[key], shape, path)
        if shape.objects:
            self._chose_member |= len(shape.objects) > 1
            option = max(shape.objects, key=lambda option: _likeness(value, option))
            if option.fields:
                return self._fields(self._respell_keys(value, option, path), option, path)
            aligned = self._fields(value, option, path)
            if option.read_keys or option.read_union:
                options = shape.objects if has_rules_of(KEYS_FORMAT) else [option]
                if problem := merged_key_among(aligned, options, as_json=True):
                    self._refuse(path, problem)
            return aligned
        if is_item and value:
            self._note(path, "put a single item in a list")
            return self._from_list([value], shape, path)
        return value

    def _fields(self, value: dict[str, Any], option: ObjectShape, path: Path) -> dict[str, Any]:
        aligned, fields = {}, option.fields
        for key, item in value.items():
            shape = fields.get(key) or option.others
            if type(item) in shape.plain_types:
                aligned[key] = item
            elif item is None and key in fields and key not in option.required:
                self._note((*path, key), "read null as absent")
            else:
                aligned[key] = self.align(item, shape, (*path, key))
        return aligned

    def _respell_keys(self, value: dict[str, Any], option: ObjectShape, path: Path) -> dict[str, Any]:
        if not shares_keys(value, option) and not (option.preprocessed and option.required):
            self._refuse(path, f"None of the keys {brief(list(value))} is a field: use {', '.join(option.fields)}")
            return {}
        spelt: dict[str, Any] = {}
        for key, item in value.items():
            name = option.field_for(key) or key
            if spelt.setdefault(name, item) != item:
                self._refuse((*path, name), "The field is given twice, with different values")
            if name != key:
                self._note((*path, name), f"read the key {brief(key)} as {brief(name)}")
        absent = [name for name in option.fields if name not in spelt and name not in option.required]
        for key in [key for key in spelt if key not in option.fields]:
            if meant := _field_meant(key, spelt[key], absent, option):
                self._refuse((*path, key), f"No such field. Use {brief(meant)} if that is meant, or leave it out")
            elif absent and key == "error" and spelt[key] and not (option.is_open or self._keep_unknown):
                self._refuse((*path, key), "The reply reports an error in place of the data", spelt[key])
            elif self._keep_unknown or option.is_open or option.is_closed or option.preprocessed:
                self._kept_unknown = True
            else:
                self._note((*path, key), "ignored an unknown key")
                del spelt[key]
            if len(self.problems) > _MAX_PROBLEMS:
                break
        return spelt

    def _from_list(self, value: list[Any], shape: Shape, path: Path) -> Any:
        if shape.arrays and not _is_doubled_list(value, shape):
            array = shape.arrays[0] if len(shape.arrays) == 1 else max(shape.arrays, key=lambda a: _fit(value, a))
            leading, rest = array.leading, array.items
            return [
                self.align(item, leading[index] if index < len(leading) else rest, (*path, index))
                for index, item in enumerate(value)
            ]
        if (
            len(value) == 1
            and not shape.preprocessed
            and value not in [[{}], *shape.choices]
            and is_attempt_at(value[0], shape)
        ):
            self._note(path, "took the only item of a list")
            return self.align(value[0], shape, path)
        return value

    def _from_scalar(self, value: Any, shape: Shape, path: Path) -> Any:
        if isinstance(value, str) and (shape.objects or shape.arrays) and not shape.preprocessed:
            if not isinstance(inner := embedded_json(value), str):
                self._note(path, "read JSON out of a string")
                return self.align(inner, shape, path)
            if path and _is_single_item(value, shape):
                self._note(path, "put a single item in a list")
                return self._from_list([value], shape, path)
        try:
            respelt = _respell_scalar(value, shape)
        except AmbiguousValue as error:
            self._refuse(path, str(error), value)
            return value
        if type(respelt) is not type(value) or respelt != value:
            self._note(path, f"read {brief(value)} as {brief(respelt)}")
        return respelt

    def _note(self, path: Path, repair: str) -> None:
        self.repairs.append(located(path, repair))

    def _refuse(self, path: Path, problem: str, got: object = ...) -> None:
        self.problems.append(Problem(path, problem, got))


def _has_only_fields(value: dict[str, Any], option: ObjectShape) -> bool:
    """With some fields missing, an object that holds another may still be a wrapper or an echo of the schema."""
    if "properties" in value or not value.keys() <= option.fields.keys():
        return False
    return len(value) == len(option.fields) or dict not in map(type, value.values())


def _likeness(value: dict[str, Any], option: ObjectShape) -> tuple[int, bool, int, bool]:
    """Ranks the members of a union: by their tags, then by their required fields, then by the keys they use."""
    given = {name: item for key, item in value.items() if (name := option.field_for(key))}
    tags = [
        fold_key(item) in map(fold_key, field.text_choices)
        for name, item in given.items()
        if isinstance(item, str) and (field := option.fields[name]).text_choices and not field.free_text
    ]
    used = len(given) if option.fields else len(value)
    exact = all(_could_hold(option.fields[name], item) for name, item in given.items())
    return -tags.count(False), option.required <= given.keys(), used, exact


def _fit(value: list[Any], array: ArrayShape) -> int:
    return sum(_could_hold(array.items, item) + is_attempt_at(item, array.items) for item in value)


def _could_hold(shape: Shape, value: Any) -> bool:
    if isinstance(value, dict | list):
        return bool(shape.objects if isinstance(value, dict) else shape.arrays)
    if isinstance(value, float) or (type(value) is int and "number" in shape.types):
        return "number" in shape.types
    if type(value) in shape.plain_types or value in shape.choices:
        return True
    try:
        return isinstance(value, str) and (
            (shape.has_dates and value[:1].isdigit()) or _respell_scalar(value, shape) != value
        )
    except AmbiguousValue:
        return True


def _field_meant(key: str, value: Any, absent: list[str], option: ObjectShape) -> str | None:
    """The absent field that an unknown key may stand for, and that would then fall to its default unnoticed."""
    if value is None or not absent or is_remark(key) or (key, value) == ("type", "object"):
        return None
    if close := field_misspelt(key, value, absent):
        return close
    if option.is_open or option.preprocessed:
        return None
    return next((name for name in absent if _may_stand_for(key, value, name, option.fields[name])), None)


def _may_stand_for(key: str, value: Any, name: str, field: Shape) -> bool:
    if set(_WORD.findall(key[:100].lower())) & set(_WORD.findall(name.lower())):
        return True
    if isinstance(value, dict) and fold_key(name) in map(fold_key, value):
        return True
    if isinstance(value, str) and field.free_text:  # Any text fits, so refuse only if the gap would not show as null.
        return not field.nullable
    return _could_hold(field, value) or (isinstance(value, str) and fold_key(value) == fold_key(name))


def _is_doubled_list(value: list[Any], shape: Shape) -> bool:
    return len(value) == 1 and type(value[0]) is list and not any(a.leading or a.items.arrays for a in shape.arrays)


def _is_single_item(text: str, shape: Shape) -> bool:
    only_lists = len(shape.arrays) == 1 and shape.types <= {"array", "null"} and not shape.choices
    if not only_lists or text.strip().lower() in _NULL_WORDS or _SEVERAL_ITEMS.search(text):
        return False
    items = shape.arrays[0].items
    may_be_numbers = has_rules_of(STRICT_FORMAT) and not items.free_text and _SPACED_NUMBERS.match(text)
    return not shape.arrays[0].leading and items.has_scalars and not may_be_numbers


class AmbiguousValue(Exception):
    """The value has no single reading, though pydantic would accept it."""


def _respell_scalar(value: Any, shape: Shape) -> Any:
    """The scalar as the shape spells it. One that cannot be read is returned unchanged, for validation to refuse."""
    if isinstance(value, bool):
        if not any(value is choice for choice in shape.choices):
            raise AmbiguousValue("A truth value does not belong here")
        return value
    if value is not None and not shape.preprocessed:
        value = _from_text(value, shape) if isinstance(value, str) else _from_number(value, shape)
    if "number" in shape.types and not _is_finite(value):
        raise AmbiguousValue("Input should be a finite number")
    return value


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(float(value))
    except OverflowError:
        return False
    except (TypeError, ValueError):  # Not a number, which validation will report.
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
        raise AmbiguousValue("Input should be an ISO 8601 string, not a number")
    return _TRUTH.get(text, value) if "boolean" in shape.types and not shape.free_text else value


def _whole(text: str) -> int:
    with suppress(InvalidOperation):
        if (exact := Decimal(text)) == exact.to_integral_value():
            return int(exact)
    raise AmbiguousValue("Input should be a whole number")


def _from_text(value: str, shape: Shape) -> Any:
    text = value.strip()
    if len(chosen := [choice for choice in shape.text_choices if _fold(choice) == _fold(text)]) == 1:
        return chosen[0]
    if shape.nullable and text.lower() in _NULL_WORDS and not chosen:
        return None
    if len(text) > _LONGEST_SPELLING:
        return value
    takes_numbers = shape.types & {"integer", "number"} or any(type(c) in (int, float) for c in shape.choices)
    if takes_numbers and text.startswith("- ") and has_rules_of(STRICT_FORMAT):
        raise AmbiguousValue("The dash could be a bullet or a minus; write a plain JSON number")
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
    """The choice without case or word breaks. Marks that carry meaning stay, as in "A-", "C++" and "1-2"."""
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
            raise AmbiguousValue("The mark could be a decimal point or group thousands; write a plain JSON number")
    if _PLAIN_NUMBER.fullmatch(digits):
        return digits
    if grouped := _GROUPED.fullmatch(digits):
        return grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    return digits.replace(",", ".") if _DECIMAL_COMMA.fullmatch(digits) else None


def _date(text: str, shape: Shape) -> str | None:
    if _PLAIN_NUMBER.fullmatch(text.removeprefix("+").removesuffix(".")):
        raise AmbiguousValue("Input should be an ISO 8601 date, not a number")
    clock = _CLOCK.fullmatch(text)
    if clock and "date-time" in shape.formats:
        if _ISO_DAY.match(text) and not text.upper().endswith(("M", "UTC", "GMT")) and clock[2][2] == ":":
            return None
        day, times = _day(clock[1]), _readings(clock[2].replace(" ", ""), _CLOCK_FORMATS)
        return f"{day}T{times.pop().time()}{'Z' if clock[3] else ''}" if day and times else None
    day = _day(text)
    if day and "date" not in shape.formats:
        raise AmbiguousValue("The time of day is missing; write YYYY-MM-DDTHH:MM:SS")
    return day.isoformat() if day else None


def _day(text: str) -> date | None:
    if _ISO_DAY.fullmatch(text):
        with suppress(ValueError):
            return date.fromisoformat(text)
    days = _readings(" ".join(re.split(r"[\s./-]+", _ORDINAL.sub("", text))), _DAY_FORMATS)
    if len(days) > 1:
        raise AmbiguousValue("The day and the month could be either way round; write YYYY-MM-DD")
    return days.pop().date() if days else None


def _readings(text: str, formats: tuple[str, ...]) -> set[datetime]:
    readings = set()
    for spelling in formats:
        with suppress(ValueError):
            readings.add(datetime.strptime(text, spelling))
    return readings
