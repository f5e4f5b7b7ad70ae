"""Files that DuckDB queries in place. The set-up code runs in this process, and in sandboxes in tests/analysis."""

import gzip
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codeagent.data import AmbiguousFile, ReadOptions, load_inputs, read_table
from tests.support.windows import ON_WINDOWS

pytestmark = pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")


@pytest.fixture(autouse=True)
def _every_file_is_large(monkeypatch):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 100)
    monkeypatch.setattr("codeagent.data.loading._READ_ANYWAY", 10**6)
    monkeypatch.setattr("codeagent.data.large._HEAD_BYTES", 300)
    monkeypatch.setattr("codeagent.data.large_text._BLOCK_BYTES", 1000)


def variables(*sources, **options):
    inputs = load_inputs(sources, ReadOptions(**options))
    scope = dict(inputs.symbols, inputs=inputs)
    exec(inputs.reading_code, scope)
    return scope


def cells(column):
    return [None if pd.isna(cell) else cell for cell in column]


def queried(path, **options):
    return variables(path, **options)["db"].sql("FROM t")


def with_late(save, usual, late, separator=","):
    rows = f"k{separator}{usual}\n" * 600
    return save(f"key{separator}v\n{rows}k{separator}{late}\n{rows}", "t.csv")


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        *(("7", late) for late in ["007", "NA", "seven", '"1,234"', "9007199254740993", "+4915112345678", "1.5"]),
        *(("7", late) for late in ["1e-05", "12E3", "0x1F", "1_000", " 8 ", '"8"', "", "99999999999999999999"]),
        *(("7.5", late) for late in ["0.1234567890123456789012", "9E+99", "-", '"1,234.5"', "01.5"]),
        *(("DE", late) for late in ["NA", "NULL", '"two\nlines, ""quoted"""', "DE ", '5" disk', "é"]),
        *(("", late) for late in ["007", "7", "2025-01-31"]),
        *(("DE", late) for late in ["DE\u00a0", "a\u00a0b", "e\u0301", "DE\t", '"DE\n"', "\u3000DE", "'=1", "'s"]),
        *((usual, late) for usual in ["NA", "N/A", "-"] for late in ["7", "2025-01-31"]),
        *(("NA", late) for late in ["DE", "None"]),
        *(("2025-01-31", "9999-12-31"), ("0001-01-01", "2025-01-31"), ("31.12.9999", "01.02.2025")),
        ("True", ""),
        *(("2025-01-31", late) for late in ["soon", "2025-02-30", "2024-02-29", "2025-01-31 10:30", "2025-02-29"]),
        ("2025-01-31T10:00:00Z", "2025-01-31T11:00:00.5Z"),
        *(("31/01/2025", late) for late in ["1/2/2025", "01/31/2025", "30/02/2025", "1/2/2025 3:04 PM"]),
        ("01/02/2025", "01/13/2025"),
        ("01/01/2025", "13.01.2025"),
    ],
)
def test_a_late_cell_is_read_as_the_reader_reads_it(save, usual, late):
    path = with_late(save, usual, late)
    assert cells(queried(path).v) == cells(read_table(path).v)


@pytest.mark.parametrize(("usual", "late"), [("7", "1,5"), ("1.234", "1,5"), ("1.234", "1.5"), ("1,5", "1.234,5")])
def test_so_is_a_late_decimal_mark(save, usual, late):
    path = with_late(save, usual, late, ";")
    assert cells(queried(path).v) == cells(read_table(path).v)


@pytest.mark.parametrize(
    ("usual", "late", "option", "value"),
    [("7", "1.234", {"decimal": ","}, 1234), ("", "01/02/2025", {"date_order": "mdy"}, pd.Timestamp(2025, 1, 2))],
)
def test_a_late_cell_with_two_readings_is_put_to_the_user(save, usual, late, option, value):
    path = with_late(save, usual, late, ";")
    with pytest.raises(AmbiguousFile, match=late):
        load_inputs([path])
    assert queried(path, **option).v[600] == value


@settings(max_examples=25)
@given(st.integers(0, 3000), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["k", '"a\nb"']))
def test_a_code_is_found_in_any_block(save, row, end, key):
    path = save(f"key,v{end}" + f"{key},7{end}" * row + f"k,007{end}" + f"{key},7{end}" * (3000 - row), "t.csv")
    assert queried(path).v.tolist() == ["7"] * row + ["007"] + ["7"] * (3000 - row)


