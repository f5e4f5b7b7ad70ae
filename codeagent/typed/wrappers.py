"""Tells a value that is meant as the answer from its wrapping, from an echo of the schema and from other JSON."""

import re
from contextlib import suppress
from typing import Any

from codeagent.core.errors import ParseError
from codeagent.typed.lenient import Reader
from codeagent.typed.quoting import CutOff, Malformed
from codeagent.typed.shape import ObjectShape, Shape, fold_key

_ANSWER_KEYS = {"answer", "finalanswer", "result", "value", "output", "response", "data"}
_NOT_ANSWER_KEYS = {"error", "errors", "warning", "warnings", "detail", "example", "examples", "input", "schema"}
_REMARK_KEYS = {"reasoning", "explanation", "rationale", "thought", "thoughts", "confidence", "comment", "$schema"}
_SCHEMA_KEYS = {"type", "title", "description", "required", "additionalProperties", "$schema", "$defs"}
_TYPE_KEYS = {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_PLACEHOLDER = re.compile(r"\.\.\.|…|<[\w |]+>|string")
_SUCCESS = (("status", "ok"), ("status", "success"), ("success", True), ("error", None))


def is_template(value: Any) -> bool:
    """Such as `{"name": "...", "city": "<city>"}`."""
    parts = value.values() if isinstance(value, dict) else ()
    return len(parts) > 1 and all(isinstance(part, str) and _PLACEHOLDER.fullmatch(part) for part in parts)


def is_remark(key: str) -> bool:
    return fold_key(key) in _REMARK_KEYS


def concerns(value: Any, shape: Shape, depth: int = 6) -> bool:
    """Whether the value is an attempt at the shape, valid or not. `depth` bounds the search."""
    if depth == 0:
        return False
    if isinstance(value, str) and not shape.has_scalars:
        value = embedded_json(value)
    if isinstance(value, list):
        inner = [place for array in shape.arrays for place in array.leading[:1] or [array.items]]
        if not value:
            return bool(inner)
        return any(concerns(item, place, depth - 1) for item in value[:3] for place in inner or [shape])
    if not isinstance(value, dict):
        return type(value) in shape.plain_types or (shape.has_scalars and not (shape.free_text and value is not None))
    if echoes_schema(value, shape):
        return False
    if any(shares_keys(value, option) for option in shape.objects) or wrapper_key(value, shape, depth) is not None:
        return True
    return any(concerns(value, array.items, depth - 1) for array in shape.arrays)


def shares_keys(value: dict[str, Any], option: ObjectShape) -> bool:
    return not value or not option.fields or any(map(option.field_for, value))


def echoes_schema(value: dict[str, Any], shape: Shape) -> bool:
    described = value.get("properties")
    return (
        isinstance(described, dict)
        and bool(described)
        and all(isinstance(part, dict) and not _TYPE_KEYS.isdisjoint(part) for part in described.values())
        and any(described.keys() == option.fields.keys() for option in shape.objects)
    )


def wrapper_key(value: dict[str, Any], shape: Shape, depth: int = 6) -> str | None:
    """The key that holds the whole answer, if the object around it adds no data."""
    key = _only_content(value)
    if key is None or fold_key(key) in _NOT_ANSWER_KEYS:
        return None
    inner, named_as_answer = value[key], fold_key(key) in _ANSWER_KEYS
    fields = [option.fields[name] for option in shape.objects if (name := option.field_for(key))]
    if fields and not (named_as_answer and inner and isinstance(inner, dict) and not any(f.objects for f in fields)):
        return None
    if maps := [option for option in shape.objects if not option.fields]:
        return key if named_as_answer and isinstance(inner, dict) and not any(m.others.objects for m in maps) else None
    # Beside "properties" the other keys are the schema's. Elsewhere they may be fields.
    if key != "properties" and any(
        option.field_for(other) for other in value if other != key for option in shape.objects
    ):
        return None
    if isinstance(inner, dict | list) or not shape.has_scalars:
        return key if (inner != {} or named_as_answer) and concerns(inner, shape, depth - 1) else None
    return key if named_as_answer else None


def _only_content(value: dict[str, Any]) -> str | None:
    keys = [key for key, part in value.items() if not is_remark(key) and (key, part) not in _SUCCESS]
    if value.get("type") in ("object", "array") or _has_whole_properties(value):
        keys = [key for key in keys if key not in _SCHEMA_KEYS]
    elif len(keys) == 2 and "name" in keys and ("arguments" in keys or "parameters" in keys):
        keys.remove("name")
    elif len(keys) == 2 and (lengths := [len(value[key]) for key in keys if type(value[key]) is list]):
        keys = [key for key in keys if key not in ("count", "total") or value[key] not in lengths]
    return keys[0] if len(keys) == 1 else None


def _has_whole_properties(value: dict[str, Any]) -> bool:
    """Whether a title or a description beside "properties" is the schema's, and not a field that would be lost."""
    inner = value.get("properties")
    return isinstance(inner, dict) and (
        "required" in value or all(key in inner for key in value if key != "properties")
    )


def embedded_json(text: str) -> Any:
    """The object or list that makes up the whole string, or else the string."""
    body = text.strip()
    if body.lstrip('"\\').startswith(("{", "[")):
        reader = Reader(body)
        with suppress(CutOff, Malformed, ParseError):
            value = reader.value()
            if reader.position == len(body):
                return embedded_json(value) if isinstance(value, str) else value
    return text
