"""Replies that a lenient type would take in silence, and types that are easily misread."""

import json
import sqlite3
from collections import UserString, namedtuple
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, Literal

import pandas as pd
import pyarrow as pa
import pytest
from pydantic import AliasPath, BaseModel, Field, create_model

from codeagent import ParsedAgent, ParseError, ToolError, parse, tool
from codeagent.core.events import PartialObject
from codeagent.core.sync_driver import finish
from codeagent.store import journalled
from codeagent.testing import ScriptedModel
from codeagent.tools.tool import result_text
from codeagent.typed.context import as_in_format
from codeagent.typed.convert import convert
from codeagent.typed.output import output_type


class Filter(BaseModel):
    query: str | None = None
    limit: int = 10


class Named(Filter):
    name: str = "all"


class Call(BaseModel):
    name: str
    arguments: dict[str, int]


PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "email": {"type": "string"},
        "friends": {"type": "array", "items": {"$ref": "#"}},
    },
}
MISTAKES = [
    ({"tool_calls": []}, list[str]),
    ({"functionCalls": []}, list[Filter]),
    ({"tool_calls": []}, {"type": "array"}),
    ({"name": "search", "arguments": {"query": "x"}}, Filter),
    ({"name": "search", "arguments": '{"query": "x"}'}, Filter),
    ({"name": "search", "args": {}}, Named | None),
    ({"name": "get_weather", "arguments": {}}, Named),
    ({"name": "get_weather", "parameters": {"city": "Oslo"}}, PERSON),
    ({"tool_calls": [{"type": "function", "function": {"name": "get_time", "arguments": "{}"}}]}, list[Named]),
    ({"tool_calls": "[]"}, list[str]),
    ({"tool_calls": []}, list[Filter] | Filter),
    ({"name": "search_results", "arguments": {"query": "x"}}, Filter),
    ({"tool": "search", "query": "x", "limit": 3}, Filter),
    ({"search": {"query": "x", "limit": 3, "engine": "web"}}, Filter),
    ({"name": "search", "params": {"query": "x"}, "thought": "I must search."}, Filter),
    ({"name": "get_time", "arguments": None}, Named),
    ({"name": "Ada", "emailAddress": "a@b.c"}, PERSON),
    ({"name": "Ada", "emial": "a@b.c"}, PERSON),
    ({"name": "Ada", "friends": [{"name": "Bo", "emails": "a@b.c"}]}, PERSON),
]


@pytest.mark.parametrize(("data", "kind"), MISTAKES)
def test_refused(data, kind):
    as_in_format(2, parse, json.dumps(data), kind)  # Or else it would be refused for another reason.
    for text in (json.dumps(data), f"Here:\n```json\n{json.dumps(data)}\n```"):
        with pytest.raises(ParseError):
            parse(text, kind)
    with pytest.raises(ParseError):
        ParsedAgent(kind, ScriptedModel([json.dumps({"answer": data})]), retries=0).answer("?")


@pytest.mark.parametrize(
    "form", ["{}({})", "<function={}>{}</function>", "[TOOL_CALLS]{}[ARGS]{}", "I act.\nAction: {}\nAction Input: {}"]
)
def test_a_call_in_the_text_is_an_answer_only_by_its_name(form):
    assert parse(form.format("submit_filter", '{"limit": 3}'), Filter) == Filter(limit=3)
    with pytest.raises(ParseError, match=r"call of the tool .search."):
        parse(form.format("search", '{"limit": 3}'), Filter)


def test_a_raw_schema_takes_no_list_of_calls_for_its_object():
    for calls in ([], [{"name": "search", "arguments": {}}]):
        with pytest.raises(ParseError):
            parse(json.dumps({"tool_calls": calls}), PERSON)


def test_a_misspelt_key_in_a_computed_value_is_refused_too():
    assert convert({"name": "Ada", "age": 36}, output_type(PERSON)) == {"name": "Ada", "age": 36}
    with pytest.raises(ParseError, match=r"Use .email."):
        convert({"name": "Ada", "emial": "a@b.c"}, output_type(PERSON))


@pytest.mark.parametrize(
    ("data", "kind", "value"),
    [
        ({"people": []}, list[Filter], []),
        ({"name": "Filter", "arguments": {"limit": 3}}, Filter, Filter(limit=3)),
        ({"name": "final_answer", "arguments": {"limit": 3}}, Filter, Filter(limit=3)),
        ({"name": "add", "arguments": {"a": 1}}, Call, Call(name="add", arguments={"a": 1})),
        ({"name": "add", "arguments": {"a": 1}}, dict, {"name": "add", "arguments": {"a": 1}}),
        ({"name": "Ada", "E-mail": "a@b.c"}, PERSON, {"name": "Ada", "email": "a@b.c"}),
        ({"name": "Ada", "age": 36}, PERSON, {"name": "Ada", "age": 36}),
        ({"emails": "x"}, PERSON | {"additionalProperties": {"type": "string"}}, {"emails": "x"}),
    ],
)
def test_still_read(data, kind, value):
    assert parse(json.dumps(data), kind) == value


