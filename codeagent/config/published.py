"""The JSON Schemas for editors. `python -m codeagent.config.published FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from codeagent.config.building import ProjectFile
from codeagent.config.kinds import AnyAgentFile
from codeagent.typed.python_schema import UntitledSchema


class _WithShorthands(UntitledSchema):
    """Allows the shorthand of a section that has one."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        whole = super().model_schema(schema)
        key = getattr(schema["cls"], "shorthand", None)
        return {"anyOf": [whole["properties"][key], whole]} if key else whole


def json_schemas() -> dict[str, dict[str, Any]]:
    formats: dict[str, Any] = {"agent.json": AnyAgentFile, "project.json": ProjectFile}
    return {
        name: {
            "$schema": _WithShorthands.schema_dialect,
            **TypeAdapter(model).json_schema(schema_generator=_WithShorthands),
        }
        for name, model in formats.items()
    }


if __name__ == "__main__":
    for file_name, json_schema in json_schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(json_schema, indent=1) + "\n", encoding="utf-8")
