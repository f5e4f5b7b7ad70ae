"""An output type rebuilt from a script's record, where the user's classes are not at hand."""

from __future__ import annotations

import operator
from contextlib import suppress
from datetime import date, datetime
from functools import reduce
from types import NoneType
from typing import Any, NotRequired

from typing_extensions import TypedDict

from codeagent.core.errors import ConfigurationError
from codeagent.typed.convert import code_output_type
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.type_names import type_named

_SCALARS = {"number": float, "integer": int, "string": str, "boolean": bool, "null": NoneType}
_FORMATS = {"date": date, "date-time": datetime}


def recorded_type(name: str | None, schema: dict[str, Any]) -> OutputType[Any]:
    """`name` is that of the Python type, or None if the schema was given as such."""
    if name is None:
        return output_type(schema)
    with suppress(ConfigurationError):
        if (plain := code_output_type(type_named(name))).json_schema == schema:
            return plain
    return _StandIn(name, schema)


class _StandIn(OutputType[Any]):
    """Shapes frames and dates as the classes did, and gives plain data that has passed their schema."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self._schema = output_type(schema)
        self.name, self.json_schema, self.normal_schema = name, schema, self._schema.normal_schema
        self.annotation = _annotation(schema, schema.get("$defs", {}))
        self._shaped = output_type(self.annotation)

    def validate(self, value: object) -> Any:
        return self._schema.validate(self._shaped.dump(self._shaped.validate(value)))

    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> Any:
        return self._schema.validate_json(text, every_key=every_key)

    def dump(self, value: Any) -> Any:
        return self._schema.dump(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _StandIn, (self.name, self.json_schema)


def _annotation(schema: Any, definitions: dict[str, Any]) -> Any:
    match schema:
        case {"$ref": str(reference)}:
            name = reference.rpartition("/")[2]
            others = {other: each for other, each in definitions.items() if other != name}  # Ends any recursion.
            return _annotation(definitions.get(name), others)
        case {"anyOf": [_, *_] as options}:
            return reduce(operator.or_, (_annotation(option, definitions) for option in options))
        case {"properties": dict(properties)} if schema.get("additionalProperties") is not True:
            fields = {name: _annotation(each, definitions) for name, each in properties.items()}
            optional = {name: NotRequired[fields[name]] for name in fields.keys() - set(schema.get("required", ()))}
            return TypedDict("Record", fields | optional)  # type: ignore[operator]
        case {"type": "object"}:
            return dict[str, _annotation(schema.get("additionalProperties"), definitions)]  # type: ignore[misc]
        case {"prefixItems": list(items)}:
            return tuple[*(_annotation(item, definitions) for item in items)]  # type: ignore[misc]
        case {"type": "array"}:
            return list[_annotation(schema.get("items"), definitions)]  # type: ignore[misc]
        case {"type": str(kind)}:
            return _FORMATS.get(schema.get("format")) or _SCALARS.get(kind, Any)
    return Any
