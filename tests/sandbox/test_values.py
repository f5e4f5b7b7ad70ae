"""The value format: round trips, the stored form, and bytes from a hostile guest."""

import enum
import json
import random
import struct
import tracemalloc
from collections import Counter, OrderedDict, deque
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from dateutil import tz
from hypothesis import given
from PIL import Image

from codeagent.core.execution import Opaque
from codeagent.sandbox.values import Malformed, NotData, TooLarge, dumps, dumps_for_guest, loads, loads_for_guest
from tests.support import tables

FIXTURE = Path(__file__).parent / "fixtures" / "values-v1.bin"

FRAME = pd.DataFrame(
    {
        "text": ["é", None],
        "masked": pd.array([2**53 + 1, None]),
        "binned": pd.cut([1, 5], 2),
        "zoned": pd.date_range("2024-03-31", periods=2, tz="Europe/Berlin"),
        "period": pd.period_range("2024", periods=2, freq="Q"),
        "sparse": pd.arrays.SparseArray([0, 1]),
        "arrow": pd.array([1, None], "int8[pyarrow]"),
        "python": pd.array(["a", None], "string[python]"),
        0: [(1, 2), None],
    },
    index=pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
)
SAMPLES = [
    [None, True, -0.0, float("nan"), 2**100, '\ud83d\ude00 \\"', b"\x00", bytearray(b"a"), 1j, range(1, 9, 2)],
    [(1,), {2}, frozenset({3}), {"$": 1, (1, 2): 3}, Counter("aab"), OrderedDict(a=1), deque([1], 5)],
    [date(2024, 2, 29), time(1, 2, tzinfo=UTC), timedelta(-1, 2, 3), Decimal("1.10"), Fraction(1, 3), UUID(int=5)],
    [datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1), timezone(timedelta(hours=2))],
    [PurePosixPath("/a/b"), Opaque("Model", "<a model>")],
    [
        np.arange(6).reshape(2, 3).T,
        np.array(["ab", "é"]),
        np.array([None, [1]], object),
        np.array(1.5),
        np.zeros((0, 2)),
    ],
    [np.ma.array([1, 2], mask=[0, 1]), np.array([(1, 2.5)], "i4,f8"), np.datetime64(1, "ns"), np.array([True])],
    [pd.NA, pd.NaT, pd.Timestamp(1, tz="Asia/Tokyo"), pd.Timedelta(1), pd.Period("2024Q1"), pd.Interval(0, 1.5)],
    [pd.Period("2024-05"), pd.Categorical(["b"], ["b", "a"], True), pd.date_range("2024", periods=2, freq="W")],
    [pd.Series([1.5], name="x"), pd.RangeIndex(3)],
    FRAME,
]


def packed(text, binary=b""):
    text = (text if isinstance(text, str) else json.dumps(text)).encode()
    return struct.pack("<BQ", 1, len(text)) + text + binary


def tag(*parts):
    return {"$": list(parts)}


@given(tables.values)
def test_values_round_trip(value):
    assert loads(dumps(value)) == value


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_every_type_round_trips(sample):
    assert repr(loads(dumps(sample))) == repr(sample)


def test_a_long_column_of_decimals_keeps_each_digit_and_is_bounded():
    column = np.array([Decimal("1.10"), None, Decimal("-0"), Decimal("Infinity")] * 300, object)
    for each in (column, np.append(column, Decimal("1E+30"))):
        assert b"np.decimals" in dumps(each)
        assert list(map(repr, loads(dumps(each)))) == list(map(repr, each))
    for text in (b"1e999999999", b"9" * 30_000, b"1  2", b"1 " * 1000 + b"1"):
        with pytest.raises(Malformed):
            loads(packed(tag("np.decimals", tag("bytes", len(text))), text), max_items=2000)


def test_version_1_stays_readable():
    stored = loads(FIXTURE.read_bytes())
    assert repr(stored) == repr(SAMPLES)
    pd.testing.assert_frame_equal(stored[-1], FRAME)


def test_a_later_version_is_named():
    with pytest.raises(Malformed, match="format version 2"):
        loads(b"\x02" + dumps(1)[1:])


def test_what_is_not_data_is_refused():
    loop = []
    loop.append(loop)
    for value in ([len], loop, np.array([object()])):
        with pytest.raises(NotData):
            dumps(value)


def test_rows_left_out_of_a_frame_do_not_travel():
    frame = pd.DataFrame({"name": ["public", "secret"], "n": [1, 2]})
    blanked = frame.name.where(frame.n == 1)
    for part in (frame.iloc[:1], frame.set_index(["name", "n"]).iloc[:1], blanked):
        assert b"secret" not in dumps(part)


def test_dateutils_zones_keep_their_wall_clock():
    for zone in (tz.gettz("Europe/Berlin"), tz.tzoffset(None, 3600), tz.tzutc()):
        column = pd.Series(pd.date_range("2024-01-01", periods=2, freq="180D", tz=zone))
        assert loads(dumps(column)).astype(str).tolist() == column.astype(str).tolist()


