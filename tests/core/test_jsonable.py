import base64
import io
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import sqlalchemy
from PIL import Image
from pydantic import BaseModel

from codeagent.core.jsonable import jsonable


@dataclass
class Box:
    item: object


class Mean(BaseModel):
    item: float


@pytest.mark.parametrize(
    "value",
    [Box(pd.NaT), Box(np.datetime64("NaT", "D")), Box(pd.NA), Mean(item=float("nan")), {"item": np.float32("nan")}],
)
def test_a_missing_value_is_null_wherever_it_is(value):
    assert jsonable(value) == {"item": None}


def test_numpy_times_are_text():
    assert jsonable(np.array(["2024-01-02", "NaT"], "datetime64[D]")) == ["2024-01-02", None]


@pytest.mark.parametrize("value", [{1: "a", "1": "b"}, np.dtype("f8"), object()])
def test_what_json_cannot_hold_is_refused(value):
    with pytest.raises(ValueError, match="JSON"):
        jsonable(value)


def test_whole_numbers_that_label_a_series_are_kept_and_row_numbers_are_not():
    assert jsonable(pd.Series({2023: 1, 2024: 2})) == {"2023": 1, "2024": 2}
    assert jsonable(pd.DataFrame({"n": [1, 2, 3]}).query("n > 1").n) == [2, 3]
    assert jsonable(pd.Series([1, 2])) == [1, 2]


def test_an_image_becomes_a_png():
    assert jsonable(b"\xff\xfe\xfd") == "//79"
    png = base64.b64decode(jsonable(Image.new("RGB", (3, 2), "red")))
    assert Image.open(io.BytesIO(png)).getpixel((2, 1)) == (255, 0, 0)


def test_infinity_is_not_mistaken_for_a_missing_value():
    infinite = [float("inf"), np.float32("-inf"), Mean(item=float("inf")), {float("inf")}, float("nan")]
    assert jsonable(infinite) == ["inf", "-inf", {"item": "inf"}, ["inf"], None]


def test_the_rows_of_a_database_keep_their_column_names():
    query, rows = "select 'rope' as item, 4 as units", [{"item": "rope", "units": 4}]
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        assert jsonable(database.execute(query).fetchall()) == rows
        assert jsonable(database.execute("select 1 as n, 2 as n").fetchall()) == [[["n", 1], ["n", 2]]]
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as connection:
        assert jsonable(connection.exec_driver_sql(query).all()) == rows


def test_any_sequence_is_a_list():
    assert jsonable([range(2), (Decimal("NaN"), Decimal("1.10"))]) == [[0, 1], [None, "1.10"]]


def test_a_caller_may_convert_some_parts_itself():
    def sort_sets(value):
        return sorted(value) if isinstance(value, set) else NotImplemented

    assert jsonable({1: [Box({"b", "a"}), b"a"]}, sort_sets) == {"1": [{"item": ["a", "b"]}, "YQ=="]}
