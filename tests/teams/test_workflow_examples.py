from tests.agents.proxy.test_examples import printed_by
from tests.support.model_server import ModelServer


def test_refunds(tmp_path):
    with ModelServer('{"order": 4417, "dollars": 80}', "It is on its way.") as server:
        printed = printed_by("workflow_refunds.py", server, tmp_path)
    assert printed.startswith("Approving refund(order=4417, dollars=80.0)\nPaying $80.00 for order 4417")
    assert "It is on its way.\nflowchart TD" in printed


def test_briefing(tmp_path):
    with ModelServer("A reason.", "A reason.", "Open.") as server:
        assert printed_by("plan_briefing.py", server, tmp_path).endswith("verdict: completed\nOpen.\n")
