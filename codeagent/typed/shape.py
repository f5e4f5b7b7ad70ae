"""The shapes of JSON that a schema allows, and whether a value is an attempt at one, a wrapper or a schema's echo.

Shapes only guide repairs. Validation is left to pydantic or jsonschema.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from codeagent.core.errors import ParseError
from codeagent.typed.lenient import CutOff, Malformed, lenient_json

Schema = dict[str, Any]

# Keywords that `RepairSchema` adds: a field's other names, a mark on what a user's validator sees first, the
# function that validates the keys of a dict if they are not plain text, and that of a union with such a dict in it.
SYNONYMS = "x-synonyms"
PREPROCESSED = "x-preprocessed"
READ_KEYS = "x-read-keys"
READ_UNION = "x-read-union"

_DATA_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_DATE_FORMATS = ("date", "date-time")
_NOT_FREE_TEXT = (*_DATE_FORMATS, "time", "duration", "uuid")
_KEY_NOISE = re.compile(r"[\s_\\:-]+")
_MAX_ALTERNATIVES = 256
_UNSAID: tuple[Any, ...] = (None, True, False, {})

_ANSWER_KEYS = {"answer", "finalanswer", "result", "value", "output", "response", "data"}
_NOT_ANSWER_KEYS = {"error", "errors", "warning", "warnings", "detail", "example", "examples", "input", "schema"}
_REMARK_KEYS = {"reasoning", "explanation", "rationale", "thought", "thoughts", "confidence", "comment", "$schema"}
_LABEL_KEYS = {"type", "name", "id", "model", "message", "note", "source"}
_CALL_KEYS = {"arguments", "parameters"}
_SCHEMA_KEYS = {"type", "title", "description", "required", "additionalProperties", "$schema", "$defs"}
_SCHEMA_KEYS |= {"enum", "format", "minimum", "maximum"}
_TYPE_KEYS = {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_BLANK_TEXT = re.compile(r"\.\.\.|…|<[\w |]{4,}>|str(?:ing)?(?: ?(?:\||or) ?null)?")
_TYPE_TEXT = re.compile(r"int(?:eger)?|float|number|bool(?:ean)?|object|array|\w++(?: ?\| ?\w++)++")
_SUCCESS = (("status", "ok"), ("status", "success"), ("success", True), ("error", None))
_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)


def fold_key(key: str) -> str:
    """One spelling for unit_price, unitPrice and "Unit Price"."""
    return _KEY_NOISE.sub("", key).casefold()


def definition_name(reference: str) -> str:
    return reference.removeprefix("#/$defs/")


class Shapes:
    """The shapes of one schema, whose references all point into its `$defs`. Each is built when first needed."""

    def __init__(self, schema: Schema) -> None:
        self._definitions = schema.get("$defs", {})
        self._named: dict[str, Shape] = {}
        self.root = self.of(schema)

    def of(self, schema: Schema | bool) -> Shape:
        if not isinstance(schema, dict) or "$ref" not in schema or PREPROCESSED in schema:
            return Shape(self._alternatives(schema), self)
        if schema["$ref"] not in self._named:
            self._named[schema["$ref"]] = Shape(self._alternatives(schema), self)
        return self._named[schema["$ref"]]

    def _alternatives(self, schema: Schema | bool) -> list[Schema]:
        """The schema as a list of plain schemas, with no reference or combinator at their top."""
        if not isinstance(schema, dict):
            return [{}] if schema else []
        plain = [schema]
        for options in self._conjuncts(schema):
            plain = [_merge(base, option) for base in plain for option in options][:_MAX_ALTERNATIVES]
        return plain

    def _conjuncts(self, schema: Schema) -> Iterator[list[Schema]]:
        if "$ref" in schema:
            yield self._alternatives(self._definitions[definition_name(schema["$ref"])])
        yield from map(self._alternatives, schema.get("allOf", ()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield [plain for option in schema[keyword] for plain in self._alternatives(option)]


def _merge(base: Schema, other: Schema) -> Schema:
    merged = base | other
    if "properties" in base and "properties" in other:
        merged["properties"] = base["properties"] | other["properties"]
    merged["required"] = [*base.get("required", ()), *other.get("required", ())]
    return merged


class Shape:
    """All the alternatives of one place in a schema, sorted by the kind of JSON value that they take."""

    def __init__(self, alternatives: list[Schema], shapes: Shapes) -> None:
        self.types: set[str] = set()
        self.choices: list[Any] = []
        self.formats: set[str] = set()
        self.objects: list[ObjectShape] = []
        self.arrays: list[ArrayShape] = []
        self.free_text = False
        self.preprocessed = any(PREPROCESSED in schema for schema in alternatives)
        for schema in alternatives:
            self._add(schema, shapes)
        self.nullable = "null" in self.types or None in self.choices
        self.has_dates = not self.formats.isdisjoint(_DATE_FORMATS)
        self.has_scalars = bool(self.choices or self.types - {"object", "array"})
        self.takes_prose = self.free_text and not (self.objects or self.arrays)
        self.text_choices = {choice for choice in self.choices if isinstance(choice, str)}
        taken = {
            str: self.free_text,
            int: "integer" in self.types,
            bool: "boolean" in self.types,
            type(None): self.nullable,
        }
        self.plain_types: set[type] = {kind for kind, is_taken in taken.items() if is_taken}

    @cached_property
    def records(self) -> list[ObjectShape]:
        """The objects that this shape allows, alone or in a list."""
        return [*self.objects, *(option for array in self.arrays for option in array.items.objects)]

    def has_field(self, key: str) -> bool:
        return any(option.field_for(key) for option in self.records)

    def is_named_in(self, text: str) -> bool:
        """Whether the text may be about this shape: it names one of its fields, or the shape has none to name."""
        names = [fold_key(name) for option in self.records for name in option.fields]
        folded = fold_key(text)
        return not names or any(name in folded for name in [*names, "answer"])

    def _add(self, schema: Schema, shapes: Shapes) -> None:
        choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
        self.choices += choices
        if choices:
            return
        declared = schema.get("type") or (["object"] if "properties" in schema else (*_DATA_TYPES, "null"))
        types = [declared] if isinstance(declared, str) else declared
        self.types.update(types)
        self.formats.add(schema.get("format", ""))
        self.free_text |= "string" in types and schema.get("format") not in _NOT_FREE_TEXT
        if "object" in types:
            self.objects.append(ObjectShape(schema, shapes))
        if "array" in types:
            self.arrays.append(ArrayShape(schema, shapes))


class ObjectShape:
    def __init__(self, schema: Schema, shapes: Shapes) -> None:
        self._schema = schema
        self._shapes = shapes
        self.required = frozenset(schema.get("required", ()))
        self.title = str(schema.get("title", ""))
        self.describes_other_keys = "patternProperties" in schema or schema.get("additionalProperties") not in _UNSAID
        self.preprocessed, self.preprocessed_by_user = PREPROCESSED in schema, schema.get(PREPROCESSED, False)
        self.read_keys, self.read_union = schema.get(READ_KEYS), schema.get(READ_UNION)
        self.is_closed = schema.get("additionalProperties") is False
        self.is_open = not self.is_closed and (
            "additionalProperties" in schema or "patternProperties" in schema or "properties" not in schema
        )

    @cached_property
    def fields(self) -> dict[str, Shape]:
        return {name: self._shapes.of(schema) for name, schema in self._schema.get("properties", {}).items()}

    @cached_property
    def others(self) -> Shape:
        """The shape of the values under keys that are not fields."""
        patterns = list(self._schema.get("patternProperties", {}).values())
        return self._shapes.of({"anyOf": [*patterns, self._schema.get("additionalProperties", not patterns)]})

    def field_for(self, key: str) -> str | None:
        return key if key in self.fields else self._spellings.get(fold_key(key))

    @cached_property
    def _spellings(self) -> dict[str, str | None]:
        spellings: dict[str, str | None] = {}
        for name in self.fields:
            for folded in map(fold_key, [name, *self._schema.get(SYNONYMS, {}).get(name, ())]):
                spellings[folded] = name if spellings.get(folded, name) == name else None
        return spellings


class ArrayShape:
    def __init__(self, schema: Schema, shapes: Shapes) -> None:
        self._schema = schema
        self._shapes = shapes

    @cached_property
    def leading(self) -> list[Shape]:
        """The shapes of a tuple's places."""
        return [self._shapes.of(schema) for schema in self._schema.get("prefixItems", ())]

    @cached_property
    def items(self) -> Shape:
        return self._shapes.of(self._schema.get("items", True))


