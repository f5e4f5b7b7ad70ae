from __future__ import annotations

import functools
import pickle
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from codeagent import ChatAgent, ConfigurationError, RunContext, Tool, ToolError, tool
from codeagent.core.effects import CallTool
from codeagent.core.sync_driver import finish
from codeagent.testing import ScriptedModel
from codeagent.tools import as_tool
from codeagent.tools.names import identifiers, is_portable


class Place(BaseModel):
    city: str


def book(
    place: Place, day: date, ctx: RunContext[str], seats: Annotated[int, Field(ge=1)] = 1, kind: Literal["a"] = "a"
):
    return place, day, seats, ctx.context


def test_the_schema_comes_from_the_signature_and_hides_the_context():
    assert tool(book).spec.parameters == {
        "type": "object",
        "$defs": {
            "Place": {
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
                "title": "Place",
                "type": "object",
            }
        },
        "properties": {
            "place": {"$ref": "#/$defs/Place"},
            "day": {"type": "string", "format": "date"},
            "seats": {"type": "integer", "minimum": 1, "default": 1},
            "kind": {"type": "string", "const": "a", "default": "a"},
        },
        "required": ["place", "day"],
        "additionalProperties": False,
    }


def test_arguments_arrive_as_their_annotated_types():
    outcome = finish(tool(book).invoke(CallTool("book", ({"city": "Oslo"},), {"day": "2030-01-02"}), RunContext("me")))
    assert outcome.value == (Place(city="Oslo"), date(2030, 1, 2), 1, "me")


@pytest.mark.parametrize(
    "docstring",
    [
        "Ship it.\n\nArgs:\n    to: Where it goes.\n\nNote:\n    Never on Sunday.",
        "Ship it.\n\nParameters\n----------\nto : str\n    Where it goes.\n\nNotes\n-----\nNever on Sunday.",
        "Ship it.\n\nNever on Sunday.\n\n:param to: Where it goes.\n:type to: str",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_parameters_leave_the_docstring_and_nothing_else_does(docstring):
    def ship(to: str): ...

    ship.__doc__ = docstring
    spec = tool(ship).spec
    assert spec.parameters["properties"]["to"]["description"] == "Where it goes."
    assert spec.description.startswith("Ship it.") and spec.description.endswith("Never on Sunday.")
    assert "Where it goes" not in spec.description
    described = tool(ship, description="Mine.").spec
    assert (described.description, described.parameters) == ("Mine.", spec.parameters)


def test_every_kind_of_parameter():
    def odd(first: int, /, schema: str, *rest: int, _id: int = Field(7, description="Id."), **more: float):
        return first, schema, rest, _id, more

    assert finish(tool(odd).call_steps([], {"first": "1", "schema": "s", "x": 2})).value == (1, "s", (), 7, {"x": 2.0})
    assert finish(tool(odd).call_steps([1, "s", "3"], {"_id": 4})).value == (1, "s", (3,), 4, {})
    schema = tool(odd).spec.parameters
    assert (list(schema["properties"]), schema["additionalProperties"]) == (["first", "schema", "_id"], True)


def test_what_a_partial_or_the_run_fills_in_cannot_be_seen_or_set():
    def search(query: str, ctx: RunContext, key: str, **filters):
        return key

    bound = tool(functools.partial(search, key="secret"))
    assert "secret" not in repr(bound.spec) and str(bound.signature) == "(query: str, **filters)"
    assert finish(bound.call_steps(["q"], {})).value == "secret"
    for name in ("key", "ctx"):
        with pytest.raises(ToolError, match=f"unexpected keyword argument '{name}'"):
            bound.bind(["q"], {name: "mine"})


@dataclass
class Ticket:
    due: date


class Shop:
    def __init__(self, rate=2):
        self.rate = rate

    def __call__(self, place: Place):
        return place.city

    @tool(timeout=5)
    def price(self, count: int) -> int:
        """The price."""
        return count * self.rate


@tool(requires_approval=True)
def wipe(disk: str):
    return disk


def test_classes_objects_methods_and_builtins_are_tools():
    assert finish(tool(Ticket).call_steps(["2030-01-02"], {})).value == Ticket(date(2030, 1, 2))
    assert finish(tool(Shop()).call_steps([{"city": "Oslo"}], {})).value == "Oslo"
    price = Shop(3).price
    assert (price(2), finish(price.call_steps(["2"], {})).value, price.timeout, price.spec.description) == (
        6,
        6,
        5,
        "The price.",
    )
    assert finish(tool(max).call_steps([1, 2], {})).value == 2


@pytest.mark.parametrize("wrap", [as_tool, tool, Tool])
def test_a_renamed_tool_keeps_its_approval(wrap):
    assert wipe.spec.name == "wipe"
    renamed = wrap(wipe, name="erase")
    assert (renamed.spec.name, wipe.spec.name, str(renamed.signature)) == ("erase", "wipe", "(disk: str)")
    assert finish(renamed.call_steps(["c"], {})).error_type == "PermissionError"


def test_tools_pickle_with_their_options_even_after_use():
    originals = [wipe, Shop(3).price, as_tool(wipe, "erase"), tool(book)]
    specs = [each.spec for each in originals]
    copies = pickle.loads(pickle.dumps(originals))
    assert [each.spec for each in copies] == specs
    assert (copies[0].requires_approval, copies[1](2), copies[1].timeout) == (True, 6, 5)


def test_a_tool_in_a_script_pickles_by_name_and_by_value():
    start = "import pickle, sys, cloudpickle; from codeagent import tool\n"
    script = start + "@tool\ndef one(): return 1\nassert pickle.loads(pickle.dumps(one))() == 1\n"
    sent = subprocess.check_output([sys.executable, "-c", script + "sys.stdout.buffer.write(cloudpickle.dumps(one))"])
    assert finish(pickle.loads(sent).call_steps([], {})).value == 1


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (lambda: [lambda: 1], "cannot name a tool"),
        (lambda: [book, tool(wipe, name="book")], "Two tools are named 'book'"),
        (lambda: ["book"], "not callable"),
        (lambda: [tool(book, timeout=0)], "positive number"),
    ],
)
def test_mistakes_are_refused_when_the_agent_is_built(tools, message):
    with pytest.raises(ConfigurationError, match=message):
        ChatAgent(ScriptedModel([]), tools=tools())


def test_types_that_cannot_be_described_are_named():
    def local(thing: Missing): ...  # noqa: F821
    def opaque(shop: Shop): ...

    assert "'Missing' is not defined" in ChatAgent(ScriptedModel([]), tools=[local]).run("Hi").error.message
    assert "no JSON form" in ChatAgent(ScriptedModel([]), tools=[opaque]).run("Hi").error.message


@given(st.lists(st.text("a_-.1é", max_size=3) | st.sampled_from(["from", "from_", "x" * 70, "x" * 71])))
def test_any_names_get_distinct_identifiers(names):
    mapping = identifiers(names)
    assert sorted(mapping.values()) == sorted(set(names))
    for new, old in mapping.items():
        assert is_portable(new) and eval(f"lambda {new}: 1")
        assert new == old or not (old.isidentifier() and is_portable(old)) or old == "from"


def test_an_agent_that_is_given_as_a_tool_is_told_how():
    with pytest.raises(ConfigurationError, match=r"agent\.as_tool\(\)"):
        ChatAgent(ScriptedModel(["Hi"]), tools=[ChatAgent(ScriptedModel(["Hi"]))])