def test_titles_empty_rows_odd_names_and_compression(save):
    text = '\ufeffSales (USD thousands)\n\n"it\'s ""x""",select\n' + "a,1\n" * 400 + ",\n\n" + "b,2\n" * 400
    folder = "a [1]'" if ON_WINDOWS else "a [1]'*"
    for path in (save(text, f"{folder}/t.csv"), save(gzip.compress(text.encode()), "t.csv.gz")):
        assert queried(path).to_dict("list") == {
            'it\'s "x"': ["a"] * 400 + ["b"] * 400,
            "select": [1] * 400 + [2] * 400,
        }
        assert "USD thousands" in str(load_inputs([path]).about)


@pytest.mark.parametrize("read_anyway", [3, 10**6])
@pytest.mark.parametrize(
    ("ending", "total"),
    [
        ("Total,800\n", 800),
        (",800\n", 800),
        ('"Total","800"', 800),
        ("Total,7\n", 807),
        ("Gesamtsumme,800", 800),
        ("Source: the ledger,", 800),
    ],
)
def test_a_last_row_is_left_out_if_it_holds_the_totals(save, monkeypatch, ending, total, read_anyway):
    monkeypatch.setattr("codeagent.data.loading._READ_ANYWAY", read_anyway)
    scope = variables(save("name,n\n" + "Ann,1\n" * 800 + ending, "a [1]/t.csv"))
    table = scope["db"].sql("FROM t") if read_anyway == 3 else scope["df"]
    assert table.n.sum() == total and ending.strip()[-2:].strip(',"') in scope["inputs"].notes[-1]


@pytest.mark.parametrize(("read_anyway", "total", "note"), [(3, 1200, "Kept the row"), (10**6, 800, "Left out 1 row")])
def test_a_subtotal_far_from_both_ends_is_found(save, monkeypatch, read_anyway, total, note):
    monkeypatch.setattr("codeagent.data.loading._READ_ANYWAY", read_anyway)
    scope = variables(save("name,n\n" + "Ann,1\n" * 400 + "SUBTOTAL Ann,400\n" + "Bo,1\n" * 400, "t.csv"))
    table = scope["db"].sql("FROM t") if read_anyway == 3 else scope["df"]
    assert table.n.sum() == total and note in scope["inputs"].notes[-1] and "SUBTOTAL Ann" in scope["inputs"].notes[-1]


def test_a_file_that_duckdb_would_misread_is_read_whole_or_offered_as_it_is(save, monkeypatch):
    path = save("name,n\n" + "Ann,1\n" * 800 + "\nSource: the ledger of the north\n")
    assert load_inputs([path]).symbols["df"].n.sum() == 800
    monkeypatch.setattr("codeagent.data.loading._READ_ANYWAY", 3)
    inputs = load_inputs([path])
    assert list(inputs.symbols.values()) == [path] and "unlike the rest" in inputs.notes[0]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_partitioned_folder_is_one_table(save, tmp_path, suffix):
    for year, code in ((2024, 7), (2025, "007")):
        frame = pd.DataFrame({"code": [code] * 50, "n": 1})
        save(frame.to_csv(index=False) if suffix == "csv" else frame.to_parquet(), f"t/year={year}/part.{suffix}")
    assert variables(tmp_path / "t")["db"].sql("SELECT DISTINCT * FROM t ORDER BY year").values.tolist() == [
        ["7", 1, 2024, f"year=2024/part.{suffix}"],
        ["007", 1, 2025, f"year=2025/part.{suffix}"],
    ]


def test_large_tables_join_with_each_other_and_with_frames(save):
    scope = variables(
        save("k,a\n" + "1,2\n" * 99, "one.csv"), save("k,b\n" + "1,3\n" * 99, "two.csv"), pd.DataFrame({"k": [1]})
    )
    assert eval("one.sql('SELECT sum(a * b) FROM one JOIN two USING (k) JOIN df USING (k)').iloc[0, 0]", scope) == 58806


def test_results_are_exact_and_never_cut(save, monkeypatch):
    db = variables(save("n,x\n" + "9007199254740993,1\n,1\n" * 9, "t.csv"))["db"]
    assert db.sql("SELECT sum(n), 0.1::DECIMAL(9, 3) FROM t").astype(object).values.tolist() == [
        [9 * 9007199254740993, 0.1]
    ]
    assert cells(db.sql("FROM t").n[:2]) == [9007199254740993, None]
    with pytest.raises(ValueError, match="Nothing lasts"):
        db.sql("CREATE TABLE u AS FROM t")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "200")
    with pytest.raises(ValueError, match="do not fit in memory"):
        db.sql("FROM range(100000000)")