def test_text_columns_arrive_where_pyarrow_is_missing(monkeypatch):
    data = dumps(FRAME.text)
    monkeypatch.setattr("codeagent_guest.wire.tables._HAS_ARROW", False)
    assert loads(data).fillna("missing").tolist() == ["é", "missing"]


def test_ordinary_colliding_keys_are_accepted():
    for keys in ({-1, -2}, {2**n for n in range(2000)}, {(x, y) for x in range(-9, 9) for y in range(-9, 9)}):
        assert loads(dumps(keys)) == keys


MERSENNE = 2**61 - 1
BYTES = tag("bytearray", 8)
HUGE_INDEX = tag("pd.range", 0, 10**15, 1, None)
HOSTILE = {
    "nesting": packed("[" * 100_000 + "]" * 100_000),
    "nesting behind a quote": packed('["\\\\",' + "[" * 100_000 + "]" * 100_001),
    "many empty lists": packed("[" + "[]," * 200_000 + "0]"),
    "long integer": packed("9" * 100_000),
    "huge integer": packed(tag("int", "f" * 600_000)),
    "huge decimal": packed(tag("decimal", "1e999999999")),
    "huge fraction": packed(tag("fraction", tag("int", "f" * 400_000), tag("int", "e" * 399_999 + "1"))),
    "equal hashes in a set": packed(tag("set", [n * MERSENNE for n in range(20_000)])),
    "equal hashes in a dict": packed(tag("dict", [n * MERSENNE for n in range(20_000)], [0] * 20_000)),
    "slow comparison": packed(tag("set", [tag("int", hex(MERSENNE << 99_999)), tag("decimal", "0")])),
    "range": packed(tag("range", 0, 10**15, 1)),
    "range as a list": packed(tag("tuple", tag("range", 0, 1000, 1))),
    "index": packed(HUGE_INDEX),
    "empty array": packed(tag("np.array", "<f8", [10**12, 0], tag("bytearray", 0))),
    "array of pointers": packed(tag("np.array", "|O", [1], BYTES), b"A" * 8),
    "array of no characters": packed(tag("np.array", "<U2", [1], BYTES), b"\xff" * 8),
    "bytes that are not there": packed(tag("bytes", 10**12)),
    "negative size": packed(tag("bytes", -1), b"ab"),
    "image": packed(tag("pil.image", "RGB", 60_000, 60_000, tag("bytes", 0), "RGB", tag("bytes", 0), None)),
    "zone outside the database": packed(tag("zone", "../canary")),
    "text past its buffer": packed(
        tag("pd.text", tag("np.array", "<i8", [2], tag("bytearray", 16)), BYTES, None, False),
        struct.pack("<2q", 0, 10**9) + b"A" * 8,
    ),
    "a tag for guests": packed(tag("record", "C", {}, {})),
}


@pytest.mark.parametrize("data", HOSTILE.values(), ids=HOSTILE.keys())
def test_hostile_bytes_are_refused_in_little_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            loads(data, max_items=100_000)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_keys_that_share_a_probe_sequence_run_out_of_time(monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("time.thread_time", lambda: next(clock) / 10)
    with pytest.raises(TooLarge, match="collide"):
        loads(dumps(set(range(5000))))


def nodes(tree):
    """Each (container, key) in a JSON tree."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from nodes(tree[key])


def mutants(seed, count):
    """Valid encodings with bytes changed, or with one part swapped for an extreme or for a part of another."""
    chance = random.Random(seed)
    parts = [item for sample in SAMPLES for item in (sample if isinstance(sample, list) else [sample])]
    originals = [dumps([part]) for part in [*parts, *(FRAME[name].array for name in FRAME), Image.new("P", (2, 2))]]
    texts = [data[9 : 9 + struct.unpack_from("<Q", data, 1)[0]] for data in originals]
    spares = [owner[key] for text in texts for owner, key in nodes(json.loads(text))]
    extremes = [-1, 0, 2**31, 2**63, -(2**63), 1e308, "", "9" * 9 + "D", [], [[]], None, True, tag("range", 0, 999, 1)]
    for _ in range(count):
        data, text = chance.choice(list(zip(originals, texts, strict=True)))
        if chance.random() < 0.3:
            at = chance.randrange(len(data))
            yield data[:at] + chance.randbytes(chance.randrange(3)) + data[at + 1 :]
        else:
            tree = json.loads(text)
            owner, key = chance.choice(list(nodes(tree)))
            owner[key] = chance.choice(chance.choice([spares, extremes]))
            yield packed(tree, data[9 + len(text) :])


@pytest.mark.filterwarnings("ignore")
def test_mutated_bytes_give_a_value_or_a_clean_error():
    accepted = 0
    for data in mutants(seed=1, count=6000):
        with suppress(Malformed):
            loads(data, max_items=100_000)
            accepted += 1
    assert 300 < accepted < 5700


def test_stored_members_of_enums_with_one_name_keep_their_own_base():
    members = [base("Level", {"LOW": 1}).LOW for base in (enum.Enum, enum.IntEnum)]
    plain, numeric = loads_for_guest(dumps_for_guest(members))
    assert (isinstance(plain, int), isinstance(numeric, int)) == (False, True)
    assert loads_for_guest(dumps_for_guest(members[0])) is plain