def is_template(value: Any) -> bool:
    """Whether the value holds only placeholders, as `{"name": "...", "city": "<city>"}` does."""
    parts = [part for part in value.values() if part is not None] if isinstance(value, dict) else ()
    return len(parts) > 1 and all(isinstance(part, str) and _BLANK_TEXT.fullmatch(part) for part in parts)


def _holds_only_type_names(value: dict[str, Any]) -> bool:
    """Whether all its text looks like types, as in `{"size": "small|large", "count": 0}`. That could still be data."""
    texts = [part for part in value.values() if isinstance(part, str)]
    return bool(texts) and all(_BLANK_TEXT.fullmatch(text) or _TYPE_TEXT.fullmatch(text) for text in texts)


def is_irrelevant(value: Any, answer: Any, shape: Shape, *, precedes: bool) -> bool:
    """Whether an invalid value can be ignored, being neither a correction of `answer` nor another answer."""
    if not isinstance(value, dict):
        return False
    agreed = answer if isinstance(answer, dict) else {}
    new_keys = [key for key, part in value.items() if agreed.get(key, ...) != part and (key, part) not in _SUCCESS]
    if not new_keys or not precedes:
        return not new_keys
    fields = sum(map(shape.has_field, value))
    return _holds_only_type_names(value) or 0 < fields < len(value) / 2


