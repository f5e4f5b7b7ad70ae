"""Agents that share a store."""

from codeagent import ChatAgent, ErrorCode
from codeagent.testing import ScriptedModel


def test_a_run_id_does_not_give_another_agents_answer(store, driver):
    french, german = (ChatAgent(ScriptedModel([word]), name=word, store=store) for word in ("Oui", "Ja"))
    driver.run(french, "Yes", run_id="r")
    assert driver.run(german, "Yes", run_id="r").error.code == ErrorCode.RUN_CONFLICT
    assert driver.run(french, "Yes", run_id="r").content == "Oui"
