"""An output type from a file or an import path, and YAML values as JSON: a schema, or an example's result."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from codeagent.config.document import Document, Unquoted, read_text
from codeagent.config.imports import load_object
from codeagent.core.errors import ConfigurationError

_FLAGS = {spelling: flag for flag in (True, False) for spelling in (str(flag), str(flag).lower(), str(flag).upper())}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


def load_schema(reference: str, folder: Path = Path()) -> Any:
    """A JSON Schema from a JSON or YAML file, or the type that `module:Type` or `file.py:Type` names."""
    path = folder / reference
    if os.path.exists(path) and path.suffix != ".py":
        schema = _yaml_in(path) if path.suffix.lower() in (".yaml", ".yml") else _json_in(path)
        if not isinstance(schema, dict):
            raise ConfigurationError(f'{path} is not a JSON Schema, which is an object such as {{"type": "number"}}.')
        return schema
    if ":" not in reference:
        raise ConfigurationError(f"{reference} is neither a JSON Schema file that exists nor of the form module:Type.")
    return load_object(reference, folder)


def _json_in(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The schema {path} cannot be read: {error}") from error


def _yaml_in(path: Path) -> Any:
    document = Document(path)
    with document.at():
        schema = as_schema(document.data) if isinstance(document.data, dict) else None
    document.check()
    return schema


def as_json(value: Any) -> Any:
    """An unquoted value is a number or a flag only if JSON would read it so: `no`, `012` and dates stay text."""
    match value:
        case dict():
            return {key: as_json(item) for key, item in value.items()}
        case list():
            return [as_json(item) for item in value]
        case Unquoted():
            return json.loads(value) if _NUMBER.fullmatch(value) else _FLAGS.get(value, str(value))
    return value


def as_schema(value: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = as_json(value)
    _check_choices(value)
    return schema


def _check_choices(value: Any) -> None:
    """Refuse an `enum`, `const` or `default` that reading would change, as 1.10 becomes 1.1. No later check would."""
    if isinstance(value, dict):
        choices = value["enum"] if isinstance(value.get("enum"), list) else []
        for written in [*choices, value.get("const"), value.get("default")]:
            if not isinstance(written, Unquoted) or isinstance(read := as_json(written), str):
                continue
            is_typed = value.get("type") in ("number", "integer", "boolean")
            if value.get("type") == "string" or not (is_typed or json.dumps(read) == written):
                raise ConfigurationError(
                    f'{written} would be read as {json.dumps(read)}, which is not text. For text, write "{written}".'
                )
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _check_choices(item)
