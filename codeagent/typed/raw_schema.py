"""An output type given as a JSON Schema. Importing this module imports jsonschema, which is slow."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker, ValidationError
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from pydantic_core import from_json
from referencing import Registry

from codeagent.core.errors import ConfigurationError
from codeagent.core.text import clip
from codeagent.typed.normalize import normalize
from codeagent.typed.output import OutputType
from codeagent.typed.problems import Problem, brief, located, mismatch

_FORMATS = FormatChecker(())
_FORMATS.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)
_EMAIL = re.compile(r'([\w!#$%&\'*+/=?^`{|}~-]+(\.[\w!#$%&\'*+/=?^`{|}~-]+)*|"[^"]+")@([\w-]+(\.[\w-]+)*|\[[\w:.]+\])')
_DURATION = re.compile(r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)")
_TYPE_WORDS = ("string", "str", "integer", "int", "number", "float", "boolean", "bool")


@_FORMATS.checks("email")
def _is_email(value: object) -> bool:
    # jsonschema's own check only looks for an "@".
    return not isinstance(value, str) or _EMAIL.fullmatch(value) is not None


@_FORMATS.checks("duration")
def _is_duration(value: object) -> bool:
    return not isinstance(value, str) or _DURATION.fullmatch(value) is not None


def _names_a_type(value: object) -> bool:
    return (value.get("type") if isinstance(value, dict) else value) in _TYPE_WORDS


class SchemaType(OutputType[Any]):
    def __init__(self, schema: dict[str, Any]) -> None:
        self.annotation = None
        self.json_schema = schema
        draft = _draft_of(schema)
        self.normal_schema = normalize(schema, draft)
        if not self.normal_schema and any(map(_names_a_type, schema.values())):
            raise ConfigurationError(
                f"{brief(schema)} has no JSON Schema keyword, so it would accept anything. "
                'Write fields as {"type": "object", "properties": {"name": {"type": "string"}}}.'
            )
        # An empty registry: without one, jsonschema downloads whatever a `$ref` names.
        self._validator = draft(schema, format_checker=_FORMATS, registry=Registry())
        self.name = schema.get("title") or "answer"

    def validate(self, value: object) -> Any:
        try:
            if not self._validator.is_valid(value):
                raise mismatch(self.name, self._problems(value))
        except RecursionError:
            raise mismatch(self.name, [Problem((), "Input is nested too deeply to be checked")]) from None
        return value

    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> Any:
        try:
            value = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise mismatch(self.name, [Problem((), f"Invalid JSON: {error}")]) from None
        return self.validate(value)

    def dump(self, value: Any) -> Any:
        return json.loads(json.dumps(value))

    def _problems(self, value: object) -> Iterator[Problem]:
        for error in self._validator.iter_errors(value):
            cause: ValidationError = best_match([error])
            yield Problem(tuple(cause.absolute_path), cause.message)


def _draft_of(schema: dict[str, Any]) -> Any:
    """The validator class of the draft that the schema names, or else of the newest one that it fits."""
    named = validator_for(schema, default=None) if isinstance(schema.get("$schema"), str) else None  # type: ignore[arg-type]
    faults = []
    for draft in [named] if named else [Draft202012Validator, Draft7Validator, Draft4Validator]:
        try:
            draft.check_schema(schema)
        except SchemaError as fault:
            faults.append(fault)
        else:
            return draft
    raise ConfigurationError(
        f"This is not a valid JSON Schema: {located(tuple(faults[0].absolute_path), clip(faults[0].message, 300))}"
    )
