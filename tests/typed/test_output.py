import copy
import json
import pickle
import socket
import subprocess
import sys
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.typed import output_type, parse, parse_with_repairs
from codeagent.typed.describe import describe_schema
from codeagent.typed.envelope import envelope_of
from codeagent.typed.mistakes import holds_mistake
from tests.support.cases import needs_cases, read_cases
from tests.support.output_types import Book, Say, Shelf, Tree, Wait


class Unfinished(BaseModel):
    part: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (socket.socket, "cannot be used as a type"),
        (Unfinished, "Missing"),
        ("Book", "cannot be used as a type"),
        ([Book], "cannot be used as a type"),
        (Book(title="a", pages=1), "cannot be used as a type"),
        ({"name": str}, "must be a JSON Schema"),
        ({"name": "string"}, "no JSON Schema keyword"),
        ({"type": "text"}, "not a valid JSON Schema"),
        ({"$ref": "#/$defs/gone"}, "not in it"),
        ({"anyOf": [{"$ref": "#"}]}, "as itself"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "patternProperties": {"(": {}}}, "pattern"),
    ],
)
def test_an_unusable_type_is_a_configuration_error(target, cause):
    with pytest.raises(ConfigurationError, match=cause):
        output_type(target)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(ConfigurationError, match="never fetched"):
            output_type({"items": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/item.json"}})
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("target", [list[Book], {"type": "array"}])
def test_types_are_cached_and_picklable(target):
    assert pickle.loads(pickle.dumps(output_type(target))) is output_type(target)


def test_validate_repairs_nothing():
    with pytest.raises(ParseError, match=r"Not a valid list\[Book\]:\n- \[0\].title: Field required"):
        output_type(list[Book]).validate([{"Title": "Emma", "pages": 1}])


def test_parsing_a_python_type_imports_nothing_heavy():
    script = "import sys; from codeagent import parse; parse('[1,]', list[int]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jsonschema", "instructor"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2025-01-02T03:04:05Z", "2025-01-02T03:04:05"),
        ("time", "03:04:05Z", "25:00:00Z"),
        ("email", "ann@example.org", "ann@@example"),
        ("uri", "https://example.org/a", "not a uri"),
        ("hostname", "example.org", "-bad-.org"),
        ("duration", "P1DT2H", "2 hours"),
    ],
)
def test_formats_are_checked_in_every_draft(name, good, bad):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "type": "string", "format": name}
    assert parse(json.dumps(good), schema) == good
    with pytest.raises(ParseError, match=name):
        parse(json.dumps(bad), schema)


def test_a_raw_schema_guides_repairs():
    schema = {
        "properties": {"unit_price": {"$ref": "#/definitions/price"}, "note": {"type": "string"}},
        "required": ["unit_price"],
        "definitions": {"price": {"type": "number", "minimum": 0, "exclusiveMinimum": True}},
    }
    assert parse("{unitPrice: '1,234.5', note: null}", schema) == {"unit_price": 1234.5}
    assert output_type(schema).describe() == "object\n  unit_price: number (>0)\n  note?: string"


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (
            Shelf,
            "object # Shelf\n  label: string\n  books: list of object # Book\n    title: string\n"
            "    pages: integer (>=1)\n  first_owner?: string | null",
        ),
        (Tree, "Tree\nTree = object # Tree\n  name: string\n  children?: list (default []) of Tree"),
        (list[int | None] | None, "null | list of (integer | null)"),
        (
            dict[str, Annotated[str, Field(max_length=3, description="A\ncode")]],
            "object\n  <any key>: string (maxLength 3) # A code",
        ),
        (
            Say | Wait,
            'any of\n  - object # Say\n    kind: "say"\n    answer: string\n'
            '  - object # Wait\n    kind: "wait"\n    for_seconds: integer',
        ),
    ],
)
def test_descriptions(target, expected):
    assert output_type(target).describe() == expected


RARE_KEYWORDS = {
    "type": "object",
    "minProperties": 1,
    "propertyNames": {"maxLength": 9},
    "dependentRequired": {"a": ["b"]},
    "dependentSchemas": {"b": {"required": ["c"]}},
    "if": {"properties": {"a": {"const": 1}}},
    "then": {"required": ["d"]},
    "else": {"not": {"required": ["d"]}},
    "properties": {
        "a": {"allOf": [{"multipleOf": 2}, {"maximum": 8}], "oneOf": [{"minimum": 1}, {"const": 0}]},
        "b": {"prefixItems": [{"type": "null"}], "items": False, "uniqueItems": True},
        "c": {"type": ["array", "null"], "contains": {"pattern": "x"}, "minContains": 2},
    },
}


def constraints_in(schema):
    """Each schema inside this one, paired with each of its keywords that can rule a value out."""
    if not isinstance(schema, dict):
        return
    for keyword, value in list(schema.items()):
        says_nothing = value in ({}, []) or (keyword, value) in [("additionalProperties", True), ("uniqueItems", False)]
        says_nothing |= keyword == "properties" and not any(value.values())
        implied = keyword == "type" and schema.keys() & {"enum", "const", "properties", "items", "prefixItems"}
        if keyword in Draft202012Validator.VALIDATORS and not says_nothing and not implied:
            yield schema, keyword
        if keyword in ("properties", "patternProperties", "dependentSchemas", "$defs"):
            value = list(value.values())
        if keyword not in ("enum", "const", "default", "examples"):
            for part in value if isinstance(value, list) else [value]:
                yield from constraints_in(part)


def assert_every_constraint_shows(output):
    schema = copy.deepcopy(output.normal_schema)
    for holder, keyword in list(constraints_in(schema))[:80]:
        value = holder.pop(keyword)
        changed = describe_schema(schema)
        holder[keyword] = value
        assert changed != describe_schema(schema), (keyword, value)


def test_rare_constraints_show_in_the_description():
    assert_every_constraint_shows(output_type(RARE_KEYWORDS))


@needs_cases
def test_the_outside_schemas():
    misspelt = 0
    for case in read_cases("schemas.jsonl"):
        output = output_type(case["schema"])
        assert_every_constraint_shows(output)
        envelope = envelope_of(output)
        sent = Draft202012Validator(envelope.schema.schema)
        for test in case["tests"]:
            text = json.dumps(test["data"])
            if test["valid"] and holds_mistake(test["data"], output.shape):
                misspelt += 1  # Such as "UserName " for the optional "UserName".
                continue
            if test["valid"]:
                assert parse(text, output) == parse(f"```json\n{text}\n```", output) == test["data"]
                assert envelope.read(envelope.write(test["data"])).value == test["data"]
                assert sent.is_valid({"answer": test["data"]})
                continue
            try:
                parsed = parse_with_repairs(text, output)
            except ParseError:
                continue
            assert parsed.repairs, case["path"]
            assert sent.is_valid({"answer": parsed.value})
    assert misspelt == 6