def is_remark(key: str) -> bool:
    """Whether the key is one under which models comment on their answer."""
    return fold_key(key) in _REMARK_KEYS


def is_attempt_at(value: Any, shape: Shape, depth: int = 6) -> bool:
    """Whether the value is an attempt at the shape, valid or not. `depth` bounds the search."""
    if depth == 0:
        return False
    if isinstance(value, str) and not shape.has_scalars:
        value = embedded_json(value)
    if isinstance(value, list):
        inner = [place for array in shape.arrays for place in array.leading[:1] or [array.items]]
        if not value:
            return bool(inner)
        return any(is_attempt_at(item, place, depth - 1) for item in value[:3] for place in inner or [shape])
    if not isinstance(value, dict):
        return type(value) in shape.plain_types or (shape.has_scalars and not (shape.free_text and value is not None))
    if echoes_schema(value, shape):
        return bool(data_in_schema_echo(value, shape))
    if any(shares_keys(value, option) for option in shape.objects) or wrapper_key(value, shape, depth) is not None:
        return True
    return any(is_attempt_at(value, array.items, depth - 1) for array in shape.arrays)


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


def data_in_schema_echo(value: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """The data that was written into an echo of the schema, if no key could belong to either."""
    data = {key: part for key, part in value.items() if key != "properties" and key not in _SCHEMA_KEYS}
    fields = {key for key in value for option in shape.objects if option.field_for(key)}
    return data if "properties" in value and fields and fields <= data.keys() else {}


def wrapper_key(value: dict[str, Any], shape: Shape, depth: int = 6) -> str | None:
    """The key that holds the whole answer, if the object around it adds no data."""
    key = _only_data_key(value)
    if key is None or fold_key(key) in _NOT_ANSWER_KEYS:
        return None
    inner, named_as_answer = value[key], fold_key(key) in _ANSWER_KEYS
    fields = [option.fields[name] for option in shape.objects if (name := option.field_for(key))]
    if fields and not _is_too_deep_for(inner, key, fields):
        return None
    if maps := [option for option in shape.objects if not option.fields]:
        is_wrapper = named_as_answer and isinstance(inner, dict) and _LABEL_KEYS.isdisjoint(value)
        return key if is_wrapper and not any(option.others.objects for option in maps) else None
    if any(_would_be_lost(other, value, key) for option in shape.objects for other in value if option.field_for(other)):
        return None
    if isinstance(inner, dict | list) or not shape.has_scalars:
        return key if (inner != {} or named_as_answer) and is_attempt_at(inner, shape, depth - 1) else None
    return key if named_as_answer else None


def _is_too_deep_for(inner: Any, key: str, fields: list[Shape]) -> bool:
    """Whether the value under a field's name is nested too deeply for that field, and so may be the whole answer."""
    if not inner or not isinstance(inner, dict):
        return False
    options = [option for field in fields for option in field.objects]
    if not options:
        return key in inner or fold_key(key) in _ANSWER_KEYS
    return isinstance(inner.get(key), dict) and not any((o.fields.get(key) or o.others).objects for o in options)


def _would_be_lost(field: str, wrapper: dict[str, Any], key: str) -> bool:
    """Whether unwrapping `key` would drop the data in `field`. A schema's title or a call's name is not data."""
    if field == key or (field == "type" and wrapper[field] == "object"):
        return False
    inner = wrapper[key]
    is_label = key == "properties" or key in _CALL_KEYS or (field, wrapper[field]) in _SUCCESS
    is_whole = isinstance(inner, dict) and field in inner
    return not (is_label and (is_whole or "required" in wrapper))


def _only_data_key(value: dict[str, Any]) -> str | None:
    keys = [key for key, part in value.items() if not is_remark(key) and (key, part) not in _SUCCESS]
    if value.get("type") in _DATA_TYPES or isinstance(value.get("properties"), dict):
        keys = [key for key in keys if key not in _SCHEMA_KEYS]
    if any(_holds_objects(value[key]) for key in keys) or not _CALL_KEYS.isdisjoint(keys):
        keys = [key for key in keys if key not in _LABEL_KEYS or isinstance(value[key], dict | list)]
    if len(keys) == 2 and (lengths := [len(value[key]) for key in keys if type(value[key]) is list]):
        keys = [key for key in keys if key not in ("count", "total") or value[key] not in lengths]
    return keys[0] if len(keys) == 1 else None


def _holds_objects(part: Any) -> bool:
    """A label may be dropped only beside objects, whose keys show that they are the answer."""
    return bool(part) and isinstance(part[0] if isinstance(part, list) else part, dict)


def embedded_json(text: str) -> Any:
    """The object or list that makes up the whole string, or else the string."""
    body = _FENCE.sub("", text.strip()).strip()
    if body.lstrip('"\\').startswith(("{", "[")):
        with suppress(CutOff, Malformed, ParseError):
            value = lenient_json(body)
            return embedded_json(value) if isinstance(value, str) else value
    return text
