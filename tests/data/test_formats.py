import bz2
import gzip
import json
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
from pandas.testing import assert_frame_equal

from codeagent.core.errors import InputError
from codeagent.data import ReadWarning, packing, read_table, write_table
from tests.support.reading import table_in, tables_in

pytestmark = pytest.mark.filterwarnings("error")

RECORDS = [{"id": "007", "n": 2**53 + 1, "x": 1.234}, {"id": "NA", "n": None, "x": 2.125}]
EXPECTED = pd.DataFrame({"id": ["007", "NA"], "n": pd.array([2**53 + 1, None]), "x": [1.234, 2.125]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.JSONL", "\r\n\n".join(map(json.dumps, RECORDS))),
        ("lines.json", "\n".join(map(json.dumps, RECORDS))),
        ("download", json.dumps({"count": 2, "result": {"items": RECORDS}})),
        ("columns.json", json.dumps(EXPECTED.to_dict("list"))),
        *(("a.json", EXPECTED.to_json(orient=orient)) for orient in ("columns", "split")),
    ],
)
def test_json_shapes(save, name, text):
    assert_frame_equal(read_table(save(text, name)), EXPECTED)


def test_nested_objects_become_columns_and_lists_stay(save):
    frame = read_table(save('{"tags": ["a"], "who": {"name": "Ann"}}', "one.jsonl"))
    assert frame.to_dict("records") == [{"tags": ["a"], "who.name": "Ann"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[{"a": 1},\n{"a"}]', "line 2"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", '[{"a": "\\ud800"}]', "Unicode"),
        ("a.json", '{"a": [{"x": 1}], "b": [{"x": 2}]}', "'a', 'b'.*--sheet"),
        ("a.xlsx", b"PK\3\4 and no more", "zip archive or workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0" + bytes(600), "damaged workbook"),
        ("a.xls", "<html><table><tr><td>1</td></tr></table></html>", "HTML"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        ("a.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "gzip"),
        ("a.csv.gz", gzip.compress(gzip.compress(b"a,b\n1,2\n", mtime=0), mtime=0), "packed twice"),
        ("a.pdf", "%PDF-1.4 and no more", "PDF"),
        ("a.dta", "no Stata", "Stata"),
        ("a.sas7bdat", "no SAS", "SAS"),
        ("a.feather", "no Arrow", "Arrow"),
        ("a.parquet", "PAR1 and no more", "Parquet"),
        ("a.db", "not a database, though long enough to have a header" * 9, "SQLite"),
    ],
)
def test_refusals_name_their_cause(save, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_table(save(content, name))


def test_parquet_keeps_its_types(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert_frame_equal(read_table(tmp_path / "a.parquet"), EXPECTED)


def test_unsigned_integers_with_gaps_are_not_rounded(tmp_path):
    pq.write_table(pa.table({"id": pa.array([2**63 + 1, None], pa.uint64())}), tmp_path / "a.parquet")
    assert int(read_table(tmp_path / "a.parquet").id[0]) == 2**63 + 1


LONG = 2**53 + 1


@pytest.mark.parametrize(
    ("cells", "pick"),
    [
        (pa.array([[LONG, None], [1]]), lambda cell: cell[0]),
        (pa.array([{"id": LONG}, None]), lambda cell: cell["id"]),
        (pa.array([[{"id": LONG}], [{"id": None}]]), lambda cell: cell[0]["id"]),
        (pa.array([[("a", LONG)], [("b", None)]], pa.map_(pa.string(), pa.int64())), lambda cell: cell[0][1]),
    ],
)
def test_nested_integers_with_gaps_are_not_rounded(tmp_path, cells, pick):
    pq.write_table(pa.table({"v": cells, "small": [1, None], "long": [LONG, None]}), tmp_path / "a.parquet")
    frame = read_table(tmp_path / "a.parquet")
    assert int(pick(frame.v[0])) == LONG
    assert (frame.small.dtype, frame.long.dtype) == ("float64", "Int64")


@pytest.mark.parametrize("index", [["id"], ["id", "k"]])
def test_an_index_with_gaps_is_not_rounded(save, index):
    frame = pd.DataFrame({"id": pd.array([LONG, None]), "k": "a", "v": 1}).set_index(index)
    assert int(read_table(save(frame.to_parquet(), "a.parquet")).reset_index().id[0]) == LONG


@pytest.mark.parametrize(("whole", "dtype"), [(2, "float64"), (LONG, object)])
def test_sqlite_integers_among_floats_are_not_rounded(tmp_path, whole, dtype):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript(f"CREATE TABLE t (v NUMERIC); INSERT INTO t VALUES ({whole}), (1.5)")
    cells = read_table(tmp_path / "a.db").v
    assert (cells.tolist(), cells.dtype) == ([whole, 1.5], dtype)


def test_a_sheet_as_people_lay_it_out(workbook):
    rows = [
        ["Orders"],
        [],
        [None, "id", "day ", 2025, "x"],
        [None, "007", datetime(2025, 1, 31), 3, 1.234],
        [None, 12, "2025-02-03", "4", 2.125],
        [None, "Total", None, 7],
    ]
    with pytest.warns(ReadWarning) as notes:
        frame = read_table(workbook({"Notes": [["Read me"]], "Blank": [], "Orders": rows}))
    days = [datetime(2025, 1, 31), datetime(2025, 2, 3)]
    assert frame.to_dict("list") == {"id": ["007", "12"], "day": days, "2025": [3, 4], "x": [1.234, 2.125]}
    assert len(notes) == 3


def test_several_sheets_need_a_choice(workbook):
    path = workbook({"North": [["a", "b"], [1, 2]], "South": [["a"], [3]]})
    with pytest.raises(InputError, match=r"'North', 'South'.*--sheet"):
        read_table(path)
    with pytest.raises(InputError, match=r"'West'.*'North', 'South'"):
        read_table(path, sheet="West")
    assert read_table(path, sheet="south").a.tolist() == [3]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "region")
        sheet.merge_range("A2:A3", "North")
        sheet.write_column("B1", ["n", 1, 2])
    assert read_table(tmp_path / "a.xlsx").region.tolist() == ["North", "North"]


def test_a_merged_figure_counts_once_and_a_merged_name_is_not_doubled(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for area, value in {"A1:A2": "order", "B1:C1": "sold", "D1:E1": "post", "A3:A4": 17, "D3:D4": 5}.items():
            sheet.merge_range(area, value)
        sheet.write_row("B2", ["n", "kg", "n", "kg"])
        for column in "BCE":
            sheet.write_column(f"{column}3", [1, 2])
    frame = read_table(tmp_path / "a.xlsx")
    assert (frame.order.tolist(), frame["post n"].sum()) == ([17, 17], 5)


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
@pytest.mark.parametrize("index", [[1, 5], ["a", "b"]])
def test_json_from_pandas_keeps_its_columns_and_labels(save, orient, index):
    frame = pd.DataFrame({"item": ["rope", "sail"], "n": [4, 9]}, index=index)
    found = table_in(save(frame.to_json(orient=orient), "a.json")).frame
    assert found.pop("key").tolist() == index
    assert found.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (pd.Series([4, 9], [1, 5]).to_json(), {"key": [1, 5], "value": [4, 9]}),
        (pd.Series([4, 9], ["a", "b"], name="n").to_json(orient="split"), {"key": ["a", "b"], "n": [4, 9]}),
        (pd.DataFrame({2024: [1], 2025: [2]}, ["a"]).to_json(), {"key": ["a"], "2024": [1], "2025": [2]}),
        (pd.DataFrame({"k": ["a"], "parts": [[{"n": 1}]]}).to_json(), {"k": ["a"], "parts": [[{"n": 1}]]}),
    ],
)
def test_other_json_from_pandas_is_not_transposed(save, text, expected):
    assert table_in(save(text, "a.json")).frame.to_dict("list") == expected


def test_fields_beside_the_records_are_context(save):
    assert table_in(save('{"unit": "USD thousands", "rows": [{"n": 1}]}', "a.json")).context == ["unit: USD thousands"]


def test_stored_text_stays_text(save, workbook):
    columns = {"a": ["3.10", "3.9"], "b": ["12", "13"], "c": ["true", "false"], "d": ["N/A", "x"], "e": [3.9, "3.10"]}
    book = workbook({"S": [list(columns), *zip(*columns.values(), strict=True)]})
    for path in (book, save(json.dumps(columns), "a.json")):
        assert table_in(path).frame.to_dict("list") == columns | {"e": ["3.9", "3.10"]}


def test_a_sheet_of_notes_is_context(workbook):
    path = workbook({"Notes": [["In thousands"]], "Sales": [["a", "b"], [1, 2]]})
    assert table_in(path).context == table_in(path, sheet="Sales").context == ["Sheet 'Notes': In thousands"]


def test_a_column_of_sentences_under_a_name_is_a_table(workbook):
    comments = [["comment"], ["The food was very good"], ["We waited for an hour"]]
    path = workbook({"Sales": [["a", "b"], [1, 2]], "Feedback": comments, "Sheet3": comments[1:]})
    assert {table.options.sheet: len(table.frame) for table in tables_in(path)} == {"Sales": 1, "Feedback": 2}


def test_formulas_that_were_never_calculated_are_refused(tmp_path, workbook):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, "=A2*2"]):
        book.active.append(row)
    book.save(tmp_path / "no values.xlsx")
    zeros = workbook({"Sums": [["a", "b"], [1, "=A2*2"]], "Data": [["a"], [3]]})
    for path in (tmp_path / "no values.xlsx", zeros):
        with pytest.raises(InputError, match="never calculated"):
            tables_in(path)
    assert read_table(zeros, sheet="Data").a.tolist() == [3]
    with xlsxwriter.Workbook(tmp_path / "values.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["a", 0, 1])
        sheet.write("B1", "b")
        sheet.write_formula("B2", "=A2*2", None, 0)
        sheet.write_formula("B3", "=A3*2", None, 2)
    assert read_table(tmp_path / "values.xlsx").b.tolist() == [0, 2]


def with_stray_cell(path, place):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["a", "b"], [1, 2], [3, 4]], 2):
            sheet.write_row(number, 1, row)
        sheet.write(place, "stray")
    return path


