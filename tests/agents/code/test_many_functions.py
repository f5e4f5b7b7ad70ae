"""A CodeAgent with more functions than its prompt describes."""

import pytest
from pydantic import BaseModel

from codeagent import CodeAgent, CodeFailed, tool
from codeagent.store import journalled
from codeagent.testing import ScriptedModel


class Order(BaseModel):
    number: int
    total: float


def report(year: int) -> list[Order]:
    """Read a report."""
    return []


def refund(order: Order) -> float:
    """Give a customer their money back."""
    return order.total


def reports(count):
    return [tool(report, name=f"report_{n}") for n in range(count)]


CALL = "```python\nresult = refund({'number': 7, 'total': 9.5})\n```"


def system_prompt(question, **options):
    return CodeAgent(ScriptedModel([]), **options).chat_messages(question)[0].text


def test_a_type_is_described_once_among_few_functions():
    prompt = system_prompt("?", tools=[*reports(3), refund])
    assert (prompt.count("def "), prompt.count("Order has"), "search_functions" in prompt) == (4, 1, False)


def test_the_functions_that_match_the_question_are_described_and_all_are_named():
    prompt = system_prompt("Refund the money, and read a report.", tools=[*reports(100), refund], symbols={"vat": 25})
    assert (prompt.count("def "), prompt.count("Order has")) == (10, 1)
    assert all(text in prompt for text in ("def refund(", "report_99", "vat: int"))


@pytest.mark.parametrize("options", [{}, {"output_type": float, "private": True}])
@pytest.mark.parametrize(
    "search", ['search_functions("money back")', "```python\nprint(search_functions('refund'))\n```"]
)
def test_the_model_asks_for_another(driver, tmp_path, search, options):
    model = ScriptedModel([search, CALL])
    agent = CodeAgent(model, tools=[*reports(100), refund], store=tmp_path / "runs.db", **options)
    response = driver.run(agent, "Undo purchase 7.")
    assert response.unwrap().value == agent.replay(response.run_id).unwrap().value == 9.5
    assert "def refund(" not in model.requests[0].messages[0].text
    assert all(text in model.requests[1].messages[-1].text for text in ("def refund(", "Order has"))


def test_the_methods_of_a_large_client_are_searched_too():
    methods = {f"report_{n}": lambda self, year: [] for n in range(60)} | {"undo": lambda self, number: 1}
    client = type("Shop", (), {"__doc__": "Amounts are in euros.", **methods})()
    prompt = system_prompt("Undo the purchase.", symbols={"shop": client})
    assert (prompt.count("def "), "def shop.undo(" in prompt, "in euros" in prompt) == (1, True, True)


def test_searching_comes_to_an_end():
    model = ScriptedModel(lambda _: 'search_functions("zebra")')
    with pytest.raises(CodeFailed):
        CodeAgent(model, tools=reports(50), fix_iterations=0, fix_retries=0).answer("?")
    assert len(model.requests) == 9


def test_a_run_that_was_stored_before_there_was_a_search_is_told_of_every_function(tmp_path, monkeypatch):
    monkeypatch.setattr(journalled, "JOURNAL_FORMAT", 2)
    model = ScriptedModel([CALL])
    CodeAgent(model, tools=[*reports(50), refund], store=tmp_path / "runs.db").answer("?")
    assert model.requests[0].messages[0].text.count("def ") == 51
