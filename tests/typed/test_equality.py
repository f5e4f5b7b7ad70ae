import math
from dataclasses import dataclass, field
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, SecretStr

from codeagent.sandbox.values import dumps
from codeagent.typed.equality import exactly_equal, same_value, value_key

NAN = float("nan")
SALES = pd.DataFrame({"city": ["Porto", "Faro", None], "total": [1.0, 0.3, NAN]})
TIMES = np.array(["2024-01-02", "NaT"], "datetime64[ns]")


def nearly_equal(left, right):
    are_floats = isinstance(left, float) and isinstance(right, float)
    return (are_floats and math.isclose(left, right)) or exactly_equal(left, right)


@dataclass
class Box:
    item: object
    note: str = field(default="", compare=False)


class Login(BaseModel):
    key: SecretStr


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (NAN, np.float32("nan")),
        (Decimal("NaN"), Decimal("NaN")),
        (pd.NA, pd.NA),
        ([1, (2, 3)], (1.0, np.array([2, 3]))),
        (np.True_, True),
        (TIMES, TIMES.astype("datetime64[s]")),
        ({"a": 1, "b": SALES}, {"b": SALES.copy(), "a": 1}),
        (Box(SALES, "one"), Box(SALES.astype(object), "other")),
        (SALES.iloc[1:], SALES.iloc[1:].reset_index(drop=True)),
        (pd.Series([1, None], dtype="Int64"), pd.Series([1, NAN])),
    ],
)
def test_the_same(left, right):
    assert same_value(left, right) is True and same_value(right, left) is True


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (True, 1),
        (np.array([True]), [1]),
        (NAN, None),
        (pd.NA, 1),
        (np.array([1, 1]), 1),
        (TIMES[:1], TIMES[:1].astype("int64")),
        ({1: 1}, {"1": 1}),
        (Box(1), {"item": 1}),
        (Login(key="a"), Login(key="b")),
        (SALES, SALES.rename(columns={"total": "sum"})),
        (SALES, SALES.iloc[::-1]),
        (SALES, SALES.fillna({"total": 0})),
        (SALES.total, SALES[["total"]]),
        (SALES.total, 1.0),
        (pd.Series({2023: 1}), pd.Series({2024: 1})),
    ],
)
def test_not_the_same(left, right):
    assert same_value(left, right, nearly_equal) is False and same_value(right, left, nearly_equal) is False


def test_the_rule_for_leaves_reaches_the_cells_of_a_table():
    summed = SALES.assign(total=[1.0, 0.1 + 0.2, NAN])
    assert same_value([SALES], [summed], nearly_equal) and not same_value([SALES], [summed])


def test_a_table_equals_its_json_only_when_asked():
    value, written = {1: pd.Series({2023: 1.5})}, {"1": {"2023": 1.5}}
    assert same_value(value, written, as_json=True) and not same_value(value, written)


def test_keys_are_equal_only_for_equal_data():
    values = [
        1,
        True,
        NAN,
        None,
        float("inf"),
        [1],
        {1},
        {"a": SALES},
        {"a": SALES[1:]},
        Login(key="a"),
        Login(key="b"),
    ]
    keys = {value_key(value, dumps) for value in values}
    assert len(keys) == len(values)
    assert {value_key(value, dumps) for value in (1.0, (1,), float("nan"), {"a": SALES.copy()})} <= keys
