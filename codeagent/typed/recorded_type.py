"""An output type rebuilt from a script's record, without the user's classes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from codeagent.core.errors import ConfigurationError
from codeagent.typed.convert import code_output_type
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.type_names import annotation_of, type_named


def recorded_type(name: str | None, schema: dict[str, Any]) -> OutputType[Any]:
    """`name` is that of the Python type, or None if the schema was given as such."""
    if name is None:
        return output_type(schema)
    with suppress(ConfigurationError):
        if (plain := code_output_type(type_named(name))).json_schema == schema:
            return plain
    return _RebuiltType(name, schema)


class _RebuiltType(OutputType[Any]):
    """Converts tables and dates as the original type did, and gives plain data that is valid under its schema."""

    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self._schema = output_type(schema)
        self.name, self.json_schema, self.normal_schema = name, schema, self._schema.normal_schema
        self.annotation = annotation_of(schema, schema.get("$defs", {}))
        self._shaped = output_type(self.annotation)

    def validate(self, value: object) -> Any:
        return self._schema.validate(self._shaped.dump(self._shaped.validate(value)))

    def validate_json(self, text: str | bytes, *, every_key: bool = False) -> Any:
        return self._schema.validate_json(text, every_key=every_key)

    def dump(self, value: Any) -> Any:
        return self._schema.dump(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RebuiltType, (self.name, self.json_schema)
