import re
import sqlite3
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent import Describer
from codeagent.agents.tables import columns
from codeagent.agents.tables.profile import TableProfile
from codeagent.databases import Database

LONG = 120_000


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def table(request):
    return request.param


def described(room=None, private=False, **symbols):
    return "\n".join(Describer().describe_symbols(symbols, private=private, room=room))


def facts(table, cells):
    return described(df=table({"x": cells})).splitlines()[1].partition(", ")[2]


NUMBERS = [str(n) for n in range(100, 140)]
LABELS = [first + second for first in "abcd" for second in "vwxyz"]
FACTS = [
    ([1.5, None, -2.0, 1.5], "-2 to 1.5; 2 distinct; 1 missing"),
    ([1 / 3, 2.0], "~0.333333 to 2; all distinct"),
    ([3, 1, 3], "one of 1, 3"),
    (["b", None, "a"], "one of 'a', 'b'; 1 missing"),
    ([datetime(2024, 5, 14), datetime(2024, 1, 1)], "2024-01-01 to 2024-05-14; all distinct"),
    ([*LABELS, "dz", "dz", "cv"], "commonest 'dz' (3), 'cv' (2), 'av' (1); 20 distinct"),
    ([*LABELS, "AV "], "such as 'av'; all distinct; variants 'av'/'AV '"),
    ([*LABELS, "n/a"], "such as 'av'; all distinct; odd ones 'n/a'"),
    ([*NUMBERS, "n/a", "1,200 kg"], "such as '100'; all distinct; numbers as text; odd ones 'n/a', '1,200 kg'"),
    ([*NUMBERS, "Mean", "Total"], "such as '100'; all distinct; numbers as text; odd ones 'Mean', 'Total'"),
    ([*NUMBERS, *"abc", "?"], "such as '100'; all distinct; numbers as text; odd ones such as 'a', '?', 'b'"),
    (
        [f"£{n**3 / 7:,.2f}" for n in range(40)] + ["(12)"],
        "such as '£0.00'; all distinct; amounts as text; odd ones '(12)'",
    ),
    (list(range(6000)), "0 to 5999; all distinct"),
    ([f"A-{n}" for n in NUMBERS] + ["7"], "such as 'A-100'; all distinct; odd ones '7'"),
    ([f"2024-01-{n}" for n in range(10, 30)], "'2024-01-10' to '2024-01-29'; all distinct; dates as text"),
]


@pytest.mark.parametrize(("cells", "expected"), FACTS, ids=[expected for _, expected in FACTS])
def test_what_is_said_of_a_column(table, cells, expected):
    assert facts(table, cells) == expected


def test_one_odd_cell_is_found_in_a_long_column_and_a_sampled_count_is_only_a_bound(table):
    cells = list(map(str, range(LONG)))
    cells[7], cells[8] = "n/a", None
    assert re.fullmatch(
        r"such as '0'; at least \d{4} distinct; numbers as text; odd ones 'n/a'; 1 missing", facts(table, cells)
    )
    assert facts(table, ["a"] * 7 + ["rare"] + ["a"] * LONG) == "one of 'a', 'rare'"


def test_one_text_among_many_numbers_is_found():
    assert "mixed types as in 0, 'x'" in facts(pd.DataFrame, [0, "x", *range(9000)])


def test_ample_room_lists_more_labels_and_each_whole(table):
    areas = [f"{name}-Camden-Wilmington, PA-NJ-DE-MD Metropolitan Statistical Area" for name in LABELS]
    usual, ample = (described(room, df=table({"area": areas})) for room in (12_000, 48_000))
    assert (sum(each in usual for each in areas), sum(each in ample for each in areas)) == (1, 20)


@settings(max_examples=60)
@given(st.lists(st.none() | st.integers(0, 40), min_size=1, max_size=80), st.sampled_from([pd.Series, pl.Series]))
def test_whatever_is_said_from_a_sample_is_true_of_all_rows(cells, series):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "SAMPLE_ROWS", 10)
        patch.setattr(columns, "MOST_ROWS_COUNTED", 20)
        text = columns.Column("x", series(cells)).wordings[-1]
    present = [cell for cell in cells if cell is not None]
    truths = {
        r"(\d+) missing": lambda n: n == cells.count(None),
        r"at least (\d+) distinct": lambda n: n <= len(set(present)),
        r"; (\d+) distinct": lambda n: n == len(set(present)),
        r"(\d+) to ": lambda n: n == min(present),
        r" to (\d+)": lambda n: n == max(present),
    }
    assert all(holds(int(found)) for pattern, holds in truths.items() for found in re.findall(pattern, text))
    assert ("missing" in text) == (None in cells)
    assert "all distinct" not in text or len(set(present)) == len(present)


