import base64
import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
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
