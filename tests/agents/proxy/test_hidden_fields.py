"""An argument's hidden fields reach neither the model nor compiled code."""

from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated, Protocol

import PIL.Image
import pytest
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from codeagent import ImageResponse, ProxyAgent
from codeagent.agents.proxy.saved import data_hash
from codeagent.core.messages import Image
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, told, writes


def canary():
    return "canary"  # As a plain default, it would be in the description of the type.


@dataclass
class Login:
    name: str
    password: str = field(default_factory=canary, repr=False)
    token: Annotated[str, Field(exclude=True)] = field(default_factory=canary)


class Account(BaseModel):
    name: str
    password: str = Field(default_factory=canary, repr=False)
    token: str = Field(default_factory=canary, exclude=True)
    key: SecretStr = Field(default_factory=lambda: SecretStr("canary"))


class Team(BaseModel):
    logins: list[Login]


class Row(TypedDict):
    name: str
    token: Annotated[str, Field(exclude=True)]


class Greeter(Protocol):
    def greet(self, whom: object) -> str: ...


@pytest.mark.parametrize(
    "whom",
    [
        Login("ada"),
        Account(name="ada"),
        Team(logins=[Login("ada")]),
        {"users": [Account(name="ada")]},
        deque([Login("ada")]),
        SimpleNamespace(login=Login("ada")),
    ],
)
def test_a_call_and_an_example_are_sent_without_them(whom):
    model = ScriptedModel(["Hello."])
    ProxyAgent(Greeter, model).add_example("Hi.", lambda p: p.greet(whom)).create().greet(whom)
    assert everything_sent(model).count('{"name": "ada"}') == 2
    assert "canary" not in everything_sent(model)


def test_the_answer_of_an_image_agent_keeps_its_image():
    model = ScriptedModel(["Hello."])
    ProxyAgent(Greeter, model).create().greet(ImageResponse("Ada", True, PIL.Image.new("RGB", (8, 8))))
    assert isinstance(model.requests[0].messages[-1].parts[-1], Image)


@pytest.mark.parametrize(("kind", "name"), [(Login, "whom.name"), (Account, "whom.name"), (Row, "whom['name']")])
def test_the_writer_of_code_is_shown_a_failed_example_without_them(tmp_path, kind, name):
    class Named(Protocol):
        def greet(self, whom: kind) -> str: ...

    model = writes("def greet(whom):\n    raise ValueError(whom)", f"def greet(whom):\n    return {name}")
    agent = ProxyAgent(Named, model)
    for each in ("ada", "bob"):
        agent.add_example(each, lambda p, each=each: p.greet(kind(name=each, token="canary")))
    agent.compile(directory=tmp_path)
    assert "greet(whom=" in told(model) and "ada" in told(model)
    assert "canary" not in everything_sent(model)


def test_they_still_count_in_the_key_of_saved_code():
    assert data_hash(Login("ada", "one")) != data_hash(Login("ada", "two"))
