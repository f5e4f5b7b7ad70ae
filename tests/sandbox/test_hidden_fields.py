"""Hidden fields and secrets reach neither a sandbox nor a model."""

import dataclasses
import json
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace
from typing import Annotated

import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, Secret, SecretBytes, SecretStr, computed_field

from codeagent import ChatAgent, CodeAgent, ConfigurationError
from codeagent.agents.symbol_descriptions import describe_symbol
from codeagent.core.execution import CallOutcome, HostCall
from codeagent.core.jsonable import jsonable, jsonable_for_a_model
from codeagent.core.messages import Message, ToolCall
from codeagent.sandbox import expose
from codeagent.sandbox.symbols import host_functions
from codeagent.sandbox.values import dumps_for_guest
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from tests.support.code import everything_sent, told, writes
from tests.support.runtimes import run, value_of

CANARY = "hunter2"


class User(BaseModel):
    name: str = "ada"
    pw_hash: str = Field(CANARY, exclude=True)
    pw_salt: str = Field(CANARY, repr=False, alias="pwSalt")
    pw_text: SecretStr = SecretStr(CANARY)
    pw_bytes: SecretBytes = SecretBytes(CANARY.encode())
    pw_any: Secret[list[str]] = Secret([CANARY])
    pw_keys: dict[str, list[SecretStr]] = {"a": [SecretStr(CANARY)]}

    @computed_field(repr=False)
    def pw_hint(self) -> str:
        return self.pw_hash

    def greet(self) -> str:
        return "hello"


@dataclasses.dataclass
class Plain:
    name: str = "ada"
    pw_hash: str = dataclasses.field(default=CANARY, repr=False)
    pw_salt: Annotated[str, Field(exclude=True)] = CANARY


@dataclasses.dataclass
class Dumping(Plain):
    def to_dict(self):
        return dataclasses.asdict(self)


@pydantic.dataclasses.dataclass
class Checked:
    name: str = "ada"
    pw_hash: str = Field(CANARY, exclude=True)


class Conditional(BaseModel):
    name: str = "ada"
    pw_hash: str = Field(CANARY, exclude_if=bool)


class Holder(BaseModel):
    it: object


@dataclasses.dataclass
class Box:
    it: object


RECORDS = [User(), Plain(), Dumping(), Checked(), Conditional()]
WRAPPERS = [
    lambda it: [1, it],
    lambda it: {1: 0, 2: it},
    lambda it: OrderedDict(a=it),
    lambda it: deque([it]),
    lambda it: Holder(it=it),
    RootModel[object],
    Box,
    namedtuple("Row", "it"),
]


def get_user(id: int = 1) -> User:
    return User()


@given(st.sampled_from(RECORDS), st.lists(st.sampled_from(WRAPPERS), max_size=4))
def test_nothing_hidden_is_sent_or_shown_at_any_depth(value, wrappers):
    for wrap in wrappers:
        value = wrap(value)
    sent = [str(dumps_for_guest(value)), json.dumps(jsonable_for_a_model(value))]
    shown = [describe_symbol("v", value, private=False), HostCall("f", (), {}).with_outcome(CallOutcome(value))]
    assert all("ada" in text for text in sent)
    assert not [text for text in sent + shown if CANARY in text]


@pytest.mark.parametrize("value", [pd.DataFrame({"u": [User()]}), pd.Series([Plain()]), SimpleNamespace(it=User())])
def test_nor_from_a_table_or_a_namespace(value):
    assert CANARY.encode() not in dumps_for_guest(value)
    assert CANARY not in describe_symbol("v", value, private=False)
    assert CANARY not in HostCall("f", (), {}).with_outcome(CallOutcome(value))


def test_the_users_own_json_keeps_its_fields():
    assert jsonable(Plain())["pw_hash"] == jsonable(User())["pwSalt"] == CANARY


@pytest.mark.parametrize("read", ["user.pw_hash", "get_user()['pw_salt']", "user.model_dump()['pw_text']"])
def test_reading_one_says_why_it_is_missing(runtime, read):
    done = run(runtime, f"print(user, get_user())\n{read}", user=User(), get_user=get_user)
    assert done.stdout == "User(name='ada') User(name='ada')\n"
    assert "stays on the host" in done.error.message


@pytest.mark.parametrize(
    "argument", ["user", "[user]", "dataclasses.replace(user, name='bo')", "user.model_dump() | {'name': 'bo'}"]
)
def test_a_record_that_lacks_fields_cannot_overwrite_the_whole_one(runtime, argument):
    saved = []
    error = run(runtime, f"import dataclasses\nsave({argument})", user=Plain(), save=saved.append).error
    assert (error.type, saved) == ("TypeError", [])
    assert "without its hidden pw_hash, pw_salt" in error.message


def test_a_value_says_what_it_lacks_and_the_codes_own_classes_lose_nothing(runtime):
    code = "import dataclasses as d\n@d.dataclass\nclass Own:\n    key: int = d.field(repr=False)\nuser, Own(1)"
    user, own = value_of(runtime, code, user=Plain())
    assert (user, user.withheld, own) == ({"name": "ada"}, ("pw_hash", "pw_salt"), {"key": 1})


def test_an_answer_is_not_filled_with_defaults(runtime):
    model = writes("result = user", "raise NoAnswer('no')")
    CodeAgent(model, runtime=runtime, symbols={"user": Plain(pw_hash="real")}, output_type=Plain).run("?")
    assert "not a whole Plain" in told(model, 1)


def test_no_model_and_no_replay_sees_them(runtime, driver, tmp_path):
    model = writes("print(get_user(1), users)\n1 / 0", "result = get_user(1)")
    symbols = {"get_user": get_user, "users": [1, User()], "plain": Plain()}
    with Store(f"sqlite:///{tmp_path}/runs.db") as store:
        agent = CodeAgent(model, runtime=runtime, symbols=symbols, output_type=dict, store=store)
        assert driver.answer(agent, "?", run_id="r").value == agent.replay("r").unwrap().value == {"name": "ada"}
    assert "get_user(1) -> User(name='ada')" in told(model)
    assert CANARY not in everything_sent(model) and "pw_" not in everything_sent(model)


def test_a_chat_agents_tool_result_lacks_them(driver):
    model = ScriptedModel([Message("assistant", (ToolCall("1", "get_user", "{}"),)), "done"])
    driver.answer(ChatAgent(model, tools=[get_user]), "?")
    assert model.requests[-1].messages[-1].parts[0].content == '{"name": "ada"}'


def test_a_secret_that_the_code_must_give_is_named():
    class Login(BaseModel):
        password: SecretStr
        note: str = Field("", repr=False)

    def log_in(login: Login): ...

    assert describe_symbol("log_in", log_in, private=False).endswith("Login has password: SecretStr")


def test_exposing_does_not_give_them_away():
    assert list(host_functions({"user": expose(User())})) == ["user.greet"]
    with pytest.raises(ConfigurationError, match="never enters a sandbox"):
        expose(User(), "pw_text.get_secret_value")
