from collections import namedtuple
from dataclasses import InitVar, dataclass, field

from pydantic import BaseModel, Field

from codeagent.core.hidden import hidden_fields
from codeagent.core.records import field_types, field_values, input_types, is_record


class Account(BaseModel):
    user_name: str = Field(alias="userName")
    keys: int = Field(0, repr=False)


@dataclass
class Reading:
    scale: InitVar[int]
    value: "float"
    token: str = field(default="", repr=False)


@dataclass
class Unresolved:
    part: "Missing"  # noqa: F821


def test_types_are_by_field_name_and_input_types_by_accepted_key():
    assert field_types(Account) == {"user_name": str, "keys": int}
    assert input_types(Account) == {"userName": str, "keys": int}
    assert field_types(Reading) == {"value": float, "token": str}
    assert list(input_types(Reading)) == ["scale", "value", "token"]
    assert list(field_types(namedtuple("Pair", "left right"))) == ["left", "right"]
    assert field_types(Unresolved) == {"part": "Missing"}
    assert field_types(list[Account]) == field_types(tuple) == {}


def test_values_and_hidden_fields():
    account, reading = Account(userName="ann"), Reading(1, 2.0)
    assert is_record(account) and is_record(reading) and not is_record(Reading)
    assert field_values(account) == {"user_name": "ann", "keys": 0}
    assert field_values(reading) == {"value": 2.0, "token": ""}
    assert [set(hidden_fields(each)) for each in (account, reading, 1)] == [{"keys"}, {"token"}, set()]
