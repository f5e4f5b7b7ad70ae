"""YAML values that the format gives no type: a JSON Schema, or an example's result."""

from __future__ import annotations

import json
import re
from typing import Any

from codeagent.config.document import Bare
from codeagent.core.errors import ConfigurationError

_FLAGS = {spelling: flag for flag in (True, False) for spelling in (str(flag), str(flag).lower(), str(flag).upper())}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


def as_json(value: Any) -> Any:
    """Without quotes, only what JSON would take for a number or a flag is one: `no`, `012` and dates are text."""
    match value:
        case dict():
            return {key: as_json(item) for key, item in value.items()}
        case list():
            return [as_json(item) for item in value]
        case Bare():
            return json.loads(value) if _NUMBER.fullmatch(value) else _FLAGS.get(value, str(value))
    return value


def as_schema(value: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = as_json(value)
    _check_choices(value)
    return schema


def _check_choices(value: Any) -> None:
    """A schema's validator accepts any value as a choice, so nothing else would notice that 1.10 became 1.1."""
    if isinstance(value, dict):
        choices = value["enum"] if isinstance(value.get("enum"), list) else []
        for written in [*choices, value.get("const"), value.get("default")]:
            if not isinstance(written, Bare) or isinstance(read := as_json(written), str):
                continue
            is_typed = value.get("type") in ("number", "integer", "boolean")
            if value.get("type") == "string" or not (is_typed or json.dumps(read) == written):
                raise ConfigurationError(
                    f'{written} would be read as {json.dumps(read)}, which is not text. For text, write "{written}".'
                )
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _check_choices(item)
