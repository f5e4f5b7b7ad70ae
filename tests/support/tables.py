"""Hypothesis strategies for plain values and for pandas frames of every column type."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from hypothesis import strategies as st

_zones = st.sampled_from([None, ZoneInfo("UTC"), ZoneInfo("America/New_York")])
_hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(allow_nan=False),
    st.text(st.characters(exclude_categories=())),
    st.just("$"),
    st.binary(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.complex_numbers(allow_nan=False),
    st.dates(),
    st.times(),
    st.datetimes(timezones=_zones),
    st.timedeltas(),
    st.uuids(),
)
values = st.recursive(
    _hashable,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner, inner), st.dictionaries(_hashable, inner), st.frozensets(_hashable)
    ),
    max_leaves=10,
)

_small = st.integers(-100, 100)
_moments = st.datetimes(pd.Timestamp("1900").to_pydatetime(), pd.Timestamp("2200").to_pydatetime())
_CELLS = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "uint8": st.integers(0, 255),
    "float64": st.floats(),
    "float32": st.floats(width=32),
    "bool": st.booleans(),
    "complex128": st.complex_numbers(),
    "Int64": st.none() | st.sampled_from([2**53 + 1, -1]),
    "Float64": st.none() | st.floats(allow_nan=False),
    "boolean": st.none() | st.booleans(),
    "str": st.none() | st.text(),
    "string[pyarrow]": st.none() | st.text(),
    "string[python]": st.none() | st.text(),
    "category": st.none() | st.sampled_from("abc"),
    "datetime64[ns]": st.none() | _moments,
    "datetime64[s]": st.none() | _moments,
    "timedelta64[us]": st.none() | _small.map(lambda days: pd.Timedelta(days=days)),
    "period[M]": st.none() | _moments.map(lambda moment: pd.Period(moment, "M")),
    "interval[int64, right]": _small.map(lambda left: pd.Interval(left, left + 2)),
    "Sparse[float64]": st.sampled_from([np.nan, 1.5]),
    "int32[pyarrow]": st.none() | _small,
    "timestamp[us, tz=UTC][pyarrow]": st.none() | _moments,
    "object": st.sampled_from([None, np.nan, pd.NA, pd.NaT, 2**53 + 1, "text", (1, 2), pd.Timestamp("2024-02-29")]),
}


@st.composite
def _columns(draw, rows, dtypes=tuple(_CELLS)):
    dtype = draw(st.sampled_from(dtypes))
    column = pd.Series(draw(st.lists(_CELLS[dtype], min_size=rows, max_size=rows)), dtype=dtype)
    if dtype.startswith("datetime64") and draw(st.booleans()):
        return column.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    return column


def _indexes(size):
    labels = _columns(size, ("int64", "str", "category", "datetime64[ns]", "period[M]", "Int64"))
    return st.one_of(
        st.just(pd.RangeIndex(size)),
        st.just(pd.date_range("2024-01-31", periods=size, freq="ME", name="month")),
        st.builds(pd.Index, labels | _columns(size, ("object",)), name=st.sampled_from([None, 0, "id", ("a", 1)])),
        st.lists(labels, min_size=2, max_size=2).map(pd.MultiIndex.from_arrays),
    )


@st.composite
def frames(draw):
    rows, width = draw(st.integers(0, 5)), draw(st.integers(0, 4))
    frame = pd.DataFrame({at: draw(_columns(rows)) for at in range(width)}, index=range(rows))
    frame.index, frame.columns = draw(_indexes(rows)), draw(_indexes(width))
    return frame.iloc[draw(st.integers(0, 2)) :]
