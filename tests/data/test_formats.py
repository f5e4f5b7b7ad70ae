import json
import subprocess
import sys
from datetime import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from pandas.testing import assert_frame_equal

from codeagent.core.errors import InputError
from codeagent.data import ReadWarning, read_table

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
        ("a.xlsx", "not a workbook", "workbook"),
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


def test_the_package_imports_without_pandas_and_then_names_the_extra():
    code = "import sys; sys.modules['pandas'] = None; from codeagent.data import read_table; read_table('a.csv')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[data]"' in done.stderr
