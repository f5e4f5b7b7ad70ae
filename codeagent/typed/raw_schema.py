"""Checks values against a JSON Schema of any draft. Importing this module imports jsonschema, which is slow."""

from __future__ import annotations

import re
from typing import Any

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from jsonschema_specifications import REGISTRY as METASCHEMAS  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, specification_with

from codeagent.core.errors import ConfigurationError
from codeagent.core.text import clip
from codeagent.typed.problems import Problem, brief, located, mismatch
from codeagent.typed.shape import Schema, definition_name

_FORMATS = FormatChecker(())
_FORMATS.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)
_EMAIL = re.compile(r'([\w!#$%&\'*+/=?^`{|}~-]+(\.[\w!#$%&\'*+/=?^`{|}~-]+)*|"[^"]+")@([\w-]+(\.[\w-]+)*|\[[\w:.]+\])')
_DURATION = re.compile(r"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?)")
_TYPE_WORDS = ("string", "str", "integer", "int", "number", "float", "boolean", "bool")

_ONE_SCHEMA = {"items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_NOTES = {"title", "description", "default", "examples", "contentEncoding", "contentMediaType"}
# Keywords that a validator reads as part of another one.
_DEPENDENT = {"then": "if", "else": "if", "minContains": "unevaluatedItems", "maxContains": "unevaluatedItems"}


@_FORMATS.checks("email")
def _is_email(value: object) -> bool:
    # jsonschema's own check only looks for an "@".
    return not isinstance(value, str) or _EMAIL.fullmatch(value) is not None


@_FORMATS.checks("duration")
def _is_duration(value: object) -> bool:
    return not isinstance(value, str) or _DURATION.fullmatch(value) is not None


def _names_a_type(value: object) -> bool:
    return (value.get("type") if isinstance(value, dict) else value) in _TYPE_WORDS


class RawSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        draft = _draft_of(schema)
        self.normal_schema = _normalize(schema, draft)
        if not self.normal_schema and any(map(_names_a_type, schema.values())):
            raise ConfigurationError(
                f"{brief(schema)} has no JSON Schema keyword, so it would accept anything. "
                'Write fields as {"type": "object", "properties": {"name": {"type": "string"}}}.'
            )
        # An empty registry: without one, jsonschema downloads whatever a `$ref` names.
        self._validator = draft(schema, format_checker=_FORMATS, registry=Registry())

    def check(self, value: object, name: str) -> None:
        """Raises a `ParseError` that calls the schema `name`."""
        try:
            if not self._validator.is_valid(value):
                causes = (best_match([error]) for error in self._validator.iter_errors(value))
                raise mismatch(name, (Problem(tuple(cause.absolute_path), cause.message) for cause in causes))
        except RecursionError:
            raise mismatch(name, [Problem((), "Input is nested too deeply to be checked")]) from None


def _draft_of(schema: dict[str, Any]) -> Any:
    """The validator class of the draft that the schema names, or else of the newest one that it fits."""
    named = validator_for(schema, default=None) if isinstance(schema.get("$schema"), str) else None  # type: ignore[arg-type]
    faults = []
    for draft in [named] if named else [Draft202012Validator, Draft7Validator, Draft4Validator]:
        try:
            draft.check_schema(schema)
        except SchemaError as fault:
            faults.append(fault)
        else:
            return draft
    raise ConfigurationError(
        f"This is not a valid JSON Schema: {located(tuple(faults[0].absolute_path), clip(faults[0].message, 300))}"
    )


def _normalize(schema: Schema, draft: Any) -> Schema:
    """The schema in draft 2020-12, with every reference pointing into `$defs`.

    `draft` is the schema's validator class. Keywords that it ignores are left out.
    """
    normalizer = _Normalizer(draft)
    resource = normalizer.specification.create_resource(schema)
    normal = normalizer.rewrite(schema, METASCHEMAS.resolver_with_root(resource))
    for name, definition in normalizer.definitions.items():
        _check_not_circular(definition, normalizer.definitions, (name,))
    return {**normal, "$defs": normalizer.definitions} if normalizer.definitions else normal


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ConfigurationError(f"The JSON Schema's pattern {pattern!r} is not one Python reads: {error}.") from None


def _check_not_circular(schema: Any, definitions: Schema, trail: tuple[str, ...]) -> None:
    """Refuse a definition that refers to itself other than through a property or item: validation would not end."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        if (name := definition_name(schema["$ref"])) in trail:
            raise ConfigurationError(f"The JSON Schema defines {name} as itself, by way of `$ref`.")
        _check_not_circular(definitions[name], definitions, (*trail, name))
    for part in [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("not")]:
        _check_not_circular(part, definitions, trail)


class _Normalizer:
    def __init__(self, draft: Any) -> None:
        self.specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        self.definitions: Schema = {}
        self._known = {*draft.VALIDATORS, *_NOTES, *(k for k, main in _DEPENDENT.items() if main in draft.VALIDATORS)}
        self._names: dict[int, str] = {}

    def rewrite(self, schema: Any, resolver: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        resolver = resolver.in_subresource(self.specification.create_resource(schema))
        reference = schema.get("$ref") or schema.get("$dynamicRef") or schema.get("$recursiveRef")
        if reference and self.specification in (DRAFT4, DRAFT6, DRAFT7):  # These ignore a reference's siblings.
            schema = {keyword: value for keyword, value in schema.items() if keyword in _NOTES}
        normal: Schema = {}
        for keyword, value in self._modern(schema).items():
            if keyword in _ONE_SCHEMA:
                normal[keyword] = self.rewrite(value, resolver)
            elif keyword in _SCHEMA_LISTS:
                normal[keyword] = [self.rewrite(part, resolver) for part in value]
            elif keyword in _SCHEMA_MAPS:
                normal[keyword] = {name: self.rewrite(part, resolver) for name, part in value.items()}
            elif not keyword.startswith("$"):
                normal[keyword] = value
        for pattern in [*normal.get("patternProperties", ()), normal.get("pattern", "")]:
            _check_pattern(pattern)
        if reference:
            normal["$ref"] = f"#/$defs/{self._define(reference, resolver)}"
        return normal

    def _modern(self, schema: Schema) -> Schema:
        modern = {keyword: value for keyword, value in schema.items() if keyword in self._known}
        modern.pop("additionalItems", None)
        if not isinstance(modern.get("examples", []), list):
            del modern["examples"]
        if isinstance(modern.get("items"), list):
            modern["prefixItems"] = modern.pop("items")
            if "additionalItems" in schema:
                modern["items"] = schema["additionalItems"]
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if schema.get(exclusive) is True and bound in modern:
                modern[exclusive] = modern.pop(bound)
        for name, rule in modern.pop("dependencies", {}).items():
            modern.setdefault("dependentRequired" if isinstance(rule, list) else "dependentSchemas", {})[name] = rule
        return modern

    def _define(self, reference: str, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except Unresolvable:
            raise ConfigurationError(
                f"The JSON Schema refers to {reference!r}, which is not in it. "
                "Other files and URLs are never fetched: copy that schema into `$defs`."
            ) from None
        if id(target.contents) not in self._names:
            name = re.sub(r"\W", "", reference.rpartition("/")[2], flags=re.ASCII) or "Root"
            while name in self.definitions:
                name += "_"
            self._names[id(target.contents)] = name
            self.definitions[name] = {}  # Holds the name while the target, which may refer to itself, is rewritten.
            self.definitions[name] = self.rewrite(target.contents, target.resolver)
        return self._names[id(target.contents)]
