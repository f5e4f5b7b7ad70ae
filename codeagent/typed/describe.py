"""A JSON Schema as a short, YAML-like outline that keeps its descriptions and every constraint."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from codeagent.typed.shape import Schema, definition_name

_SIGNS = {"minimum": ">=", "maximum": "<=", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
_NAMED_VALUES = (
    *("multipleOf", "minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains"),
    *("minProperties", "maxProperties", "dependentRequired", "contentEncoding", "contentMediaType", "examples"),
)
_NESTED_RULES = {
    "not": "must not be",
    "if": "if",
    "then": "then",
    "else": "else",
    "contains": "contains",
    "propertyNames": "each key",
    "unevaluatedProperties": "any key not covered",
    "unevaluatedItems": "any item not covered",
}
_COMBINATORS = {"anyOf": "any of", "oneOf": "exactly one of", "allOf": "all of"}
_PLAIN_KEY = re.compile(r"[\w$@][\w$@.-]*")


class _Outline(NamedTuple):
    head: str
    comment: str = ""
    body: tuple[str, ...] = ()

    def lines(self, label: str = "") -> list[str]:
        head = "" if self.head == "object" and self.body and label.endswith(":") else self.head
        first = " ".join(filter(None, [label, head, self.comment and f"# {self.comment}"]))
        return [first, *(f"  {line}" for line in self.body)]


def describe_schema(schema: Schema) -> str:
    """References must point into `$defs`. A definition that is used once is written in place, and others by name."""
    describer = _Describer(schema)
    lines = describer.outline(schema).lines()
    for name, definition in schema.get("$defs", {}).items():
        if describer.uses[name] > 1:
            lines += describer.outline(definition).lines(f"{name} =")
    return "\n".join(lines)


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield definition_name(node["$ref"])
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _references(child)


class _Describer:
    def __init__(self, root: Schema) -> None:
        self._definitions = root.get("$defs", {})
        self.uses = Counter(_references(root))

    def outline(self, schema: Schema | bool) -> _Outline:
        if not isinstance(schema, dict):
            return _Outline("any" if schema else "not allowed")
        parts = list(self._parts(schema))
        body = [*self._fields(schema), *self._rules(schema)]
        # Indented lines belong to the head above them, so only one part may bring any.
        main, *others = parts or [_Outline("object" if "properties" in schema else "any")]
        if body and main.body:
            main, others = _Outline("any"), parts
        body = [*main.body, *body, *(line for other in others for line in other.lines("<also>"))]
        notes = ", ".join(_constraints(schema))
        comment = " ".join(dict.fromkeys(filter(None, [_comment(schema), main.comment])))
        if notes and main.head.startswith("list of "):
            return _Outline(f"list ({notes}){main.head.removeprefix('list')}", comment, tuple(body))
        return _Outline(f"{main.head} ({notes})" if notes else main.head, comment, tuple(body))

    def _parts(self, schema: Schema) -> Iterator[_Outline]:
        if "const" in schema or "enum" in schema:
            yield _Outline(" | ".join(map(_json, [schema["const"]] if "const" in schema else schema["enum"])))
        elif "type" in schema or "items" in schema or "prefixItems" in schema:
            yield self._typed(schema)
        if "$ref" in schema:
            name = definition_name(schema["$ref"])
            yield _Outline(name) if self.uses[name] > 1 else self.outline(self._definitions[name])
        for keyword in _COMBINATORS:
            if keyword in schema:
                tagged = keyword == "oneOf" and "discriminator" in schema
                yield self._combination("anyOf" if tagged else keyword, [self.outline(o) for o in schema[keyword]])

    def _typed(self, schema: Schema) -> _Outline:
        declared = schema.get("type", "array")
        types = [declared] if isinstance(declared, str) else declared
        others = [name for name in types if name != "array"]
        if others == types:
            return _Outline(" | ".join(types))
        array = self._array(schema)
        return array._replace(head=" | ".join([*others, array.head]))

    def _array(self, schema: Schema) -> _Outline:
        if "prefixItems" in schema:
            places = [line for place in schema["prefixItems"] for line in self.outline(place).lines("-")]
            rest = self.outline(schema["items"]).lines("<further items>:") if "items" in schema else []
            return _Outline("list, in this order", body=(*places, *rest))
        item = self.outline(schema.get("items", True))
        return item._replace(head=f"list of ({item.head})" if " | " in item.head else f"list of {item.head}")

    def _combination(self, keyword: str, options: list[_Outline]) -> _Outline:
        detailed = [option for option in options if option.body or option.comment]
        if len(options) == 1 or (keyword == "anyOf" and len(detailed) <= 1):
            # "list of x | null" would leave open what may be null.
            ordered = sorted(options, key=lambda option: (option in detailed, option.head.startswith("list")))
            if not any(option.head.startswith("list") for option in ordered[:-1]):
                return ordered[-1]._replace(head=" | ".join(option.head for option in ordered))
        return _Outline(_COMBINATORS[keyword], body=tuple(line for option in options for line in option.lines("-")))

    def _fields(self, schema: Schema) -> Iterator[str]:
        required = schema.get("required", ())
        fields = schema.get("properties", {})
        for name in dict.fromkeys([*fields, *required]):
            label = (name if _PLAIN_KEY.fullmatch(name) else _json(name)) + ("" if name in required else "?")
            yield from self.outline(fields.get(name, True)).lines(f"{label}:")
        for pattern, values in schema.get("patternProperties", {}).items():
            yield from self.outline(values).lines(f"<key matching /{pattern}/>:")
        if isinstance(values := schema.get("additionalProperties"), dict):
            yield from self.outline(values).lines("<any other key>:" if fields else "<any key>:")

    def _rules(self, schema: Schema) -> Iterator[str]:
        for keyword, label in _NESTED_RULES.items():
            if keyword in schema:
                yield from self.outline(schema[keyword]).lines(f"<{label}>:")
        for name, rule in schema.get("dependentSchemas", {}).items():
            yield from self.outline(rule).lines(f"<if {_json(name)} is given>:")


def _constraints(schema: Schema) -> Iterator[str]:
    if "format" in schema:
        yield schema["format"]
    yield from (f"{sign}{schema[keyword]}" for keyword, sign in _SIGNS.items() if keyword in schema)
    if "pattern" in schema:
        yield f"matches /{schema['pattern']}/"
    yield from (f"{keyword} {_json(schema[keyword])}" for keyword in _NAMED_VALUES if keyword in schema)
    if schema.get("uniqueItems"):
        yield "unique items"
    if schema.get("additionalProperties") is False:
        yield "no other keys"
    if schema.get("default") is not None:
        yield f"default {_json(schema['default'])}"


def _comment(schema: Schema) -> str:
    return " ".join(str(schema.get("description") or schema.get("title", "")).split())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
