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
_LABEL_KEYS = {"type", "name", "id", "model", "message", "note", "source"}
_CALL_KEYS = {"arguments", "parameters"}
_SCHEMA_KEYS = {"type", "title", "description", "required", "additionalProperties", "$schema", "$defs"}
_SCHEMA_KEYS |= {"enum", "format", "minimum", "maximum"}
_TYPE_KEYS = {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_TYPE_NAMES = ("object", "array", "string", "number", "integer", "boolean")
_BLANK_TEXT = re.compile(r"\.\.\.|…|<[\w |]{4,}>|str(?:ing)?(?: ?(?:\||or) ?null)?")
_TYPE_TEXT = re.compile(r"int(?:eger)?|float|number|bool(?:ean)?|object|array|\w++(?: ?\| ?\w++)++")
_SUCCESS = (("status", "ok"), ("status", "success"), ("success", True), ("error", None))
_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)


def is_template(value: Any) -> bool:
    """Such as `{"name": "...", "city": "<city>"}`."""
    parts = [part for part in value.values() if part is not None] if isinstance(value, dict) else ()
    return len(parts) > 1 and all(isinstance(part, str) and _BLANK_TEXT.fullmatch(part) for part in parts)


def _is_sketch(value: dict[str, Any]) -> bool:
    """Such as `{"size": "small|large", "count": 0}`. Unlike a template, that could be data."""
    texts = [part for part in value.values() if isinstance(part, str)]
    return bool(texts) and all(_BLANK_TEXT.fullmatch(text) or _TYPE_TEXT.fullmatch(text) for text in texts)


def is_stray(value: Any, answer: Any, shape: Shape, *, precedes: bool) -> bool:
    """Whether an invalid value is beside the point, and neither a correction of the answer nor its rival."""
    if not isinstance(value, dict):
        return False
    agreed = answer if isinstance(answer, dict) else {}
    news = [key for key, part in value.items() if agreed.get(key, ...) != part and (key, part) not in _SUCCESS]
    if not news or not precedes:
        return not news
    fields = sum(any(option.field_for(key) for option in shape.records) for key in value)
    return _is_sketch(value) or 0 < fields < len(value) / 2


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
        return bool(beside_schema(value, shape))
    if any(shares_keys(value, option) for option in shape.objects) or wrapper_key(value, shape, depth) is not None:
        return True
    return any(concerns(value, array.items, depth - 1) for array in shape.arrays)


def shares_keys(value: dict[str, Any], option: ObjectShape) -> bool:
    return not value or not option.fields or any(map(option.field_for, value))


def echoes_schema(value: dict[str, Any], shape: Shape) -> bool:
    if value.get("type") == "array" and isinstance(items := value.get("items"), dict) and not shape.objects:
        value = items
    described = value.get("properties", value)
    if not isinstance(described, dict) or not described or not all(map(_is_schema, described.values())):
        return False
    if described is value:
        named = [option for option in shape.objects if value.keys() <= option.fields.keys()]
        return bool(named) and not any(option.fields[key].objects for option in named for key in value)
    return any(
        described.keys() == option.fields.keys()
        or (described.keys() < option.fields.keys() and "properties" not in option.fields and not option.is_open)
        for option in shape.records
    )


def _is_schema(part: Any) -> bool:
    return isinstance(part, dict) and "value" not in part and not _TYPE_KEYS.isdisjoint(part)


def beside_schema(value: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """The data that was written into an echo of the schema, if no key could belong to either."""
    data = {key: part for key, part in value.items() if key != "properties" and key not in _SCHEMA_KEYS}
    fields = {key for key in value for option in shape.objects if option.field_for(key)}
    return data if "properties" in value and fields and fields <= data.keys() else {}


def wrapper_key(value: dict[str, Any], shape: Shape, depth: int = 6) -> str | None:
    """The key that holds the whole answer, if the object around it adds no data."""
    key = _only_content(value)
    if key is None or fold_key(key) in _NOT_ANSWER_KEYS:
        return None
    inner, named_as_answer = value[key], fold_key(key) in _ANSWER_KEYS
    fields = [option.fields[name] for option in shape.objects if (name := option.field_for(key))]
    if fields and not _outgrows(inner, key, fields):
        return None
    if maps := [option for option in shape.objects if not option.fields]:
        is_wrapper = named_as_answer and isinstance(inner, dict) and _LABEL_KEYS.isdisjoint(value)
        return key if is_wrapper and not any(option.others.objects for option in maps) else None
    if any(_would_be_lost(other, value, key) for option in shape.objects for other in value if option.field_for(other)):
        return None
    if isinstance(inner, dict | list) or not shape.has_scalars:
        return key if (inner != {} or named_as_answer) and concerns(inner, shape, depth - 1) else None
    return key if named_as_answer else None


def _outgrows(inner: Any, key: str, fields: list[Shape]) -> bool:
    """Whether what stands under a field's name cannot be that field, and may be the whole answer."""
    if not inner or not isinstance(inner, dict):
        return False
    options = [option for field in fields for option in field.objects]
    if not options:
        return key in inner or fold_key(key) in _ANSWER_KEYS
    return isinstance(inner.get(key), dict) and not any((o.fields.get(key) or o.others).objects for o in options)


def _would_be_lost(field: str, wrapper: dict[str, Any], key: str) -> bool:
    """Whether a key that names a field is that field, and not the title of a schema or the name of a call."""
    if field == key or (field == "type" and wrapper[field] == "object"):
        return False
    inner = wrapper[key]
    is_label = key == "properties" or key in _CALL_KEYS or (field, wrapper[field]) in _SUCCESS
    is_whole = isinstance(inner, dict) and field in inner
    return not (is_label and (is_whole or "required" in wrapper))


def _only_content(value: dict[str, Any]) -> str | None:
    keys = [key for key, part in value.items() if not is_remark(key) and (key, part) not in _SUCCESS]
    if value.get("type") in _TYPE_NAMES or isinstance(value.get("properties"), dict):
        keys = [key for key in keys if key not in _SCHEMA_KEYS]
    if any(_holds_objects(value[key]) for key in keys) or not _CALL_KEYS.isdisjoint(keys):
        keys = [key for key in keys if key not in _LABEL_KEYS or isinstance(value[key], dict | list)]
    if len(keys) == 2 and (lengths := [len(value[key]) for key in keys if type(value[key]) is list]):
        keys = [key for key in keys if key not in ("count", "total") or value[key] not in lengths]
    return keys[0] if len(keys) == 1 else None


def _holds_objects(part: Any) -> bool:
    """The keys of an object can show that it is the answer. Beside a list of words, a label may be what matters."""
    return bool(part) and isinstance(part[0] if isinstance(part, list) else part, dict)


def embedded_json(text: str) -> Any:
    """The object or list that makes up the whole string, or else the string."""
    body = _FENCE.sub("", text.strip()).strip()
    if body.lstrip('"\\').startswith(("{", "[")):
        reader = Reader(body)
        with suppress(CutOff, Malformed, ParseError):
            value = reader.value()
            if reader.position == len(body):
                return embedded_json(value) if isinstance(value, str) else value
    return text
