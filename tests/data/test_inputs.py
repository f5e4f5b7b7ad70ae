import io
import json
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from codeagent.core.errors import InputError
from codeagent.data import Origin, ReadOptions, load_inputs, reload_inputs

TABLE = "a,b\n1,2\n"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "shop #1?.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            '''CREATE TABLE "Order ""Lines""" (id INTEGER, code TEXT);
            INSERT INTO "Order ""Lines""" VALUES (9007199254740993, '007'), (NULL, 'MARKED');
            CREATE TABLE class (id INTEGER PRIMARY KEY AUTOINCREMENT);'''
        )
    return path


@pytest.fixture
def every_file_is_large(monkeypatch):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)


def test_names_are_valid_distinct_and_shadow_nothing(save, tmp_path):
    for name in [
        "2025.csv",
        "Q1 Sales (é).csv",
        "for.csv",
        "list.csv",
        "pd.csv",
        "s.csv",
        "s.tsv",
        "売上.csv",
        "€.csv",
    ]:
        save(TABLE, name)
    for name in [".hidden.csv", "~$lock.xlsx", "readme.md"]:
        save("x", name)
    inputs = load_inputs([tmp_path, tmp_path / "s.csv"])
    names = ["table_2025", "q1_sales_e", "for_table", "list_table", "pd_table", "s", "s_2", "table", "売上"]
    assert list(inputs.symbols) == names
    assert inputs.notes == [f"{tmp_path}: Left out readme.md."]


def test_every_sheet_is_loaded(workbook, save):
    book = workbook({"North": [["a", "b"], [1, 2]], "South": [["a", "b"], [3, 4]]})
    assert list(load_inputs([book]).symbols) == ["north", "south"]
    assert list(load_inputs([book, save(TABLE)]).symbols) == ["book_north", "book_south", "table"]
    assert load_inputs([book], ReadOptions(sheet="South")).symbols["df"].a.tolist() == [3]


def test_a_database_gives_its_tables_and_is_not_changed(database):
    before = database.read_bytes()
    symbols = load_inputs([database]).symbols
    assert list(symbols) == ["order_lines", "class_table"]
    assert symbols["order_lines"].iloc[0].tolist() == [9007199254740993, "007"]
    assert database.read_bytes() == before


@pytest.mark.parametrize(
    "data", [TABLE.encode(), b'{"a": 1, "b": 2}\n', pd.DataFrame({"a": [1], "b": [2]}).to_parquet()]
)
def test_standard_input(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert load_inputs(["-"]).symbols["df"].to_dict("list") == {"a": [1], "b": [2]}


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no file"):
        load_inputs([tmp_path])


def test_next_months_files_get_the_same_names_and_options(save):
    first = load_inputs([save("day;n\n31/03/2025;1,5\n", "sales_03.csv"), save(TABLE, "stock_03.csv")])
    stored = json.dumps({name: origin.to_dict() for name, origin in first.origins.items()})
    origins = {name: Origin.from_dict(data) for name, data in json.loads(stored).items()}
    files = [save(TABLE, "stock_04.csv"), save("day;n\n01/04/2025;1.234\n", "sales_04.csv")]
    assert reload_inputs(origins, files).symbols["sales_03"].iloc[0].tolist() == [pd.Timestamp(2025, 4, 1), 1234]
    with pytest.raises(InputError, match="Give 2 file"):
        reload_inputs(origins, files[:1])


def test_a_lone_sheet_may_be_renamed_but_one_of_several_may_not(workbook):
    rows = [["a", "b"], [1, 2]]
    april = workbook({"April": rows}, "april.xlsx")
    assert list(reload_inputs(load_inputs([workbook({"March": rows})]).origins, [april]).symbols) == ["df"]
    with pytest.raises(InputError, match="no sheet or table 'North'"):
        reload_inputs(load_inputs([workbook({"North": rows, "South": rows})]).origins, [april])
