import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel, SecretStr
from typing_extensions import TypedDict

from codeagent import CodeAgent, Describer
from codeagent.sandbox import expose
from tests.support.code import writes


def prompt(**symbols):
    (model := writes()).context_window = 16_000
    return CodeAgent(model, output_type=float, symbols=symbols).chat_messages("?")[0].text


def test_a_table_is_described_by_size_columns_types_and_categories():
    table = pd.DataFrame({"kind": ["b", "a"] * 10, "id": [f"n{n}" for n in range(20)], "size": [0.5, None] * 10})
    text = prompt(df=table)
    assert "20 rows" in text
    assert "'kind': str, one of 'a', 'b'" in text
    assert "'id': str, such as 'n0'" in text
    assert "'size': float, always 0.5; 10 missing" in text


def test_a_rare_category_is_not_hidden_by_the_sample():
    assert "'rare'" in prompt(df=pd.DataFrame({"kind": ["usual"] * 5000 + ["rare"]}))


def test_the_prompt_is_bounded_whatever_the_symbols():
    wide = pd.DataFrame(np.zeros((3, 2000)), columns=[f"sensor_{n}" for n in range(2000)])
    text = prompt(df=wide, text="x" * 10**6, rows=[{"a": "x" * 999}] * 10**4, odd=pd.DataFrame({0: [[1], {}]}))
    assert len(text) < 7000
    assert re.search(r"and (1\d\d\d) more \(\1 float\)", text)
    assert "sensor_1999" in text


def test_long_names_and_categories_stay_bounded_too():
    wordy = pd.DataFrame({f"{n} {'question ' * 30}": [f"{k} {'answer ' * 30}" for k in range(8)] for n in range(2000)})
    assert len(prompt(df=wordy)) < 10_000


def test_the_prefix_is_stable_across_questions_and_fixes(df):
    model = writes("1 / 0", "result = 1", "result = 2")
    agent = CodeAgent(model, output_type=int, symbols={"df": df})
    agent.answer("First?")
    agent.answer("Second?")
    first, fix, second = (request.messages for request in model.requests)
    assert first[:-1] == second[:-1]
    assert fix[: len(first)] == first


class Customer(BaseModel):
    name: str
    token: SecretStr


@dataclass
class Login:
    user: str
    password: str = field(repr=False)


class Shop:
    def find(self, name: str, limit: int = 3, key: str = "sk-live") -> list[Customer]:
        """Customers by name."""

    def wipe(self): ...


def test_functions_show_signatures_docstrings_and_fields_but_no_secrets():
    text = prompt(shop=expose(Shop(), "find"), login=Login("ada", "hunter2"))
    assert "def shop.find(name: str, limit: int = 3, key: str = ...) -> list[Customer]" in text
    assert "Customers by name." in text
    assert "Customer has name: str" in text
    assert ".user: str = 'ada'" in text
    assert not [word for word in ("wipe", "sk-live", "hunter2", "token", "password") if word in text]


def test_the_describer_can_be_replaced():
    class Terse(Describer):
        def describe_symbol(self, name, value, *, private):
            return f"<{name}>"

    assert "<n>" in CodeAgent(writes(), symbols={"n": 1}, describer=Terse()).chat_messages("?")[0].text


class Point(NamedTuple):
    x: int


class Place(TypedDict):
    at: Point


def test_named_tuples_typed_dicts_and_numpy_values_are_described():
    def locate() -> Place: ...

    text = prompt(locate=locate, rate=np.float64(0.25), wide=np.zeros(1, [(f"f{n}", "f8") for n in range(2000)]))
    assert "Place has at: Point" in text
    assert "Point has x: int" in text
    assert "0.25" in text
    assert len(text) < 3000
