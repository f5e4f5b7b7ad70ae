from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
from pydantic import SecretStr

from codeagent import CodeAgent, ConfigurationError, ErrorCode, Limits, RunContext, ToolError, tool
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, told, writes


class Bank:
    def __init__(self):
        self.charges = []

    def charge(self, amount: float) -> int:
        """Charge the card, and give the receipt's number."""
        self.charges.append(amount)
        return len(self.charges)

    def total(self) -> float:
        return sum(self.charges)


@pytest.fixture
def bank():
    return Bank()


def solve(driver, bank, *replies, **options):
    model = writes(*replies)
    options.setdefault("symbols", {"bank": bank})
    return driver.answer(CodeAgent(model=model, output_type=list, **options), "?"), model


def test_a_fix_gets_recorded_results_and_nobody_is_charged_twice(driver, bank):
    result, model = solve(
        driver,
        bank,
        "bank.charge(5)\nbank.charge(5)\n1 / 0",
        "bank.charge(amount=5.0)\n1 / 0",
        "result = [bank.charge(5), bank.charge(5), bank.charge(5), bank.charge(7)]",
    )
    assert (result.value, bank.charges) == ([1, 2, 3, 4], [5, 5, 5, 7])
    assert "bank.charge(5) -> 1\nbank.charge(5) -> 2" in told(model)


def test_undoing_failed_code_does_not_repeat_the_calls_of_earlier_steps(driver, bank):
    result, _ = solve(driver, bank, "first = bank.charge(1)", "1 / 0", "result = [first, bank.charge(1)]")
    assert (result.value, bank.charges) == ([1, 2], [1, 1])


def test_a_restart_and_the_fallback_know_of_earlier_calls(driver, bank):
    fallback = writes("result = [bank.charge(1), bank.charge(2)]")
    replies = ["bank.charge(1)", "bank.charge(2)\n1 / 0", "bank.charge(1)\n1 / 0"]
    result, model = solve(driver, bank, *replies, fix_iterations=0, fallback_model=fallback)
    assert (result.value, bank.charges) == ([1, 2], [1, 2])
    assert "bank.charge(1) -> 1\nbank.charge(2) -> 2" in told(model)
    assert "bank.charge(1) -> 1\nbank.charge(2) -> 2" in told(fallback)


def test_a_wrong_result_does_not_charge_twice_either(driver, bank):
    result, _ = solve(driver, bank, "result = bank.charge(5)", "result = [bank.charge(5)]")
    assert (result.value, bank.charges) == ([1], [5])


def test_calls_in_another_order_give_neither_a_second_charge_nor_a_stale_result(driver, bank):
    result, model = solve(
        driver,
        bank,
        "bank.total()\nbank.charge(5)\n1 / 0",
        "bank.charge(5)\nresult = [bank.total()]",
        "bank.total()\nbank.charge(5)\nresult = [bank.total()]",
    )
    assert (result.value, bank.charges) == ([5], [5])
    assert "Keep that order" in told(model)


def test_a_new_call_does_not_leave_a_repeated_one_stale(driver, bank):
    fixes = ["bank.charge(5)\nresult = [bank.total()]", "bank.total()\nbank.charge(5)\nresult = [bank.total()]"]
    result, _ = solve(driver, bank, "bank.total()\n1 / 0", *fixes)
    assert (result.value, bank.charges) == ([5], [5])


def test_a_function_without_side_effects_is_read_again_after_a_change(driver, bank):
    tools = [bank.charge, tool(bank.total, side_effects=False)]
    result, _ = solve(driver, bank, "total()\n1 / 0", "charge(5)\nresult = [total()]", tools=tools, symbols={})
    assert result.value == [5]


def test_a_call_that_failed_is_made_again(driver):
    outcomes = [ToolError("try later"), 3]

    def flaky():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    result, model = solve(driver, None, "result = [flaky()]", "result = [flaky()]", symbols={"flaky": flaky})
    assert result.value == [3]
    assert "try later" in told(model)


def test_a_record_is_not_changed_by_the_function_that_gave_it(driver):
    basket = []

    def add(item: str) -> list[str]:
        basket.append(item)
        return basket

    result, _ = solve(driver, None, "a = add('a')\nb = add('b')", "1 / 0", "result = [a, b]", symbols={"add": add})
    assert result.value == [["a"], ["a", "b"]]


def test_a_step_that_cannot_be_rerun_is_reported_and_its_calls_are_not_repeated(driver, bank, changing, no_forks):
    result, model = solve(
        driver,
        bank,
        "assert not flag.read_text()\nbank.charge(1)",
        "touch()\n1 / 0",
        "result = [0]",
        "result = [bank.charge(1)]",
        symbols={"bank": bank, **changing},
    )
    assert (result.value, bank.charges) == ([1], [1])
    assert "is gone" in told(model)


