"""Two keys in a request that the input's type would read as one."""

import json
from enum import Enum
from typing import Annotated, Protocol

import pytest
from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from codeagent import InputError, ParsedAgent, ProxyAgent
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel
from tests.support.serving import mounted, streamed

SAME, DISTINCT = {"1": 5, "01": 6}, {"1": 5, "02": 6}


@workflow
def total(counts: dict[int, int], run):
    yield from ()
    return sum(counts.values())


def test_a_workflow_refuses_them_however_it_is_called():
    assert total.answer(DISTINCT) == 11
    with pytest.raises(InputError, match="'1' and '01' mean the same"):
        total.answer(SAME)
    with mounted(total) as client:
        assert client.post("/run", json={"input": DISTINCT}).json()["output"] == 11
        refused = client.post("/run", json={"input": SAME})
        assert refused.status_code == 422 and "input: The keys '1' and '01' mean the same" in refused.text
        assert streamed(client, json.dumps(DISTINCT))[-1]["type"] == "RUN_FINISHED"
        with pytest.raises(AssertionError, match="mean the same"):
            streamed(client, json.dumps(SAME))


def test_a_served_method_refuses_them():
    class Stock(Protocol):
        def total(self, counts: dict[int, int]) -> int: ...

    with mounted(ProxyAgent(Stock, model=ScriptedModel(["11"]))) as client:
        assert "mean the same" in client.post("/total", json={"counts": SAME}).text
        assert client.post("/total", json={"counts": DISTINCT}).json() == 11


def taking(kind):
    def echo(value: kind, run):
        yield from ()
        return value

    return workflow(echo)


class Lookaround(BaseModel, regex_engine="python-re"):
    counts: dict[Annotated[str, Field(pattern="^(?!_)")], int]


class Kind(Enum):
    whole = int


def test_the_check_changes_no_other_verdict():
    summed = BeforeValidator(lambda counts: {1: sum(counts.values())})
    assert taking(Annotated[dict[int, int], summed]).answer(SAME) == {1: 11}
    assert taking(dict[Kind, int]).answer({Kind.whole: "1"}) == {Kind.whole: 1}
    assert taking(Lookaround).answer({"counts": SAME}) == Lookaround(counts=SAME)
    assert ParsedAgent(Lookaround, ScriptedModel([json.dumps({"counts": SAME})])).answer("?").obj.counts == SAME
    with pytest.raises(InputError, match="pattern"):
        taking(Lookaround).answer({"counts": {"_a": 1}})


def test_keys_in_a_body_are_read_as_json():
    with mounted(taking(dict[StrictInt, int])) as client:
        assert "mean the same" in client.post("/run", json={"input": SAME}).text
