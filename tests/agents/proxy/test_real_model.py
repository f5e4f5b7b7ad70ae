from typing import Protocol

import pytest
from pydantic import BaseModel

from codeagent import ProxyAgent, get_model
from tests.support.real_models import small_model_folder


class Person(BaseModel):
    name: str
    age: int


class People(Protocol):
    def extract(self, text: str) -> Person:
        """The person in the text."""


def test_a_small_real_model_implements_a_method():
    pytest.importorskip("mistralrs")
    agent = ProxyAgent(People, get_model(f"local:{small_model_folder()}", max_tokens=60), temperature=0)
    agent.add_example(Person(name="Tom", age=7), lambda p: p.extract("Tom is 7."))
    assert agent.create().extract("Maria is 34 years old.") == Person(name="Maria", age=34)
    assert agent.metrics["extract"].tokens > 50
