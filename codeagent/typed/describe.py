"""A JSON Schema in few words."""

import json
from typing import Any


def describe_schema(schema: dict[str, Any]) -> str:
    return json.dumps(schema)
