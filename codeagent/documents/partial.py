"""The type of what one part of a document holds: the answer's type, with nothing required."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from codeagent.core.errors import NoAnswer
from codeagent.documents.cited import is_cited_schema
from codeagent.typed.output import OutputType, SchemaType
from codeagent.typed.shape import Schema, definition_name

_NULL = {"type": "null"}
_OF_THE_WHOLE = {"dependentRequired", "minItems", "minProperties", "contains", "minContains", "default"}
_CHOICES = ("anyOf", "oneOf", "allOf")


@lru_cache(maxsize=128)
def partial_type(output: OutputType[Any]) -> OutputType[Any]:
    """A raw schema, so the user's validators do not run on a part. They judge the merged value."""
    loose = SchemaType(_loosened_root(output, _OF_THE_WHOLE | {"required"}))
    # A reply may lack any key, but the model is asked for the required ones: a small one skips a key that it may.
    loose.normal_schema = _loosened_root(output, _OF_THE_WHOLE)
    return loose


def _loosened_root(output: OutputType[Any], dropped: set[str]) -> Any:
    schema = _loosened(output.normal_schema, dropped)
    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    return _or_null(schema) | definitions


def _loosened(schema: Any, dropped: set[str]) -> Any:
    if not isinstance(schema, dict) or is_cited_schema(schema):
        return schema
    # Without their required keys, several members of a union may fit.
    loose = {"anyOf" if key == "oneOf" else key: each for key, each in schema.items() if key not in dropped}
    for key, each in loose.items():
        if key == "properties":
            loose[key] = {name: _or_null(_loosened(field, dropped)) for name, field in each.items()}
        elif key == "$defs":
            loose[key] = {name: _loosened(definition, dropped) for name, definition in each.items()}
        elif key in _CHOICES:
            loose[key] = [_loosened(choice, dropped) for choice in each]
        elif key in ("items", "additionalProperties"):
            loose[key] = _loosened(each, dropped)
    loose.pop("discriminator", None)
    return loose


def _or_null(schema: Any) -> Any:
    if not isinstance(schema, dict) or _NULL in schema.get("anyOf", ()):
        return schema
    rest = {key: each for key, each in schema.items() if key != "description"}
    return {"anyOf": [rest, _NULL]} | {key: schema[key] for key in schema.keys() - rest.keys()}


@dataclass(frozen=True)
class Place:
    """A place in the answer, with the schemas that may apply there."""

    root: Schema
    schemas: tuple[Any, ...]
    path: str = ""

    @classmethod
    def of(cls, output: OutputType[Any]) -> Place:
        return cls(output.normal_schema, (output.normal_schema,))

    def __str__(self) -> str:
        return self.path or "the answer"

    def at(self, key: str) -> Place:
        found = (each.get("properties", {}).get(key, each.get("additionalProperties")) for each in self._options)
        return Place(self.root, tuple(found), f"{self.path}.{key}".removeprefix("."))

    @cached_property
    def items(self) -> Place:
        return Place(self.root, tuple(each.get("items") for each in self._options), self.path)

    @property
    def is_set(self) -> bool:
        return any(each.get("uniqueItems") for each in self._options)

    @property
    def is_float(self) -> bool:
        return any(self._is_of(each, "number") for each in self._options)

    @property
    def is_tuple(self) -> bool:
        return any("prefixItems" in each for each in self._options)

    def has_list(self, data: Any) -> bool:
        """Whether the data has items at a place that is neither a set nor a tuple."""
        if isinstance(data, dict):
            return any(self.at(key).has_list(each) for key, each in data.items())
        if isinstance(data, list) and self.is_tuple:
            places = next(each["prefixItems"] for each in self._options if "prefixItems" in each)
            return any(Place(self.root, (place,)).has_list(each) for place, each in zip(places, data, strict=False))
        return isinstance(data, list) and bool(data) and not self.is_set

    def completed(self, data: Any, *, is_item: bool = False) -> Any:
        """Merged data as the whole type wants it. What no part gave is null, empty, or left to its default.

        Raises `NoAnswer` if something else is required. An item that lacks a key is left for validation to refuse.
        """
        if isinstance(data, list) and not self.is_tuple:
            return [self.items.completed(each, is_item=True) for each in data]
        objects = [each for each in self._options if self._is_of(each, "object")]
        if data is None:
            if is_item or any(self._is_of(each, "null") or None in each.get("enum", ()) for each in self._options):
                return None
            if not self.path:
                raise NoAnswer("no part of it gives one.")
            if any(self._is_of(each, "array") for each in self._options) and not self.is_tuple:
                return []
            if not objects or any(map(is_cited_schema, objects)):
                raise NoAnswer(f"no part of it gives {self}.")
            data = {}
        if not isinstance(data, dict) or not objects:
            return data
        required = [key for key in objects[0].get("required", ()) if all(key in o.get("required", ()) for o in objects)]
        # Only a key that the type names is nullable for the parts' sake.
        named = {key for each in objects for key in each.get("properties", ())}
        kept = {key: each for key, each in data.items() if each is not None or key not in named}
        kept = {key: self.at(key).completed(each, is_item=is_item) for key, each in kept.items()}
        return kept | {key: self.at(key).completed(None, is_item=is_item) for key in required if key not in kept}

    @staticmethod
    def _is_of(schema: Schema, kind: str) -> bool:
        declared = schema.get("type", ())
        return bool(kind == declared or (isinstance(declared, list) and kind in declared))

    @cached_property
    def _options(self) -> list[Schema]:
        seen: set[str] = set()

        def within(schema: Any) -> Iterator[Schema]:
            if not isinstance(schema, dict):
                return
            yield schema
            if (reference := schema.get("$ref")) and reference not in seen:
                seen.add(reference)
                yield from within(self.root["$defs"][definition_name(reference)])
            for each in (each for key in _CHOICES for each in schema.get(key, ())):
                yield from within(each)

        return [option for schema in self.schemas for option in within(schema)]
