"""The file of a compiled method. The host reads it as text and never runs it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Attached, Example, Method, as_data
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.data.saving import write_file
from codeagent.documents.document import Document

FORMAT = 1
_HEADER = """\
# codeagent compiled method, format {format}
# key: {key}
# A model wrote this. It runs only in a sandbox, and is checked against the examples each time it is loaded.

"""
_FIELDS = re.compile(r"# codeagent compiled method, format (\d{1,9})\n# key: (\w+)\n(?:#.*\n\n)?")
_UNORDERED = ("enum", "anyOf", "required")
_SIMPLE = (str, int, float, NoneType)  # Other defaults count through the examples, whose arguments include them.


def key_of(interface: Interface, method: Method, examples: Sequence[Example], prompt: str) -> str:
    """A hash of all that the code was written from. Saved files hold it, so the way it is made must not change."""
    parameters = method.signature.parameters.values()
    written_from = {
        "words": [" ".join(text.split()) for text in (prompt, interface.doc, method.doc)],
        "signature": method.name + method.outline,
        "defaults": {each.name: each.default for each in parameters if isinstance(each.default, _SIMPLE)},
        "types": [_canonical(each.json_schema) for each in (*method.parameter_types.values(), method.output)],
        "examples": sorted(data_hash([each.arguments, each.result]) for each in examples),
    }
    return data_hash(written_from)


def read_code(path: Path, key: str) -> str | None:
    """The code below the header, or None if there is no such file. Raises if the file is stale or damaged."""
    redo = "Delete it to have the code written anew."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"{path} cannot be read: {error}") from None
    header = _FIELDS.match(text)
    if not header:
        raise ConfigurationError(f"{path} does not begin with the header of a compiled method. {redo}")
    if int(header[1]) != FORMAT:
        raise ConfigurationError(f"{path} has format {header[1]}, and this codeagent reads {FORMAT}. Upgrade it.")
    if header[2] != key:
        raise ConfigurationError(
            f"{path} is stale: the signature, a type, a docstring, the prompt or the examples have changed. {redo}"
        )
    return text[header.end() :]


def write_code(path: Path, key: str, code: str) -> None:
    try:
        write_file(path, f"{_HEADER.format(format=FORMAT, key=key)}{code.rstrip()}\n".encode(), overwrite=True)
    except InputError as error:
        raise ConfigurationError(f"{error.message} The code was:\n{code}") from None


def data_hash(value: Any) -> str:
    """A hash of the value as data, its images and hidden fields included."""
    files: list[Attached] = []
    hashed = hashlib.sha256(json.dumps(as_data(value, files), sort_keys=True).encode())
    for file in (each.source if isinstance(each, Document) else each for each in files):
        hashed.update(bytes(file) if isinstance(file, bytes | Path) else file.tobytes())
    return hashed.hexdigest()


def _canonical(schema: Any) -> Any:
    """The schema less what varies between processes and Pythons: the order of unions and sets, and indentation."""
    if isinstance(schema, list):
        return [_canonical(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: _canonical(each) for name, each in schema.items()}
    for name in (*_UNORDERED, "default") if schema.get("uniqueItems") else _UNORDERED:
        if isinstance(schema.get(name), list):
            schema[name].sort(key=lambda each: json.dumps(each, sort_keys=True))
    if isinstance(schema.get("description"), str):
        schema["description"] = " ".join(schema["description"].split())
    return schema