def test_a_stray_cell_far_from_the_table(tmp_path):
    table = table_in(with_stray_cell(tmp_path / "a.xlsx", "J1048576"))
    assert (table.frame.to_dict("list"), table.context) == ({"a": [1, 3], "b": [2, 4]}, ["stray"])
    assert table.options.header_row == 3
    with pytest.raises(InputError, match="stray cell"):
        read_table(with_stray_cell(tmp_path / "b.xlsx", "XFD1048576"))


def test_a_wide_row_at_the_foot_of_an_empty_sheet_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_row("A1048576", range(500))
    with pytest.raises(InputError, match="stray cell"):
        read_table(tmp_path / "a.xlsx")


def test_scattered_cells_may_not_make_a_huge_table(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for at in range(1800):
            sheet.write(at, at, "x")
    with pytest.raises(InputError, match="far more memory"):
        read_table(tmp_path / "a.xlsx")


def changed_ods(folder, part, old, new):
    pd.DataFrame({"a": ["x"], "b": ["y"], "c": ["z"]}).to_excel(folder / "plain.ods", engine="odf", index=False)
    with zipfile.ZipFile(folder / "plain.ods") as plain, zipfile.ZipFile(folder / "a.ods", "w") as changed:
        for name in plain.namelist():
            changed.writestr(name, plain.read(name).replace(old, new) if name == part else plain.read(name))
    return folder / "a.ods"


def test_a_row_repeated_until_memory_runs_out_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    repeated = b'<table:table-row table:number-rows-repeated="1000000">'
    with pytest.raises(InputError, match="far more memory"):
        read_table(changed_ods(tmp_path, "content.xml", b"<table:table-row>", repeated))


@pytest.mark.parametrize("kind", [b"", b'office:value-type="float"'])
def test_an_ods_formula_without_a_value_is_refused(tmp_path, kind):
    end = b"</table:table-row>"
    with pytest.raises(InputError, match="never calculated"):
        read_table(
            changed_ods(tmp_path, "content.xml", end, b'<table:table-cell table:formula="of:=1" %b/>' % kind + end)
        )


def test_a_password_is_named(tmp_path):
    entry = b"<manifest:file-entry><manifest:encryption-data></manifest:encryption-data></manifest:file-entry>"
    end = b"</manifest:manifest>"
    with pytest.raises(InputError, match="protected by a password"):
        read_table(changed_ods(tmp_path, "META-INF/manifest.xml", end, entry + end))


def test_text_named_as_a_workbook(save):
    assert read_table(save("a\tb\n1\t2\n", "statement.xls")).to_dict("list") == {"a": [1], "b": [2]}


def test_a_zip_gives_each_table_in_it(tmp_path, workbook):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("2025/a.csv", "k,v\nx,1\n")
        archive.writestr("__MACOSX/2025/._a.csv", b"\0\5")
        archive.writestr("LICENSE.md", "Free")
        archive.write(workbook({"North": [["k", "v"], ["y", 2]]}), "b.xlsx")
    notes = []
    found = {table.options.sheet: table.frame.v[0] for table in tables_in(tmp_path / "a.zip", notes)}
    assert found == {"2025/a.csv": 1, "b.xlsx/North": 2}
    assert "LICENSE.md" in notes[0]


def test_a_bad_file_in_a_zip_does_not_hide_the_others(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "k,v\nx,1\n")
        archive.writestr("b.csv", "")
    assert read_table(tmp_path / "a.zip", sheet="a.csv").v.tolist() == [1]
    with pytest.raises(InputError, match=r"b\.csv.*empty"):
        tables_in(tmp_path / "a.zip")


def test_a_tiny_file_may_not_unpack_to_a_huge_one(save):
    with pytest.raises(InputError, match="unpacks to more than 5 MB"):
        read_table(save(bz2.compress(b"1" * 10**7), "a.csv.bz2"))


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_unpacking_has_a_limit(tmp_path, monkeypatch, suffix):
    pd.DataFrame({"a": range(1000)}).to_csv(tmp_path / f"a.csv{suffix}")
    monkeypatch.setattr(packing, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more"):
        read_table(tmp_path / f"a.csv{suffix}")


def test_labels_of_a_statistical_file(tmp_path):
    labels = {"sex": {1: "f", 2: "m"}, "age": {99: "refused"}}
    frame = pd.DataFrame({"sex": [2, 1], "age": [40, 99]})
    pyreadstat.write_sav(frame, tmp_path / "a.sav", column_labels={"age": "In years"}, variable_value_labels=labels)
    table = table_in(tmp_path / "a.sav")
    assert table.frame.to_dict("list") == {"sex": ["m", "f"], "age": [40, 99]}
    assert table.context == ["age: In years", "Codes in age: 99.0 = refused"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_time_that_python_cannot_hold_is_refused(tmp_path, is_nested):
    stamps = pa.array([17 * 10**17], pa.timestamp("us", "UTC"))
    pq.write_table(
        pa.table({"seen": pa.StructArray.from_arrays([stamps], ["first"]) if is_nested else stamps}),
        tmp_path / "a.parquet",
    )
    with pytest.raises(InputError, match="Parquet"):
        read_table(tmp_path / "a.parquet")


def test_a_dict_of_tables_is_written_as_sheets(tmp_path):
    frame = pd.DataFrame({"k": ["=1", "y"], "v": [1, 2]})
    tables = {"Q1/Q2": frame, "q1:q2": frame, "x" * 40: frame.set_index("k").v}
    found = tables_in(write_table(tables, tmp_path / "a.xlsx"))
    assert [table.options.sheet for table in found] == ["Q1 Q2", "q1 q2 2", "x" * 31]
    assert all(table.frame.equals(frame) for table in found)
    with pytest.raises(InputError, match=r"3 tables.*\.xlsx"):
        write_table(tables, tmp_path / "a.csv")


def test_the_package_imports_without_pandas_and_then_names_the_extra():
    code = "import sys; sys.modules['pandas'] = None; from codeagent.data import read_table; read_table('a.csv')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[data]"' in done.stderr
