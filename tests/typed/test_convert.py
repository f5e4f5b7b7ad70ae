from collections import Counter, namedtuple
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pytest
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, JsonValue, PastDate
from typing_extensions import TypedDict

from codeagent import ParseError
from codeagent.core.execution import Opaque
from codeagent.typed.convert import code_output_type, convert

NAN = float("nan")
SALES = pd.DataFrame({"city": ["a", "b", "a"], "amount": [1.0, 2.0, 4.0]})
TOTALS = SALES.groupby("city").amount.sum()


class Row(BaseModel):
    city: str
    amount: float


@dataclass
class Spread:
    min: float
    max: float | None = None


class Range(NamedTuple):
    low: int
    high: int


class Counted(TypedDict):
    n: int


class Settings(BaseModel):
    threshold: float = 0.5
    label: str = ""


class Limits(NamedTuple):
    low: float
    high: float


class Aliased(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    mean: float = Field(validation_alias="Average")


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    items: list[T]


ROWS = [Row(city="a", amount=5), Row(city="b", amount=2)]

CONVERTED = [
    (np.float32(1.5), float, 1.5),
    (np.int64(3), int, 3),
    (np.bool_(True), bool, True),
    (np.str_("a"), Literal["a", "b"], "a"),
    (3.0, int, 3),
    (2**53 + 1, int, 2**53 + 1),
    (SALES.city.mode(), str, "a"),
    (SALES[["amount"]].head(1), float, 1.0),
    (np.array([[2]]), int, 2),
    (pd.Timestamp("2024-01-02"), date, date(2024, 1, 2)),
    (pd.Timestamp("2024-01-02 03:04"), datetime, datetime(2024, 1, 2, 3, 4)),
    (TOTALS, dict[str, float], {"a": 5.0, "b": 2.0}),
    (TOTALS.to_frame(), dict[str, float], {"a": 5.0, "b": 2.0}),
    (TOTALS, list[float], [5.0, 2.0]),
    (TOTALS, list[tuple[str, float]], [("a", 5.0), ("b", 2.0)]),
    (TOTALS, list[Row], ROWS),
    (TOTALS.reset_index(), list[Row], ROWS),
    (TOTALS.index, list[str], ["a", "b"]),
    (SALES.city.unique(), set[str], {"a", "b"}),
    (SALES, dict[str, list], {"city": ["a", "b", "a"], "amount": [1.0, 2.0, 4.0]}),
    (SALES.head(1), list[dict], [{"city": "a", "amount": 1.0}]),
    (SALES.head(1), Row, Row(city="a", amount=1)),
    (SALES.iloc[1], Row, Row(city="b", amount=2)),
    (SALES.amount.agg(["min", "max"]), Spread, Spread(1, 4)),
    (SALES.groupby("city").amount.agg(["min", "max"]), dict[str, Spread], {"a": Spread(1, 4), "b": Spread(2, 2)}),
    (pd.Series([7], index=[2024]), dict[str, int], {"2024": 7}),
    (pd.Series([7], index=[2024]), dict[int, int], {2024: 7}),
    (pd.Series([7], index=pd.to_datetime(["2024-01-02"])), dict[str, int], {"2024-01-02": 7}),
    (np.eye(2), list[list[float]], [[1.0, 0.0], [0.0, 1.0]]),
    (np.array([1, 2]), tuple[int, float], (1, 2.0)),
    (namedtuple("Swapped", "high low")(4, 1), Range, Range(low=1, high=4)),
    ({"n": np.int8(2)}, Counted, {"n": 2}),
    (NAN, float | None, None),
    (pd.NA, int | None, None),
    (pd.Series([1.0, NAN]), list[float | None], [1.0, None]),
    ({"min": 1, "max": NAN}, Spread, Spread(1, None)),
    ({"a": [NAN]}, dict, {"a": [None]}),
    (np.int64(3), str | int, 3),
    (float("inf"), Annotated[float, Field(allow_inf_nan=True)], float("inf")),
    (TOTALS, {"type": "object", "additionalProperties": {"type": "number"}}, {"a": 5.0, "b": 2.0}),
    (SALES.city.mode(), {"type": "string"}, "a"),
    (np.datetime64("2024-01-02"), date, date(2024, 1, 2)),
    (np.datetime64("2024-01-02T03:04", "ns"), datetime, datetime(2024, 1, 2, 3, 4)),
    (np.timedelta64(5, "D"), timedelta, timedelta(days=5)),
    ("2024-01-02", date, date(2024, 1, 2)),
    (np.array([1, 2]), Limits, Limits(1, 2)),
    ({"mean": 1}, Aliased, Aliased(mean=1)),
    ({"Average": 1}, Aliased, Aliased(mean=1)),
    ({"items": TOTALS}, Box[float], Box([5.0, 2.0])),
    ({"a": [np.int64(1), NAN]}, JsonValue, {"a": [1, None]}),
    (SALES.groupby(["city", "amount"]).size(), dict[str, dict[int, int]], {"a": {1: 1, 4: 1}, "b": {2: 1}}),
]

REFUSED = [
    ({1: 5, "01": 6}, dict[int, int], "1 and '01' mean the same"),
    ({"1": 5, "01": 6}, Counter[int], "mean the same"),
    ([pd.Series([5, 6], ["2.5", "2.50"])], list[dict[float, int]], r"result\[0\]: The keys '2.5' and '2.50'"),
    ({date(2025, 1, 2): 5, "2025-01-02": 6}, dict[date, int] | None, "mean the same"),
    (NAN, float, "missing"),
    (np.float32("nan"), float, "missing"),
    (Decimal("NaN"), Decimal, "missing"),
    (pd.NaT, datetime, "missing"),
    (NAN, Any, "missing"),
    (NAN, int | str, "missing"),
    (NAN, {"type": "number"}, "missing"),
    ("nan", float, "finite"),
    (float("inf"), float, "finite"),
    (2024, AwareDatetime, "the number 2024, not a datetime"),
    (0, PastDate, "the number 0, not a date"),
    (True, int, "truth value True, and must be a number"),
    ([1.5], float | str, "is a list, and must be a valid float or str"),
    (2.5, int, "fractional"),
    (None, float, "number"),
    (pd.Series([1.0, NAN]), list[float], r"result\[1\]"),
    ({"city": "a", "amount": NAN}, Row, "amount"),
    ({"n": NAN}, Counted, "missing"),
    (pd.Series([1], index=[NAN]), dict[str, int], "key"),
    (TOTALS, float, "not a single value"),
    (SALES.head(0).amount, float, "not a single value"),
    (SALES, Row, "Row"),
    (SALES, dict[str, float], "more than one way"),
    (SALES.set_index("city").amount, dict[str, float], "more than once"),
    ({1: 1, "1": 2}, dict[str, int], "more than once"),
    ({"treshold": 0.9}, Settings, "threshold"),
    ({"other": 1}, Settings, "none of the keys"),
    ((NAN, 1), Limits, "missing"),
    ({"mean": NAN}, Aliased, "missing"),
    ({"Average": NAN}, Aliased, "missing"),
    ({"items": [NAN]}, Box[float], "missing"),
    (b"nan", float, "finite"),
    ([float("inf")], {"type": "array"}, "finite"),
    (2024, datetime, "number"),
    ("20240102", datetime, "number"),
    (np.int64(5), timedelta, "number"),
    (pd.Series([7], index=[2024]), dict[datetime, int], "number"),
    (np.timedelta64(5, "ns"), float, "number"),
    (np.datetime64("2024-01-02", "ns"), int, "integer"),
    (np.complex128(1 + 2j), float, "number"),
    ({3.0, 1.0}, tuple[float, float], "no order"),
    (np.array(3.0), list[float], "list"),
    ([Opaque("generator", "<generator>")], list, "not data"),
]


@pytest.mark.parametrize(("value", "target", "expected"), CONVERTED)
def test_converts(value, target, expected):
    converted = convert(value, code_output_type(target))
    assert converted == expected
    assert isinstance(converted, type(expected))
    assert not isinstance(converted, np.generic)


@pytest.mark.parametrize(("value", "target", "reason"), REFUSED)
def test_refuses(value, target, reason):
    with pytest.raises(ParseError, match=reason):
        convert(value, code_output_type(target))


def test_numpy_scalars_become_plain_in_untyped_containers_too():
    assert repr(convert({"a": [np.int64(1), np.float64(2)]}, code_output_type(dict))) == "{'a': [1, 2.0]}"


def test_tables_can_be_the_output_type():
    assert convert(SALES, code_output_type(pd.DataFrame)) is SALES
    assert convert(TOTALS, code_output_type(pd.DataFrame)).equals(TOTALS.to_frame())
    assert convert({"t": SALES}, code_output_type(dict[str, pd.DataFrame]))["t"] is SALES
    assert convert(None, code_output_type(pd.DataFrame | None)) is None
    with pytest.raises(ParseError, match="DataFrame"):
        convert(3, code_output_type(pd.DataFrame))


def test_a_type_argument_reaches_a_generic_model_within_a_field():
    class Page(BaseModel, Generic[T]):
        total: T

    @dataclass
    class Book(Generic[T]):
        pages: list[Page[T]]

    book = convert({"pages": [{"total": pd.Series([2.5])}]}, code_output_type(Book[list[float]]))
    assert book.pages[0].total == [2.5]
