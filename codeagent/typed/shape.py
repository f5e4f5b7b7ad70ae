"""What a schema lets a value look like, in the form that repairs need. Checking is the validator's work."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

Schema = dict[str, Any]

# Hints that only the schema made for repairs carries.
SYNONYMS = "x-synonyms"
PREPROCESSED = "x-preprocessed"

_ALL_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_DATE_FORMATS = ("date", "date-time")
_NOT_FREE_TEXT = (*_DATE_FORMATS, "time", "duration", "uuid")
_KEY_NOISE = re.compile(r"[\s_\\:-]+")
_MAX_ALTERNATIVES = 256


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
        """The objects that it takes, alone or in a list."""
        return [*self.objects, *(option for array in self.arrays for option in array.items.objects)]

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
        declared = schema.get("type") or (["object"] if "properties" in schema else _ALL_TYPES)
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
        self.preprocessed = PREPROCESSED in schema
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
