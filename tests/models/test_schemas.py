from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from enum import Enum
from functools import cache
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model

from codeagent.core.errors import ConfigurationError
from codeagent.core.model import OutputSchema
from codeagent.models import schemas
from codeagent.typed import output_type
from codeagent.typed.envelope import envelope_of
from tests.models.calling import HELLO
from tests.support.cases import needs_cases, read_cases

RULES = {"openai": schemas.OPENAI, "anthropic": schemas.ANTHROPIC, "gemini": schemas.GEMINI, "grammar": schemas.GRAMMAR}
PORTABLE = {"type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "$ref", "$defs"}


class Colour(Enum):
    RED = "red"


class Tree(BaseModel):
    children: list["Tree"]


class Order(BaseModel):
    count: int = Field(le=100)
    colour: Colour = Field(Colour.RED, description="Of the box.")
    kind: Literal["box", 1, None]
    pair: tuple[int, str]
    at: datetime


def convert(schema, dialect):
    return schemas.native_schema(replace(HELLO, output=OutputSchema("x", schema)), RULES[dialect])


def enveloped(kind):
    return envelope_of(output_type(kind)).schema.schema


def holding(kind, count=1, default=...):
    return create_model("Holder", **{f"field{n}": (kind, default) for n in range(count)}).model_json_schema()


@pytest.mark.parametrize(
    ("schema", "native_in"),
    [
        (Order.model_json_schema(), "openai anthropic gemini grammar"),
        (holding(dict[str, int]), "gemini grammar"),
        (holding(Any), "gemini grammar"),
        (holding(list), "gemini grammar"),
        (enveloped(Tree), "openai grammar"),
        (holding(int | None, 17), "openai gemini grammar"),
        (holding(int, 25, default=0), "openai gemini grammar"),
        (holding(Literal[tuple(range(1001))]), "anthropic"),
        (holding(list[list[list[list[list[list[list[list[list[list[int]]]]]]]]]]), "anthropic gemini grammar"),
        ({"type": "object", "properties": {"a": {"$ref": "https://example.com/a"}}}, ""),
        ({"type": "object", "properties": {"a": {"$ref": "#/properties/a"}}}, ""),
        ({"type": "object", "properties": {"a": {"type": "string"}}, "allOf": [{"required": ["b"]}]}, ""),
    ],
)
def test_a_schema_is_sent_where_it_can_be_expressed(schema, native_in):
    assert [dialect for dialect in RULES if convert(schema, dialect)] == native_in.split()


@pytest.mark.parametrize("dialect", RULES)
def test_bounds_are_left_to_validation_but_the_shape_is_enforced(dialect):
    validator = Draft202012Validator(convert(Order.model_json_schema(), dialect))
    order = {"count": 150, "colour": "red", "kind": None, "pair": [1, "a"], "at": "2027-01-02T10:00"}
    assert validator.is_valid(order)
    for wrong in ({"count": "many"}, {"colour": "blue"}, {"kind": 2}, {"pair": [None]}, {"other": 1}):
        assert not validator.is_valid(order | wrong)


@pytest.mark.parametrize("dialect", RULES)
def test_an_old_drafts_tuples_and_references_are_enforced(dialect):
    old = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"$ref": "#/definitions/a~1b"}, {"type": "string"}],
        "additionalItems": False,
        "definitions": {"a/b": {"type": "integer"}},
    }
    validator = Draft202012Validator(convert(enveloped(old), dialect))
    assert validator.is_valid({"answer": [1, "a"]})
    assert not validator.is_valid({"answer": [1, None]})


def test_references_that_multiply_fall_back():
    def pair(n):
        return {"type": "object", "properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}}

    schema = {**pair(-1), "$defs": {**{str(n): pair(n) for n in range(30)}, "30": {"type": "null"}}}
    assert convert(schema, "grammar") is None


def nodes(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for child in (*children, schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from nodes(child)


def as_written(value, schema, root):
    """The value as a model would write it: no property that the schema does not name, and null for an absent one."""
    if "$ref" in schema:
        return as_written(value, root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    for branch in schema.get("anyOf", ()):
        written = as_written(value, branch, root)
        if Draft202012Validator({**branch, "$defs": root.get("$defs", {})}).is_valid(written):
            return written
    if isinstance(value, list) and "items" in schema:
        return [as_written(item, schema["items"], root) for item in value]
    if isinstance(value, dict) and "properties" in schema:
        rules = {key: schema["properties"].get(key, schema["additionalProperties"]) for key in value}
        kept = {
            key: as_written(value[key], {} if rule is True else rule, root)
            for key, rule in rules.items()
            if rule is not False
        }
        return dict.fromkeys(schema["required"]) | kept
    return value


@cache
def real_schemas():
    usable = []
    for case in read_cases("schemas.jsonl"):
        with suppress(ConfigurationError):
            usable.append((case, enveloped(case["schema"])))
    return usable


@needs_cases
@pytest.mark.parametrize("dialect", RULES)
def test_every_real_schema_converts_or_falls_back_and_refuses_no_valid_value(dialect):
    converted = [(case, schema) for case, whole in real_schemas() if (schema := convert(whole, dialect))]
    assert len(converted) > 200
    for case, schema in converted:
        for node in nodes(schema):
            assert node.keys() <= PORTABLE | {"description", "format"}
            assert "$ref" not in node or len(node) == 1
            if dialect in ("openai", "anthropic"):
                assert node.keys() & {"type", "anyOf", "$ref"}
                assert node.get("additionalProperties", False) is False
            if dialect == "openai":
                assert node.get("required", []) == list(node.get("properties", ()))
        validator = Draft202012Validator(schema)
        for test in case["tests"]:
            reply = {"answer": test["data"]}
            assert not test["valid"] or validator.is_valid(as_written(reply, schema, schema)), case["path"]