def test_files_may_differ_in_their_layout_and_line_endings(save, tmp_path):
    save("k,v\r\n" + "a,1\r\n" * 50 + "a,1\n" * 50, "t/1.csv")
    save("Sales\n\nv;k\n" + "2;b\n" * 100 + "007;b", "t/2.csv")
    save("k,v\n" + "c,3\n" * 100, "t/3.txt")
    counted = variables(tmp_path / "t")["db"].sql("SELECT *, count(*) FROM t GROUP BY ALL ORDER BY ALL")
    assert counted.values.tolist() == [
        ["a", "1", "1.csv", 100],
        ["b", "007", "2.csv", 1],
        ["b", "2", "2.csv", 100],
        ["c", "3", "3.txt", 100],
    ]


@pytest.mark.parametrize("late", ['"c"d,1', '"5 disk,1\nk,1\n"x",1', "k,1,1"])
def test_a_file_with_a_bad_row_is_kept_out_of_its_table_and_named(save, tmp_path, monkeypatch, late):
    monkeypatch.setattr("codeagent.data.loading._READ_ANYWAY", 3)
    for number, row in enumerate(["k,1", late, "k,1"]):
        save("key,v\n" + "k,1\n" * 600 + f"{row}\n", f"t/{number}.csv")
    scope = variables(tmp_path / "t")
    assert scope["db"].sql("SELECT DISTINCT source_file FROM t ORDER BY 1").source_file.tolist() == ["0.csv", "2.csv"]
    assert "lacks 1.csv" in scope["inputs"].notes[0] and scope["table_1_path"].name == "1.csv"


def test_decimal_commas_in_one_file_outweigh_the_custom_of_the_separator(save, tmp_path):
    save("k,v,w\n" + 'a,"1.212,75",1.250\n' * 50, "t/1.csv")
    save("k,v,w\n" + "b,1.250,1.250\n" * 50, "t/2.csv")
    table = variables(tmp_path / "t")["db"].sql("SELECT DISTINCT v, w FROM t ORDER BY v")
    assert table.values.tolist() == [[1212.75, 1250], [1250, 1250]]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    ("separator", "code", "proof", "unsure"),
    [(",", '"101,20"', '"101,05"', "1.250"), ("\t", "101,20", "-3,5", "1.250"), (";", "3.1", "-3.1", "1,250")],
)
def test_cells_that_may_be_codes_do_not_make_thousands_of_another_files_numbers(
    save, monkeypatch, is_large, separator, code, proof, unsure
):
    def folder(last):
        save(f"k{separator}v\n" + f"{code}{separator}7\n" * 10 + f"{last}{separator}7\n", "t/1.csv")
        return save(f"k{separator}v\n" + f"5{separator}{unsure}\n" * 50, "t/2.csv").parent

    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 100 if is_large else 10**6)
    with pytest.raises(AmbiguousFile, match=r"Column 'v' is ambiguous.*--decimal"):
        load_inputs([folder(code)])
    scope = variables(folder(proof))
    assert (scope["db"].sql("FROM t") if is_large else scope["df"]).v.max() == 1250


@pytest.mark.parametrize("limit", [100, 10**6])
@pytest.mark.parametrize(
    ("files", "most"),
    [
        (["k,v\n" + 'a,"101,20"\n' * 50, "k,v\n" + "b,1.050\n" * 50], None),
        (["k,v\n" + '"112,5",7\n' * 50 + "5,1.250\n"], None),
        (["k,v\n" + '"112,5",1.250\n' * 50], None),
        (["k,v\n" + '"1,2","1,250"\n' * 50], None),
        (["k,v\n" + '"112,5",1.250\n' * 50 + '"1.012,05",7\n'], 1250),
        (["d,k,v\n" + '31/01/2025,"112,50",7\n' * 50, "d,k,v\n" + '03/02/2025,"1.012,05",1.250\n' * 50], 1250),
        (["k\tv\n" + "\t7\n" * 2000 + "-3,05\t7\n", "k\tv\n" + "5\t1.250\n" * 50], 1250),
        (["k;v\n" + "0.05;7\n" * 50, "k;v\n" + "5;1,250\n" * 50], 1250),
    ],
    ids=["one column", "late doubt", "early doubt", "lists", "late proof", "own proof", "after gaps", "no release"],
)
def test_small_and_large_tables_need_the_same_proof_of_an_unusual_mark(save, monkeypatch, limit, files, most):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", limit)
    [folder] = {save(text, f"t/t{number}.csv").parent for number, text in enumerate(files)}
    if most is None:
        with pytest.raises(AmbiguousFile, match="Column 'v' is ambiguous"):
            load_inputs([folder])
    else:
        scope = variables(folder)
        assert (scope["db"].sql(f"FROM {'t' if files[1:] else 't0'}") if limit == 100 else scope["df"]).v.max() == most


