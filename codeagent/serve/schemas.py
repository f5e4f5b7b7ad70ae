"""JSON Schemas for the OpenAPI document."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, WithJsonSchema
from pydantic_core import core_schema

from codeagent.core.errors import ConfigurationError
from codeagent.typed.output import OutputType
from codeagent.typed.python_schema import ModelSchema

DEEPEST_REFERENCE = 6


def request_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Raises `ConfigurationError` for a field that a client cannot or must not fill."""
    schema = model.model_json_schema(schema_generator=_JsonOnly)
    if re.search(r'"format": "(file-|directory-)?path"', json.dumps(schema)):
        raise ConfigurationError("it takes a path, which would let a client name a file on the server")
    return _self_contained(schema)


def documented(output: OutputType[Any]) -> Any:
    """An annotation from which FastAPI derives the schema of `output` as it is sent."""
    if output.annotation is None:
        return Annotated[Any, WithJsonSchema(_self_contained(output.normal_schema))]
    return output.annotation


def has_json_form(output: OutputType[Any]) -> bool:
    """False for a type that holds a table, an array or an image."""
    try:
        if output.annotation is not None:
            TypeAdapter(output.annotation).json_schema(schema_generator=_JsonOnly, mode="serialization")
    except (ConfigurationError, PydanticUserError):
        return False
    return True


class _JsonOnly(ModelSchema):
    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> dict[str, Any]:
        raise ConfigurationError(f"JSON cannot hold its {schema['cls'].__name__}; use bytes or plain data")


def _self_contained(schema: Mapping[str, Any]) -> dict[str, Any]:
    """With its references written out, since `#/$defs` means nothing within OpenAPI. Recursion ends in "anything"."""
    definitions = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}

    def written_out(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [written_out(each, within) for each in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        dropped = {"$ref" if isinstance(reference, str) else "", "discriminator" if "oneOf" in node else ""} - {""}
        rest = {key: written_out(each, within) for key, each in node.items() if key not in dropped}
        if not isinstance(reference, str) or reference in within or len(within) == DEEPEST_REFERENCE:
            return rest
        target = written_out(definitions.get(reference, {}), (*within, reference))
        return (
            target | rest
            if isinstance(target, dict) and not target.keys() & rest.keys()
            else rest | {"allOf": [target]}
        )

    root = {key: each for key, each in schema.items() if key not in ("$defs", "$schema", "$id")}
    whole: dict[str, Any] = written_out(root, ())
    return whole