def test_a_run_that_was_stored_with_such_an_answer_still_replays(tmp_path, monkeypatch):
    agent = ParsedAgent(list[int], ScriptedModel(['{"tool_calls": []}']), store=tmp_path / "runs.db")
    with monkeypatch.context() as release:
        release.setattr(journalled, "JOURNAL_FORMAT", 2)
        run_id = agent.run("?").run_id
    assert agent.replay(run_id).unwrap().obj == []


class Van(BaseModel):
    load: int


class Bike(BaseModel):
    gears: int


VAN, BIKE = {"load": 3}, {"gears": 2}


@pytest.mark.parametrize("is_field", [False, True])
@pytest.mark.parametrize(
    ("kind", "data", "first"),
    [
        (list[Van | Bike], [VAN, BIKE], lambda value: value[0]),
        (list[Van | None], [VAN, VAN], lambda value: value[0]),
        (list[Van] | list[Bike], [VAN, VAN], lambda value: value[0]),
        (Sequence[Annotated[Van | Bike, "note"]], [VAN, BIKE], lambda value: value[0]),
        (tuple[Van | Bike, ...], [VAN, BIKE], lambda value: value[0]),
        (dict[int, Van], {"1": VAN, "2": VAN}, lambda value: value[1]),
        (tuple[Van, Bike], [VAN, BIKE], lambda value: value[0]),
        (dict[str, list[Van | Bike]], {"a": [VAN], "b": [BIKE]}, lambda value: value["a"][0]),
    ],
)
def test_a_finished_item_is_an_instance_while_the_next_is_arriving(kind, data, first, is_field):
    if is_field:
        kind, data = create_model("Fleet", vehicles=(kind, ...)), {"vehicles": data}
    events = ParsedAgent(kind, ScriptedModel([json.dumps(data, indent=4)])).stream("?")
    values = [each.value.vehicles if is_field else each.value for each in events if isinstance(each, PartialObject)]
    later = [value for value in values if value and len(value) == 2]
    assert len(later) > 1
    assert [first(value) for value in later] == [Van(load=3)] * len(later)


def test_a_discriminated_union_has_partial_objects():
    members = [create_model(name, kind=(Literal[name], ...)) for name in ("van", "bike")]
    vehicle = Annotated[members[0] | members[1], Field(discriminator="kind")]
    fleet = create_model("Fleet", vehicles=(list[vehicle], ...), remark=(str, ...))
    text = json.dumps({"vehicles": [{"kind": "bike"}], "remark": "It is kept at the north depot."})
    events = ParsedAgent(fleet, ScriptedModel([text])).stream("?")
    early = next(each.value for each in events if isinstance(each, PartialObject) and each.value.remark)
    assert (early.vehicles, "depot" in early.remark) == ([members[1](kind="bike")], False)


def test_a_tool_takes_a_field_with_an_alias_path_as_its_schema_shows_it():
    class Shop(BaseModel):
        town: str = Field(validation_alias=AliasPath("address", "town"))

    def visit(shop: Shop) -> str:
        return shop.town

    assert list(tool(visit).spec.parameters["$defs"]["Shop"]["properties"]) == ["town"]
    for shop in ({"town": "Bergen"}, {"address": {"town": "Bergen"}}):
        assert finish(tool(visit).call_steps([shop], {})).value == "Bergen"


def test_what_databases_and_containers_give_reaches_the_model():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    joined = database.execute("select 1 as id, 2 as id").fetchall()
    database.close()
    row = namedtuple("Row", "item units")("rope", 4)
    results = [joined, row, {"a": 1}.items(), SimpleNamespace(a=1), memoryview(b"a"), UserString("text")]
    expected = [[[["id", 1], ["id", 2]]], {"item": "rope", "units": 4}, [["a", 1]], {"a": 1}, "YQ==", "text"]
    assert json.loads(result_text(results, "stock")) == expected
    for rows in (pd.DataFrame([row]).itertuples(index=False), pa.Table.from_pylist([row._asdict()])):
        assert json.loads(result_text(rows, "stock")) == [{"item": "rope", "units": 4}]
    with pytest.raises(ToolError, match="a list that holds a Connection"):
        result_text([database], "stock")