@pytest.mark.parametrize("repeats", [1, 1100])
def test_columns_of_every_type_are_described_and_paired(repeats):
    plain = [[True, None], [date(2024, 1, 1), None], [time(1), time(2)], [timedelta(1), timedelta(2)], [b"a", b"b"]]
    plain += [[Decimal("1.5"), Decimal(2)], [[1], [2]], [{"a": 1}, {"a": 2}], [None, None], [float("inf"), np.nan]]
    odd = [[1, "a"], [1j, 2j], ["a", ["b"]], [date(2024, 1, 1), datetime(2024, 1, 2)], [2**80, 1], [Decimal("NaN"), 1]]
    typed = [pd.Categorical([2, 1], [3, 2, 1]), pd.period_range("2024", periods=2), pd.arrays.SparseArray([0, 1])]
    typed += [pd.array([1, None]), pd.cut([1, 2], 2), pd.date_range("2024", periods=2, tz="Europe/Oslo")]
    typed += [pd.array(["1", None], dtype="string[python]"), pd.array([1, None], dtype="int8[pyarrow]")]
    frame = pd.DataFrame({f"c{n}_id": pd.Series(each) for n, each in enumerate([*plain, *odd, *typed])})
    frame = frame.iloc[[0, 1] * repeats]
    extra = [pl.Series(["a", "b"], dtype=kind) for kind in (pl.Categorical, pl.Enum(["a", "b"]), pl.Object)]
    polar = pl.DataFrame({f"c{n}_id": each for n, each in enumerate([*plain, *extra])})[[0, 1] * repeats]
    for whole in (frame, polar):
        assert described(df=whole).count("_id'") == len(whole.columns)
        assert "of 0 rows" in described(df=whole[:0])
        for name in whole.columns:
            assert described(a=whole[[name]], b=whole[[name]][:1], c=frame[[name]]).count("DataFrame") == 3
    twice = pd.DataFrame([[1, "a"]], columns=["x", "x"])
    assert described(df=twice).endswith("'x': int, one of 1\n  'x': str, one of 'a'")


@pytest.mark.parametrize("rows", [40, 8000])
def test_a_key_says_which_side_is_unique_and_how_many_rows_match(table, rows):
    orders = table({"id": range(rows), "customer_id": [n // 2 for n in range(rows)], "amount": [1.5] * rows})
    customers = table({"id": range(1, rows // 2), "amount": [1.5] * (rows // 2 - 1)})
    assert re.findall("likely key: (.*)", described(orders=orders, customers=customers)) == [
        f"'customer_id' (repeats) to customers['id'] (unique); "
        f"{rows - 2} of {rows} rows match; the rest have keys such as 0"
    ]


def test_keys_that_repeat_on_both_sides_differ_in_type_or_have_other_names(table):
    sales = table({"sku": ["a", "a", "b", "c"], "shop_id": [1, 2, 2, 2], "to": ["NO", "PE", "NO", "FR"]})
    prices, shops = table({"SKU": ["a", "a", "b"]}), table({"shop_id": ["1", "2"]})
    text = described(sales=sales, prices=prices, shops=shops, lands=table({"iso": ["FR", "NO", "PE", "UK"]}))
    assert re.findall("likely key: (.*)", text) == [
        "'sku' (repeats) to prices['SKU'] (repeats); 3 of 4 rows match; the rest have keys such as 'c'",
        "'shop_id' (repeats) to shops['shop_id'] (unique); their types differ",
        "'to' (repeats) to lands['iso'] (unique); all rows match",
    ]
    assert "likely key" not in described(january=sales, february=sales)
    days = [datetime(2024, 1, 1), datetime(2024, 1, 2)]
    text = described(rain=table({"day": days, "mm": [1.5, 2.5]}), wind=table({"day": days, "knots": [3.5, 4.5]}))
    assert "likely key" not in text and "shared column: 'day' (unique) to wind['day']" in text
    assert "their types differ" in described(rain=table({"day": days}), wind=table({"day": [20240101], "knots": [3.5]}))


def test_private_mode_gives_the_same_text_whatever_the_rows(table):
    def text(cells, room):
        return described(room, private=True, a=table({"id": cells}), b=table({"a_id": cells, "n": range(len(cells))}))

    for room in (None, 0, 120):
        assert text(["x", "y"], room) == text(["secret", None, "secret "] * 9, room)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 6000))
def test_the_room_is_kept_and_names_come_before_facts(widths, room):
    tables = {
        f"t{number}": pd.DataFrame({f"t{number}_c{n}": [*LABELS, None] for n in range(width)})
        for number, width in enumerate(widths)
    }
    text = described(room, **tables)
    assert len(text) <= max(room, 160 * len(tables))
    if room > sum(60 + 11 * width for width in widths):
        assert all(repr(name) in text for each in tables.values() for name in each)


def test_traps_are_the_last_facts_to_go(table):
    frame = table({"label": [*LABELS, *LABELS, "av"], "weight": [*NUMBERS, "n/a"], "size": range(41)})
    text = described(150, df=frame)
    assert "odd ones 'n/a'" in text
    assert "distinct" not in text


def test_an_override_gets_the_text_that_fits_or_replaces_it_with_its_keys():
    class Noting(Describer):
        def describe_symbol(self, name, value, *, private):
            return "hidden" if name == "b" else super().describe_symbol(name, value, private=private) + " (noted)"

    symbols = {"a": pd.DataFrame({"b_id": [1, 1]}), "b": pd.DataFrame({"id": [1]})}
    first, second = Noting().describe_symbols(symbols, private=False, room=500)
    assert first.endswith("all rows match (noted)")
    assert second == "hidden"


def test_a_kept_profile_is_used_only_for_its_own_table():
    frame = pd.DataFrame({"x": [1]})
    options = {"private": False, "kept": {"df": TableProfile(frame)}}
    before = Describer().describe_symbols({"df": frame}, **options)
    frame.loc[0, "x"] = 2
    assert Describer().describe_symbols({"df": frame}, **options) == before
    assert "one of 2" in Describer().describe_symbols({"df": frame.copy()}, **options)[0]


def test_a_database_shares_the_room(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.executescript("".join(f"CREATE TABLE table_{n} (id INTEGER, name TEXT);" for n in range(100)))
    db = Database(f"sqlite:///{tmp_path / 'shop.db'}")
    assert described(db=db).count("name TEXT") == 100
    text = described(2000, db=db, df=pd.DataFrame({"x": [1]}))
    assert len(text) <= 2000
    assert "name TEXT" in text
    assert "one of 1" in text
