"""Two keys in a request that the input's type would read as one."""

import json
from typing import Protocol

import pytest

from codeagent import InputError, ProxyAgent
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
