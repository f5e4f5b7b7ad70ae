import json
import pickle
from pathlib import Path
from typing import Literal, Protocol

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent import ChatAgent, CodeAgent, ConfigurationError, ParsedAgent, ProxyAgent, Store, load_agent
from codeagent.identity import fingerprint
from codeagent.learning import Tuning
from codeagent.testing import ScriptedModel

FIXTURE = Path(__file__).with_name("fixtures") / "tuning_1.json"
EXAMPLES = [("My card is lost", "card"), ("Where is my refund?", "refund"), ("A refund for the café", "refund")]
TUNING = Tuning("Money that comes back is a refund.\nAll else is a card.", EXAMPLES, 2, "From 50% to 75%.")
Intent = Literal["card", "refund"]


def texts(agent, input):
    return [each.text for each in agent.chat_messages(input)]


def test_the_first_format_is_read_and_written(tmp_path):
    assert Tuning.load(FIXTURE) == TUNING
    assert TUNING.save(tmp_path / "new.json").read_bytes() == FIXTURE.read_bytes()


@given(st.text(), st.lists(st.tuples(st.text() | st.dictionaries(st.text(), st.integers()), st.none() | st.text())))
def test_any_tuning_comes_back(instructions, examples):
    tuning = Tuning(instructions, examples)
    assert Tuning.from_dict(json.loads(json.dumps(tuning.to_dict()))) == tuning


@pytest.mark.parametrize(
    ("text", "said"),
    [("notes", "Cannot read"), ("[]", "has the keys"), ('{"codeagent_tuning": 2}', "Upgrade")],
)
def test_another_file_is_neither_loaded_nor_overwritten(tmp_path, text, said):
    (file := tmp_path / "other.json").write_text(text)
    for use in (Tuning.load, TUNING.save):
        with pytest.raises(ConfigurationError, match=said):
            use(file)
    assert file.read_text() == text


def test_the_nearest_come_last_and_an_input_is_never_its_own_example():
    agent = ChatAgent(ScriptedModel([]), prompt="Own rule.", examples=[("Hi", "none")], tuning=FIXTURE)
    system, *turns = texts(agent, "Lost card")
    assert system == f"Own rule.\n\n{TUNING.instructions}"
    assert turns == ["Hi", "none", *EXAMPLES[1], *EXAMPLES[0], "Lost card"]
    assert texts(agent, "my  CARD is lost!")[3:-1:2] == [EXAMPLES[2][0], EXAMPLES[1][0]]


def test_an_example_that_is_too_long_is_left_out():
    agent = ChatAgent(ScriptedModel([]), tuning=Tuning(examples=[("card " * 500_000, "a"), ("b", "c")]))
    assert texts(agent, "card") == ["b", "c", "card"]


class Bank(Protocol):
    def intent(self, text: str) -> Intent: ...
    def reply(self, text: str) -> str: ...


def test_each_kind_of_agent_writes_its_own_examples():
    model = ScriptedModel([])
    assert texts(ParsedAgent(Intent, model, tuning=TUNING), "card")[-2] == '{"answer": "card"}'
    coder = CodeAgent(model, tuning=Tuning(examples=[("One?", "result = 1")]))
    assert texts(coder, "Two?")[-2] == "```python\nresult = 1\n```"
    tuning = Tuning(examples=[({"text": "Lost"}, "card")])
    methods = ProxyAgent(Bank, model, tuning={"intent": tuning}).method_agents()
    assert [len(texts(each, {"text": "Gone"})) for each in methods.values()] == [4, 2]
    with pytest.raises(ConfigurationError, match="for one method"):
        ProxyAgent(Bank, model, tuning=tuning)
    with pytest.raises(ConfigurationError, match=r"My card is lost.* does not fit"):
        ParsedAgent(int, model, tuning=TUNING).answer("card")


def test_a_stored_run_replays_and_its_thread_keeps_no_example(driver, tmp_path):
    with Store(tmp_path / "runs.db") as store:
        model = ScriptedModel(['{"answer": "card"}', '{"answer": "refund"}'])
        agent = ParsedAgent(Intent, model, store=store, tuning=TUNING)
        first, _ = (driver.run(agent, text, thread="t") for text in ("Lost card", "Refund"))
        assert [each.text for each in store.messages("t")][::2] == ["Lost card", "Refund"]
        for later in (TUNING, FIXTURE, Tuning("Other."), None):
            assert agent.replace(tuning=later).replay(first.run_id).unwrap().obj == "card"


def test_use_changes_no_identity():
    agent = ChatAgent(ScriptedModel([]), tuning=FIXTURE)
    before = fingerprint(agent)
    agent.chat_messages("card")
    assert before == fingerprint(agent) != fingerprint(agent.replace(tuning=None))
    assert pickle.loads(pickle.dumps(agent.tuning)) == TUNING


def test_an_agent_file_names_it(tmp_path):
    (file := tmp_path / "bank.yaml").write_text("version: 1\nkind: chat\ntuning: bank.json\n")
    with pytest.raises(ConfigurationError, match=r"(?s)bank.yaml.*Cannot read"):
        load_agent(file, model=ScriptedModel([]))
    TUNING.save(tmp_path / "bank.json")
    assert load_agent(file, model=ScriptedModel([])).tuning == TUNING
