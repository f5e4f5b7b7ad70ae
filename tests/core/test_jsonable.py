from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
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
