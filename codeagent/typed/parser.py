"""From a model's reply to the one value that it holds."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from typing import Any, Generic, TypeVar, overload

from typing_extensions import TypeForm

from codeagent.core.errors import ParseError
from codeagent.typed.align import Aligner
from codeagent.typed.lenient import CutOff, Malformed, lenient_json, strict_json
from codeagent.typed.mistakes import call_in_text, holds_mistake
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.problems import brief, mismatch
from codeagent.typed.scan import CUT_OFF, Found, require_finished_reasoning, scan, without_reasoning
from codeagent.typed.shape import Shape, echoes_schema, is_attempt_at, is_irrelevant, is_template

T = TypeVar("T")

MAX_CHARACTERS = 2_000_000
_MAX_INVALID_VALUES = 8

_LOOKS_LIKE_JSON = re.compile(r"""\A\s*+(?:```(?:json)?\s*+)?(?:\{|\[\s*+["'{\[])|\{\s*+["']?(?:no_)?answer""", re.I)
_FENCE = re.compile(r"```(\w*+)[ \t\r]*+\n(.*?)```", re.DOTALL)
_LABEL = re.compile(r"\**(?:the )?(?:final )?(?:answer|result)\**(?: is:?|:)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Parsed(Generic[T]):
    """`repairs` has a line for each thing that was mended. It is empty for a reply that was right as written."""

    value: T
    repairs: tuple[str, ...] = ()
    json_data: Any = field(default=None, repr=False, compare=False)  # The repaired JSON that was validated.


@overload
def parse(text: str, target: TypeForm[T]) -> T: ...
@overload
def parse(text: str, target: OutputType[T]) -> T: ...
@overload
def parse(text: str, target: object) -> Any: ...
def parse(text: str, target: object) -> Any:
    """The value in a model's reply, as a type or a JSON Schema. Raises `ParseError` if it has no single reading."""
    return parse_with_repairs(text, target).value


@overload
def parse_with_repairs(text: str, target: TypeForm[T]) -> Parsed[T]: ...
@overload
def parse_with_repairs(text: str, target: OutputType[T]) -> Parsed[T]: ...
@overload
def parse_with_repairs(text: str, target: object) -> Parsed[Any]: ...
def parse_with_repairs(text: str, target: object) -> Parsed[Any]:
    """Like `parse`, and says what was mended."""
    output = output_type(target)
    return read_reply(text, output.shape, partial(fit, output), partial(is_attempt_at, shape=output.shape))


def read_reply(
    text: str, shape: Shape, read_value: Callable[[Any], Parsed[T]], is_attempt: Callable[[Any], bool]
) -> Parsed[T]:
    """Read every attempt at an answer in the text. They must be valid and agree."""
    if not isinstance(text, str):
        raise TypeError(f"The reply to parse must be a str, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise ParseError(f"The reply has {len(text):,} characters; the most that is parsed is {MAX_CHARACTERS:,}.")
    try:
        value = strict_json(text)
    except ValueError:
        if problem := call_in_text(text, shape):
            raise ParseError(f"{problem}.") from None
        attempts = _attempts(text, shape, is_attempt)
    else:
        return read_value(value)
    (first, parsed), *others = _readings(attempts, shape, read_value)
    for other, reading in others:
        if reading.value != parsed.value and reading.json_data != parsed.json_data:
            raise ParseError(f"The reply holds rival answers, {brief(first.value)} and {brief(other.value)}; give one.")
    return replace(parsed, repairs=first.repairs + parsed.repairs)


def _readings(
    attempts: list[Found], shape: Shape, read_value: Callable[[Any], Parsed[T]]
) -> list[tuple[Found, Parsed[T]]]:
    """The valid attempts. An invalid one is an error, unless `is_irrelevant` excuses it."""
    valid: list[tuple[Found, Parsed[T]]] = []
    invalid: list[tuple[Found, ParseError, bool]] = []
    for one in attempts:
        if valid and one.value == valid[0][0].value:
            continue
        try:
            valid.append((one, read_value(one.value)))
        except ParseError as error:
            invalid.append((one, error, not valid))
            if len(invalid) > _MAX_INVALID_VALUES:
                raise invalid[0][1] from None
    for one, failure, precedes in invalid:
        if not valid or not is_irrelevant(one.value, valid[0][0].value, shape, precedes=precedes):
            raise failure
    return valid


def fit(output: OutputType[T], data: Any) -> Parsed[T]:
    """JSON data as the type, after the repairs that the type calls for."""
    is_raw = output.annotation is None
    is_echo = is_raw and isinstance(data, dict) and echoes_schema(data, output.shape)
    if is_raw and not is_echo and not holds_mistake(data, output.shape):
        with suppress(ParseError):  # A raw schema drops no keys, so data that it accepts needs no repair.
            return Parsed(output.validate_json(json.dumps(data)), (), data)
    if is_template(data) and all(option.fields for option in output.shape.objects):
        raise ParseError(f"The reply is a template with no data in it: {brief(data)}")
    aligner = Aligner(keep_unknown=is_raw)
    aligned = aligner.align(data, output.shape)
    if aligner.problems:
        raise mismatch(output.name, aligner.problems)
    value = output.validate_json(json.dumps(aligned), every_key=aligner.must_use_every_key)
    return Parsed(value, tuple(aligner.repairs), aligned)


def _attempts(text: str, shape: Shape, is_attempt: Callable[[Any], bool]) -> list[Found]:
    if shape.takes_prose and not _LOOKS_LIKE_JSON.search(without_reasoning(text)):
        return [_scalar(text, shape)]
    found = scan(text, shape)
    attempts = [one for one in found if is_attempt(one.value) and not is_template(one.value)]
    attempts = list(dropwhile(lambda one: one.aside and not one.value, attempts))  # As in "I would not return []".
    if all(one.aside for one in attempts):
        attempts = [one for one in found if not one.aside]
    if not shape.objects and not shape.arrays:  # "See [2]" does not make the answer 2.
        attempts = [one for one in attempts if isinstance(one.value, dict)]
    if not attempts:
        return [_scalar(text, shape)]
    one_per_line = all(isinstance(one.value, dict) for one in attempts) and all(
        o.follows_directly for o in attempts[1:]
    )
    if len(attempts) > 1 and one_per_line and _are_items(attempts, shape):
        repairs = dict.fromkeys(repair for one in attempts for repair in one.repairs)
        return [Found([one.value for one in attempts], (*repairs, "gathered objects into a list"))]
    return attempts


def _are_items(found: list[Found], shape: Shape) -> bool:
    return not shape.objects and all(any(shape.has_field(key) for key in one.value) for one in found)


def _scalar(text: str, shape: Shape) -> Found:
    """The reply as one scalar. Nothing is picked out of a sentence: "not 42" does not say 42."""
    body = without_reasoning(text).strip()
    if not body:
        require_finished_reasoning(text)
        raise ParseError("The reply is empty.")
    body = _undecorated(body, shape)
    if body not in shape.text_choices and not body.startswith(("{", "[", "(")):
        try:
            value = lenient_json(body)
        except (CutOff, Malformed):
            if body.startswith('"') and body.count('"') == 1:
                raise ParseError(CUT_OFF) from None
        else:
            if isinstance(value, str) or not shape.takes_prose or (value is None and shape.nullable):
                return Found(value, ("read a bare value",))
    if not shape.has_scalars or (shape.free_text and not shape.takes_prose):
        raise ParseError(f"The reply holds no JSON answer: {brief(body)}")
    return Found(body, ("read plain text as the value",))


def _undecorated(body: str, shape: Shape) -> str:
    fence = _FENCE.search(body) if body.count("```") == 2 else None
    if fence and (fence[1].lower() == "json" or not shape.takes_prose):
        return fence[2].strip()
    if shape.takes_prose or body in shape.text_choices:
        return body
    label = _LABEL.match(body)
    return body[label.end() if label else 0 :].removesuffix(".").strip(" *`\n")