@dataclass
class Order:
    amount: float
    id: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize(
    ("kind", "first", "second", "calls"),
    [
        (Order, "{'amount': 5}", "{'amount': 5}", 1),
        (float, "5", "'5'", 1),
        (dict, "{'a': 1, 'b': float('nan')}", "{'b': float('nan'), 'a': 1}", 1),
        (object, "pd.Series([1])", "pd.Series([1])", 1),
        (object, "pd.Series([1], [7])", "pd.Series([1], [8])", 2),
        (SecretStr, "'ada'", "'bob'", 2),
        (float, "float('inf')", "-float('inf')", 2),
        (object, "True", "1", 2),
    ],
)
def test_calls_are_the_same_only_if_their_arguments_are(kind, first, second, calls):
    made = []

    def send(value: kind) -> int:
        made.append(value)
        return len(made)

    model = writes(f"send({first})\n1 / 0", f"result = send({second})", f"send({first})\nresult = send({second})")
    assert CodeAgent(model, output_type=int, tools=[send]).answer("?").value == len(made) == calls
    assert ("was not made" in told(model)) == (calls == 2)


@pytest.fixture
def changing(tmp_path):
    """Symbols for code that runs differently once `touch` has been called."""
    flag = tmp_path / "flag"
    flag.write_text("")
    return {"flag": flag, "touch": lambda: flag.write_text("x")}


def test_a_step_rerun_in_another_order_gets_each_calls_own_result(driver, bank, changing, no_forks):
    look = "receipts = dict(sorted((n, bank.charge(n)) for n in sorted([5, 7], reverse=bool(flag.read_text()))))"
    replies = look, "touch()\n1 / 0", "result = [receipts[5], receipts[7]]"
    result, _ = solve(driver, bank, *replies, symbols={"bank": bank, **changing})
    assert (result.value, bank.charges) == ([1, 2], [5, 7])


def test_a_step_that_passes_the_time_is_kept_without_a_second_call(driver, bank):
    result, _ = solve(driver, bank, "import time\nn = bank.charge(time.time())", "1 / 0", "result = [n]")
    assert (result.value, len(bank.charges)) == ([1], 1)


def test_code_never_runs_without_its_prefix(driver, changing, no_forks):
    prefix = "rows = rows[:1]\nif flag.read_text(): note()"
    symbols = {"rows": ["mine", "theirs"], "note": lambda: None, **changing}
    replies = "touch()\n1 / 0", "result = rows", "result = rows"
    result, model = solve(driver, None, *replies, symbols=symbols, code_prefix=prefix, private=True)
    assert result.value == ["mine"]
    assert "is gone" in told(model)


def test_host_functions_get_the_context_and_keep_their_secrets(driver):
    async def whoami(run: RunContext[str]) -> str:
        return run.context

    def broken():
        raise OSError("password=hunter2")

    model = writes("broken()", "result = whoami()")
    response = driver.run(CodeAgent(model, output_type=str, tools=[whoami, broken]), "?", context="ada")
    assert response.unwrap().value == "ada"
    assert [use.name for use in response.tool_calls] == ["broken", "whoami"]
    assert "OSError" in told(model)
    assert "hunter2" not in everything_sent(model)
    assert "RunContext" not in everything_sent(model)


def test_limits_and_approval_see_host_calls(driver, bank):
    agent = CodeAgent(writes("while True: bank.charge(1)"), symbols={"bank": bank}, limits=Limits(tool_calls=3))
    assert driver.run(agent, "?").error.code == ErrorCode.AGENT_LIMIT_EXCEEDED
    assert bank.charges == [1, 1, 1]

    guarded = tool(bank.charge, requires_approval=lambda arguments: arguments["amount"] > 10)
    model = writes("charge(99)", "charge(2)")
    assert driver.answer(CodeAgent(model, tools=[guarded]), "?").value == 4
    assert "not approved" in told(model)


def test_a_program_runs_on_other_data_and_really_calls_its_functions(driver, bank, df):
    result, _ = solve(driver, bank, "result = [bank.charge(df.fare.sum())]", symbols={"bank": bank, "df": df})
    with pytest.raises(ConfigurationError, match=r"run\(bank="):
        result.program.run()
    with pytest.raises(ConfigurationError, match="no input 'data'"):
        result.program.run(bank=bank, data=df)
    assert driver.call(result.program, "run", bank=bank, df=df.head(1)).value == [2]
    assert bank.charges == [9, 1]
    assert result.program.run(bank=bank, df=df.assign(fare="text")).error.code == ErrorCode.INVALID_INPUT


@pytest.mark.parametrize("tags", ["[THINK] [/THINK]", "<thought> </thought>", "<think> </think>"])
def test_code_drafted_in_reasoning_does_not_run(tags):
    (start, end), charges = tags.split(), []
    reply = f"{start}\n```python\ncharge(500)\n```\n{end}\n```python\ncharge(5)\nresult = 1\n```"
    CodeAgent(ScriptedModel([reply]), symbols={"charge": lambda amount: charges.append(amount)}).answer("Charge 5.")
    assert charges == [5]