def test_only_a_cell_that_is_no_code_settles_an_unusual_mark_however_late(save):
    rows = "chapter;v\n" + "3.1;1,250\n" * 600
    with pytest.raises(AmbiguousFile, match="'1,250' has two readings"):
        load_inputs([save(rows, "t.csv")])
    assert set(queried(save(f"{rows}-3.1;7\n", "t.csv")).v) == {1250, 7}


def test_named_files_with_one_name_all_count(save):
    files = [save("key,v\n" + "k,1\n" * 100, f"{year}/t.csv") for year in range(3)]
    assert len(variables(*files)["db"].sql("FROM t")) == 300


def test_a_large_log_is_no_table(save):
    path = save("The server started.\n" + "It answered a request.\n" * 99, "log.txt")
    assert list(load_inputs([path]).symbols.values()) == [path]


def test_a_copy_is_not_counted_twice(save, tmp_path):
    for name in ("t.csv", "t (1).csv"):
        save("key,v\n" + "k,1\n" * 600, name)
    assert len(variables(tmp_path)["db"].sql("FROM t")) == 600


OSLO = pd.Timestamp("2025-01-01 00:30", tz="Europe/Oslo")


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (1, 1.5, [1, 1.5]),
        (2**24 + 1, np.float32(0.5), None),
        (np.nan, pd.Timestamp(2025, 1, 1), [None, pd.Timestamp(2025, 1, 1)]),
        (2**53 + 1, 1.5, ["9007199254740993", "1.5"]),
        (2**63 + 1, -1, [2**63 + 1, -1]),
        (True, 2, ["true", "2"]),
        (None, pd.Timestamp(2025, 1, 1), [None, pd.Timestamp(2025, 1, 1)]),
        (Decimal("1.5"), Decimal("1000.125"), [1.5, 1000.125]),
        (Decimal("12345678901234567.01"), Decimal("12345678901234567.02"), None),
        (OSLO, OSLO.tz_localize(None), ["2024-12-31 23:30:00+00", "2025-01-01 00:30:00"]),
        (pd.Timedelta(hours=36), pd.Timedelta(seconds=-1).as_unit("ms"), None),
    ],
)
def test_parquet_files_are_joined_with_no_value_changed(save, tmp_path, first, second, joined):
    save(pd.DataFrame({"k": "x" * 99, "v": [first]}, index=[7]).to_parquet(), "t/1.parquet")
    save(pd.DataFrame({"v": [second], "k": "x" * 99}).to_parquet(), "t/2.parquet")
    table = variables(tmp_path / "t")["db"].sql("FROM t ORDER BY source_file")
    assert list(table) == ["k", "v", "source_file"] and cells(table.v) == (joined or [first, second])


def test_an_unnamed_index_of_days_is_kept(save):
    days = pd.date_range("2025-01-01", periods=50)
    table = queried(save(pd.DataFrame({"v": 1}, days).to_parquet(), "t.parquet"))
    assert cells(table["__index_level_0__"]) == list(days)


@pytest.mark.parametrize(
    ("index", "names"),
    [
        (pd.Index(np.arange(50) / 2), ["__index_level_0__"]),
        (pd.RangeIndex(2100, 2000, -2, name="year"), ["year"]),
        (pd.RangeIndex(50, name="v"), ["v.1"]),
        (pd.MultiIndex.from_product([range(10), range(5)]), ["__index_level_0__", "__index_level_1__"]),
    ],
)
def test_so_is_any_other_index_of_labels(save, index, names):
    table = queried(save(pd.DataFrame({"v": 1}, index).to_parquet(row_group_size=20), "t.parquet"))
    assert list(table) == ["v", *names] and table.set_index(names).index.tolist() == index.tolist()


