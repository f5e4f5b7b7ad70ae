"""The marks that hide a field, on a TypedDict."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Annotated, Generic, NotRequired, Protocol, TypeVar

import pytest
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from codeagent import ChatAgent, CodeAgent, ProxyAgent, tool
from codeagent.core import async_driver
from codeagent.testing import ScriptedModel, calls
from tests.support.code import writes

T = TypeVar("T")


class User(TypedDict):
    name: str
    hash: Annotated[str, Field(exclude=True)]
    token: NotRequired[Annotated[str, Field(repr=False)]]
    key: NotRequired[SecretStr]
    note: Annotated[str, Field(exclude_if=lambda note: "canary" in note)]


class Page(TypedDict, Generic[T]):
    rows: list[T]


class Team(BaseModel):
    users: list[User]


@dataclass(frozen=True)
class Login:
    user: User | None
    host: str = "web"


ADA = {"name": "ada", "hash": "canary", "token": "canary", "key": SecretStr("canary"), "note": "canary"}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (User, ADA),
        (list[User] | None, [ADA]),
        (dict[str, tuple[int, User]], {"a": (1, ADA)}),
        (Page[User], {"rows": [ADA]}),
        (Team, Team(users=[ADA])),
        (list[Login], [Login(ADA)]),
        (Iterator[User], iter([ADA])),
    ],
)
def test_a_model_reads_a_result_without_them(kind, value):
    def find() -> kind:
        return value

    model = ScriptedModel([calls(("find", {})), "Done."])
    ChatAgent(model, tools=[find]).answer("?")
    assert '{"name": "ada"}' in model.requests[1].messages[-1].parts[0].content
    assert len(ADA) == 5


def test_an_async_iterator_loses_them():
    async def users() -> AsyncIterator[User]:
        yield ADA

    async def read():
        return [each async for each in (await async_driver.finish(tool(users).call_steps((), {}))).value]

    assert asyncio.run(read()) == [{"name": "ada"}]


def test_they_reach_neither_the_sandbox_nor_the_prompt():
    def find() -> User:
        return ADA

    model = writes("result = repr([find(), login])")
    shown = CodeAgent(model, symbols={"find": find, "login": Login(ADA)}, output_type=str).answer("?").value
    assert shown == "[{'name': 'ada'}, Login(host='web')]"
    prompt = model.requests[0].messages[0].text
    assert ("name: str" in prompt, "hash" in prompt, "canary" in prompt) == (True, False, False)


def test_a_proxys_argument_loses_them():
    class Greeter(Protocol):
        def greet(self, *users: User) -> str: ...

    model = ScriptedModel(["Hello."])
    ProxyAgent(Greeter, model).create().greet(ADA)
    assert '"users": [{"name": "ada"}]' in model.requests[0].messages[-1].text
