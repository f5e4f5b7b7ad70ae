"""Two keys of an argument that validation would read as one."""

from collections.abc import Callable
from datetime import date

import pytest
from pydantic import BaseModel, Field

from codeagent import ChatAgent, ToolError, tool
from codeagent.testing import ScriptedModel, calls
from codeagent.typed.context import as_in_format

SAME = {"1": 5, "01": 6}


class Building(BaseModel):
    rooms: dict[int, int] = Field({}, alias="Rooms")
    wings: list["Building"] = []


def taking(kind):
    def take(value: kind, then: Callable[[], None] | None = None):
        return value

    return tool(take)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (dict[int, int] | None, SAME),
        (dict[date, int], {date(2025, 1, 2): 5, "2025-01-02": 6}),
        (dict[str, tuple[str, dict[int, int]]], {"a": ["b", SAME]}),
        (Building, {"wings": [{"Rooms": SAME}]}),
    ],
)
def test_they_are_refused_at_any_depth_except_in_an_old_run(kind, value):
    with pytest.raises(ToolError, match="mean the same"):
        taking(kind).bind([value], {})
    assert as_in_format(3, taking(kind).bind, [value], {})


@pytest.mark.parametrize(
    ("kind", "value"), [(dict[int, int], {"1": 5, "2": 6}), (dict[int | str, int], {1: 5, "1": 6})]
)
def test_keys_that_differ_are_kept(kind, value):
    assert list(taking(kind).bind([value], {})["value"].values()) == [5, 6]


def test_the_model_is_told_and_the_tool_does_not_run():
    def stock(counts: dict[int, int]):
        raise AssertionError

    model = ScriptedModel([calls(("stock", {"counts": SAME})), "Done."])
    ChatAgent(model, tools=[stock]).answer("x")
    assert "counts: The keys '1' and '01' mean the same" in model.requests[1].messages[-1].parts[0].content