def test_periods_do_not_become_numbers(save):
    months = pd.period_range("2025-01", periods=50, freq="M")
    assert list(variables(save(pd.DataFrame({"v": months}).to_parquet(), "t.parquet"))["df"].v) == list(months)


@pytest.mark.parametrize(("usual", "late", "note"), [("15%", "16%", "carry a unit"), ("7", "-", "read as missing")])
def test_the_readers_doubts_are_told(save, usual, late, note):
    assert note in load_inputs([with_late(save, usual, late)]).notes[0]


def test_two_marks_that_are_both_open_settle_nothing(save):
    with pytest.raises(AmbiguousFile):
        load_inputs([with_late(save, "12,345", "1.250", ";")])


def test_a_far_date_is_a_date_in_the_first_row_too(save):
    assert read_table(with_late(save, "9999-12-31", "2025-01-31")).v.dt.year.max() == 9999


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()])
def test_a_stored_nan_is_missing_as_in_a_small_file(tmp_path, kind):
    (folder := tmp_path / "t").mkdir()
    for name, last in [("1", np.nan), ("2", 9.0)]:
        table = pa.table({"v": pa.array([1.0] * 99 + [last], kind)})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=10)
    answer = variables(folder)["db"].sql("SELECT count(v), count_if(v > 5), max(v), sum(v) FROM t")
    assert answer.iloc[0].tolist() == [199, 1, 9, 207]


@pytest.mark.parametrize("zone", ["Europe/Oslo", "CET", "+01:00", "+05:30", "-03:30"])
def test_days_are_those_of_the_files_time_zone(save, zone):
    moment = pd.Timestamp("2025-01-01 00:10", tz=zone)
    db = variables(save(pd.DataFrame({"moment": [moment] * 50}).to_parquet(), "t.parquet"))["db"]
    assert db.sql("FROM t").moment[0].isoformat() == moment.isoformat()
    assert db.sql("SELECT DISTINCT year(moment), hour(moment) FROM t").values.tolist() == [[2025, 0]]


def test_so_are_those_of_nested_timestamps(save):
    moment = pd.Timestamp("2025-01-01 00:10", tz="+05:30")
    frame = pd.DataFrame({"moments": [[moment], None] * 25, "event": [{"times": [moment], "n": 1}] * 50})
    db = variables(save(frame.to_parquet(), "t.parquet"))["db"]
    assert db.sql("SELECT DISTINCT year(event.times[1]) FROM t").values.tolist() == [[2025]]
    others = "MAP {1: moments[1]}, array_value(moments[1]), union_value(a := moments[1])"
    rows = db.sql(f"SELECT *, {others} FROM t")
    moments, event, by_key, array, either = rows.iloc[0]
    found = {each.isoformat() for each in (moments[0], event["times"][0], by_key[1], array[0], either)}
    assert found == {moment.isoformat()} and rows.moments[1] is None


def in_every_form(save, monkeypatch, header, *parts):
    """The rows as one file and as a folder, each small and large."""
    whole = save(header + "".join(parts), "whole/t.csv")
    for number, part in enumerate(parts):
        folder = save(header + part, f"parts/t/{number}.csv").parent
    tables = [queried(whole), queried(folder)]
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 10**9)
    tables += [load_inputs([source]).symbols["df"] for source in (whole, folder)]
    return [table.drop(columns="source_file", errors="ignore") for table in tables]


@pytest.mark.parametrize(
    ("spelled", "read"),
    [
        (["3.1", "3.10"], None),
        (["3.10", "3", "3.1"], None),
        (["3,1", "3,10"], None),
        (["3.1", " 3.10 ", ""], ["3.1", "3.10", None]),
        (["3.120", "3.12"], None),
        (["7", "12e3"], None),
        (["", "123,456,789"], [None, "123,456,789"]),
        (["3.1", "3.20"], [3.1, 3.2]),
        (["3.1", "3.10", "3.05"], [3.1, 3.1, 3.05]),
        (["3.1", "3.10", "12345"], [3.1, 3.1, 12345]),
        (["-1", "3.1", "3.10"], [-1, 3.1, 3.1]),
    ],
)
def test_releases_and_codes_are_told_by_the_whole_table(save, monkeypatch, spelled, read):
    for table in in_every_form(save, monkeypatch, "key;v\n", *(f"k;{cell}\n" * 300 for cell in spelled)):
        assert cells(table.v[::300]) == (read or spelled)


