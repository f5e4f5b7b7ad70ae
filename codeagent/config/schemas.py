"""An output type, given as a file or an import path."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from codeagent.config.data import as_schema
from codeagent.config.document import Document, read_text
from codeagent.config.imports import load_object
from codeagent.core.errors import ConfigurationError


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
