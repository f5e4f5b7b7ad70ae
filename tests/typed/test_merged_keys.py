"""Keys that a model's config merges, and dicts in a union, by each way in which a value comes in."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

import pytest
from pydantic import ConfigDict, Field, create_model
from typing_extensions import TypeAliasType

from codeagent import AgentError, parse, tool
from codeagent.teams import workflow
from codeagent.typed.convert import code_output_type, convert

Counts = TypeAliasType("Counts", dict[str, int])
SAME = {"1": 5, "01": 6}


@dataclass
class Shelf:
    counts: dict[str, int]


def as_reply(value, kind):
    return parse(json.dumps(value), kind)


def as_result_of_code(value, kind):
    return convert(value, code_output_type(kind))


def as_argument(value, kind):
    def take(value: kind): ...

    return tool(take).bind([value], {})["value"]


def as_input(value, kind):
    def echo(value: kind, run):
        yield from ()
        return value

    return workflow(echo).answer(value)


@pytest.fixture(params=[as_reply, as_result_of_code, as_argument, as_input])
def read(request):
    return request.param


def holding(kind, **config):
    return create_model("Holder", __config__=ConfigDict(**config), held=kind, spare=(kind | None, None))


@pytest.mark.parametrize(
    ("setting", "same"), [("str_to_lower", "A"), ("str_to_upper", "A"), ("str_strip_whitespace", "a ")]
)
@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (dict[str, int], dict),
        (Counts, dict),
        (list[dict[Annotated[str, Field(max_length=9)], int]], lambda each: [each]),
        (Shelf, lambda each: {"counts": each}),
    ],
)
def test_keys_that_a_config_merges_are_refused(read, setting, same, kind, wrap):
    holders = list[holding(kind, **{setting: True})]
    assert read([{"held": wrap({"a": 5, "b": 6})}], holders)
    with pytest.raises(AgentError, match="mean the same"):
        read([{"held": wrap({"a": 5, same: 6})}], holders)


def test_a_config_reaches_neither_another_model_nor_untyped_keys(read):
    both = {"A": 5, "a": 6}
    assert read({"held": {"held": both}}, holding(holding(dict[str, int]), str_to_lower=True)).held.held == both
    assert read({"held": both}, holding(dict[Any, int], str_to_lower=True)).held == both


@pytest.mark.parametrize(
    "kind", [dict[int, int] | dict[str, int], dict[str, int] | dict[int, int], dict[int, int] | dict[str, int] | None]
)
def test_a_union_that_keeps_both_keys_takes_them(read, kind):
    assert read(SAME, kind) == SAME
    assert read({"held": SAME}, holding(kind)).held == SAME


@pytest.mark.parametrize(
    "kind",
    [
        defaultdict[int, int],
        dict[int, int] | dict[str, bool],
        dict[str, Annotated[int, Field(gt=9)]] | dict[int, int],
        Annotated[dict[int, int] | dict[str, int], Field(union_mode="left_to_right")],
    ],
)
def test_a_type_that_would_lose_a_value_refuses_them(read, kind):
    with pytest.raises(AgentError):
        read(SAME, kind)