@pytest.mark.parametrize("empty", [",", "", " , ", '"",""'])
def test_a_row_of_missing_values_is_no_empty_row(save, monkeypatch, empty):
    rows = "a,1\n" * 300
    for table in in_every_form(save, monkeypatch, "key,v\n", f"{rows}{empty}\n{rows}", f"{rows}N/A,NULL\n,NaN\n{rows}"):
        assert (len(table), table.v.count(), table.v.sum()) == (1202, 1200, 1200)


@pytest.mark.parametrize(("gaps", "count"), [("\nNULL\n", 1), ('""\n', 1), ('\n""\n', 2), (" \n", 0)])
def test_nor_is_it_in_a_table_of_one_column(save, gaps, count):
    path = save("v\n" + "1\n" * 600 + gaps + "2\n" * 600, "t.csv")
    assert cells(queried(path).v) == cells(read_table(path).v) == [1] * 600 + [None] * count + [2] * 600


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (date(2025, 1, 1), pd.Timestamp("2025-01-02 10:30"), pd.to_datetime(["2025-01-01 00:00", "2025-01-02 10:30"])),
        (date(9999, 12, 31), pd.Timestamp(2025, 1, 2), [pd.Timestamp(9999, 12, 31), pd.Timestamp(2025, 1, 2)]),
        (Decimal("1.5"), 2, [1.5, 2]),
        (date(2025, 1, 1), pd.Timestamp(2025, 1, 2).as_unit("ns"), pd.to_datetime(["2025-01-01", "2025-01-02"])),
        (Decimal("1.5"), date(2025, 1, 1), ["1.5", "2025-01-01"]),
    ],
)
def test_small_parquet_files_are_joined_like_large_ones(save, monkeypatch, first, second, joined):
    for number, value in enumerate([first, second]):
        folder = save(pd.DataFrame({"k": "x" * 99, "v": [value]}).to_parquet(), f"t/{number}.parquet").parent
    large = queried(folder)
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 10**9)
    assert cells(load_inputs([folder]).symbols["df"].v) == cells(large.v) == list(joined)


@pytest.mark.parametrize("exact", [Decimal("1.5"), 2**60 + 1])
def test_integers_with_gaps_stay_numbers_beside_exact_ones(monkeypatch, tmp_path, exact):
    (tmp_path / "t").mkdir()
    for number, values in enumerate([[exact], [2, None]]):
        pq.write_table(pa.table({"k": ["x" * 99] * len(values), "v": values}), tmp_path / "t" / f"{number}.parquet")
    large = queried(tmp_path / "t")
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 10**9)
    small = load_inputs([tmp_path / "t"]).symbols["df"]
    assert cells(small.v) == cells(large.v) == [exact, 2, None] and small.v.sum() == exact + 2


@pytest.mark.parametrize(("header", "row", "empty"), [("v", "1", ""), ("key,v", "NULL,1", ",")])
def test_an_empty_row_alone_does_not_have_numbers_read_as_text(save, header, row, empty):
    scope = variables(save(f"{header}\n" + f"{row}\n" * 600 + f"{empty}\n", "t.csv"))
    assert "CAST" not in scope["inputs"].reading_code and len(scope["db"].sql("FROM t")) == 600


def test_rows_keep_the_order_of_their_files(save):
    for number in range(10):
        folder = save("key,v\n" + f"k, {number}\n" * 50 + "k,NA\n", f"t/{number}.csv").parent
    assert queried(folder).v.dropna().tolist() == np.arange(10).repeat(50).tolist()


def test_a_name_is_not_taken_for_a_part_of_a_note(save):
    path = save("a stays text: b,a stays text: c,it's\n" + "15%,15%,15%\n" * 99, "t.csv")
    [note] = load_inputs([path]).notes
    assert """'a stays text: b', 'a stays text: c', "it's" stays text: its numbers carry a unit""" in note


def test_an_empty_row_changes_no_type(save):
    rows = "a,True,1,1.5,2025-01-31,2025-01-31T10:30,2025-01-31T10:00:00Z,31/01/2025,\n" * 50
    plain, gapped = (queried(save(f"a,b,c,d,e,f,g,h,i\n{rows}{gap}{rows}", "t.csv")) for gap in ("", ",,,,,,,,\n"))
    pd.testing.assert_frame_equal(plain, gapped)
