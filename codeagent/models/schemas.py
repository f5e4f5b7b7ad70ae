"""An output's JSON Schema, in the form that a provider can enforce while the model writes.

Only the shape is sent. Bounds, lengths and patterns are left to validation, because a decoder that enforces them
turns an honest 150 into a 15 that passes. An object that names its properties is closed to others. A schema whose
values would otherwise be narrowed is not sent at all: the prompt describes the type in any case.

The input is an `Envelope`'s schema: an object, in draft 2020-12, whose references all point into `$defs`.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from codeagent.core.model import ModelRequest

Schema = dict[str, Any]

NAME = "answer"  # OpenAI's APIs require a name for the schema.
_DEFINITIONS = "#/$defs/"
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# Keywords that can add properties to an object, so that it cannot safely be closed.
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas"}


@dataclass(frozen=True, slots=True, eq=False)
class Rules:
    """What a dialect can express. `budgets` caps totals over the whole schema."""

    open_values: bool = False
    recursion: bool = False
    optional_properties: bool = True
    max_depth: int = 32
    budgets: tuple[tuple[str, int], ...] = (("properties", 1000), ("enum values", 1000))


OPENAI = Rules(
    recursion=True,
    optional_properties=False,
    max_depth=10,
    budgets=(("properties", 5000), ("enum values", 1000), ("characters", 120_000), ("long enum characters", 15_000)),
)
ANTHROPIC = Rules(budgets=(("optional", 24), ("unions", 16)))
GEMINI = Rules(open_values=True)
GRAMMAR = Rules(open_values=True, recursion=True)  # Ollama, llama.cpp, vLLM and mistralrs.


def native_schema(request: ModelRequest, rules: Rules) -> Schema | None:
    """The schema to send with the request, if any. It is shared, so it must not be changed."""
    return native_schemas(request, rules)[0]


def native_schemas(request: ModelRequest, *rules: Rules) -> list[Schema | None]:
    """The same under each of several rules."""
    return [_converted(request.output.text, each) if request.output else None for each in rules]


@lru_cache(maxsize=512)
def _converted(schema: str, rules: Rules) -> Schema | None:
    try:
        return _Converter(json.loads(schema), rules).convert()
    except (_Inexpressible, RecursionError):
        return None


class _Inexpressible(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Inexpressible


class _Converter:
    def __init__(self, root: Schema, rules: Rules) -> None:
        self._root = root
        self._rules = rules
        self._definitions: dict[str, Schema] = {}
        self._used: Counter[str] = Counter()

    def convert(self) -> Schema:
        schema = self._node(self._root)
        _require(schema.get("type") == "object")
        self._measure(schema, depth=1, inside={})
        _require(all(self._used[name] <= budget for name, budget in self._rules.budgets))
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def _node(self, node: Any) -> Schema:
        if not isinstance(node, dict):
            return self._anything()
        _require(not (_COMPOSING & node.keys() and "properties" in node))
        shape = self._shape(node)
        if isinstance(node.get("description"), str) and "$ref" not in shape:
            return {**shape, "description": node["description"]}
        return shape

    def _shape(self, node: Schema) -> Schema:
        if "$ref" in node:
            return self._reference(node["$ref"])
        if "const" in node or "enum" in node:
            return self._choices([node["const"]] if "const" in node else node["enum"])
        if "allOf" in node:
            _require(len(node["allOf"]) == 1 and len(_COMPOSING & node.keys()) == 1)
            return self._node(node["allOf"][0])
        if branches := node.get("anyOf") or node.get("oneOf"):
            _require(len(_COMPOSING & node.keys()) == 1)
            return _union([self._node(branch) for branch in branches])
        if not (kinds := node.get("type")):
            return self._anything()
        return _union([self._typed(kind, node) for kind in (kinds if isinstance(kinds, list) else [kinds])])

    def _anything(self) -> Schema:
        _require(self._rules.open_values)
        return {}

    def _typed(self, kind: object, node: Schema) -> Schema:
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return {"type": "array", "items": self._items(node)}
        _require(kind in _SCALARS.values())
        return {"type": kind, "format": "date"} if kind == "string" and node.get("format") == "date" else {"type": kind}

    def _choices(self, values: list[Any]) -> Schema:
        by_kind: dict[str, list[Any]] = {}
        for value in values:
            _require(type(value) in _SCALARS and not (isinstance(value, float) and not math.isfinite(value)))
            by_kind.setdefault(_SCALARS[type(value)], []).append(value)
        return _union(
            [
                {"type": kind} if kind in ("boolean", "null") else {"type": kind, "enum": by_kind[kind]}
                for kind in by_kind
            ]
        )

    def _items(self, node: Schema) -> Schema:
        leading, rest = node.get("prefixItems", []), node.get("items", True)
        has_rest = rest is not False and node.get("maxItems", math.inf) > len(leading)
        return _union([self._node(item) for item in ([*leading, rest] if has_rest else leading)])

    def _object(self, node: Schema) -> Schema:
        declared, required = node.get("properties", {}), node.get("required", [])
        _require(isinstance(required, list) and not node.get("patternProperties") and not _COMPOSING & node.keys())
        names_all = declared and set(required) <= declared.keys() and not node.get("unevaluatedProperties")
        others = node.get("additionalProperties", not names_all or node.get("minProperties", 0) > len(declared))
        if others is not False:
            _require(self._rules.open_values)
            others = self._node(others) or True
        properties = {name: self._node(value) for name, value in declared.items()}
        if not self._rules.optional_properties:
            properties = {
                name: value if name in required else _union([value, {"type": "null"}])
                for name, value in properties.items()
            }
            required = list(properties)
        required = [name for name in properties if name in required]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}

    def _reference(self, pointer: object) -> Schema:
        name = str(pointer).removeprefix(_DEFINITIONS)
        _require(name in self._root.get("$defs", ()))
        if name not in self._definitions:
            self._definitions[name] = {}  # Reserved first, since a definition may refer to itself.
            self._definitions[name] = self._node(self._root["$defs"][name])
        return {"$ref": _DEFINITIONS + name}

    def _measure(self, schema: Schema, depth: int, inside: dict[str, int]) -> None:
        """Add up what the budgets cap. A definition counts at each use, as for a provider that expands references."""
        self._used["nodes"] += 1
        _require(self._used["nodes"] <= 20_000)
        if reference := schema.get("$ref"):
            if reference in inside:
                _require(self._rules.recursion and inside[reference] < depth)
            else:
                self._measure(
                    self._definitions[reference.removeprefix(_DEFINITIONS)], depth, {**inside, reference: depth}
                )
            return
        properties, values = schema.get("properties", {}), schema.get("enum", [])
        characters = sum(len(str(word)) for word in (*properties, *values))
        self._used.update(
            {
                "properties": len(properties),
                "optional": len(properties) - len(schema.get("required", ())),
                "unions": int("anyOf" in schema),
                "enum values": len(values),
                "characters": characters,
                "long enum characters": characters if len(values) > 250 else 0,
            }
        )
        for branch in schema.get("anyOf", ()):
            self._measure(branch, depth, inside)
        for child in (*properties.values(), schema.get("items"), schema.get("additionalProperties")):
            if isinstance(child, dict):
                _require(depth <= self._rules.max_depth)
                self._measure(child, depth + 1, inside)


def _union(branches: list[Schema]) -> Schema:
    _require(branches)
    flat = (option for branch in branches for option in (branch["anyOf"] if branch.keys() == {"anyOf"} else [branch]))
    distinct = list({json.dumps(option): option for option in flat}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
