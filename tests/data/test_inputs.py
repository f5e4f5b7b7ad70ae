import io
import json
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from codeagent.analysis.source import open_source, start_for
from codeagent.core.errors import InputError
from codeagent.data import Inputs, Origin, ReadOptions, load_inputs, read_table, reload_inputs
from codeagent.sandbox import LandlockRuntime, SandboxLimits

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


@pytest.mark.parametrize(
    ("name", "head", "rows"),
    [
        ("a.csv", "id,land,x,day\n", "007,NA,0.1234567890123456789,2025-01-31\n8,MARKED,NA,2025-02-03\n"),
        ("a.csv", "Title\n\nid; land ;x;day\n", "007;MARKED;1.234,5;03/02/2025\n8;NA;2,5;31/01/2025\n"),
        ("a.csv", "id,note\n", '9007199254740993,"MARKED\non two lines"\n,b\n'),
        ("a.jsonl", "", '{"id": "007", "land": "MARKED", "x": 0.30000000000000004, "day": "2025-01-31"}\n'),
    ],
)
@pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")
def test_a_large_file_is_a_path_with_a_call_that_reads_it_rightly(save, every_file_is_large, name, head, rows):
    path = save(head + rows * 30_000, name)
    inputs = load_inputs([path])
    assert inputs.symbols == {"data_path": path}
    assert_frame_equal(eval(inputs.read_code["data_path"], {"pd": pd, **inputs.symbols}), read_table(path))
    assert f"df = {inputs.read_code['data_path']}" in inputs.reading_code
    assert "MARKED" not in inputs.descriptions["data_path"]
    assert inputs.memory_mb > load_inputs([save(TABLE)]).memory_mb


def as_the_sandbox_has_it(inputs):
    scope = dict(inputs.symbols)
    exec(inputs.reading_code, scope)
    return scope["df"]


@pytest.fixture
def sparse_samples(monkeypatch, every_file_is_large):
    for name, size in {"_HEAD_BYTES": 300, "_WINDOW_BYTES": 200, "_WINDOWS": 1, "_BLOCK_BYTES": 2000}.items():
        monkeypatch.setattr(f"codeagent.data.large.{name}", size)


@pytest.mark.parametrize(
    ("usual", "late", "stays_a_path"),
    [
        ("7", "007", True),
        ("7", "NA", True),
        ("7", "seven", True),
        ("7", '"1,234"', True),
        ("7", "9007199254740993", True),
        ("7", "+4915112345678", True),
        ("7", "(5)", False),
        ("7.5", "0.1234567890123456789012", True),
        ("7.5", "1.2345678901234567e-05", True),
        ("7.5", "9E+99", True),
        ("7", "1e-05", True),
        ("7", "12E3", True),
        ("DE", "NA", True),
        ("DE", '"two\nlines, ""quoted"""', True),
        ("DE", "DE ", False),
        ("DE", "'=1", False),
        ("DE", "e\u0301", False),
        ("DE", "DE\n,", False),
        ("", "007", True),
        ("True", "", True),
        ("2025-01-31", "soon", True),
        ("31/01/2025", "1/2/2025", True),
        ("31/01/2025", "01/31/2025", True),
    ],
)
@pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")
def test_what_lies_outside_the_sample_is_read_rightly(save, sparse_samples, usual, late, stays_a_path):
    rows = f"k,{usual}\n" * 600
    path = save(f"key,v\n{rows}k,{late}\n{rows}")
    inputs = load_inputs([path])
    assert bool(inputs.read_code) == stays_a_path
    assert as_the_sandbox_has_it(inputs).v.astype(object).equals(read_table(path).v.astype(object))


@pytest.mark.parametrize(("separator", "marks"), [(",", ",."), (";", ",."), (";", ".,"), (",", ".,")])
@pytest.mark.parametrize("usual", ["7", "1,234", "1,234.5"])
@pytest.mark.parametrize("late", ["-123,456,789.123456", "0.9762551055929201", "1e-45", "1,23", "0,123"])
@pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")
def test_so_is_a_late_number_among_grouped_ones(save, sparse_samples, separator, marks, usual, late):
    row, odd = (f'"1,000.5"|"{cell}"\n'.translate(str.maketrans(",.|", marks + separator)) for cell in (usual, late))
    path = save(f"price{separator}v\n{row * 200}{odd}{row * 200}")
    assert_frame_equal(as_the_sandbox_has_it(load_inputs([path])), read_table(path), check_exact=True)


def test_a_late_number_with_two_readings_is_refused(save, sparse_samples):
    rows = "k;7\nk;\n" * 300
    with pytest.raises(InputError, match=r"'1\.234' could be"):
        load_inputs([save(f"key;v\n{rows}k;1.234\n{rows}")])


@pytest.mark.parametrize("row", range(100, 12_000, 700))
def test_a_code_is_found_in_any_block(save, sparse_samples, row):
    path = save("key,v\n" + "k,7\n" * row + "k,007\n" + "k,7\n" * (12_000 - row))
    assert as_the_sandbox_has_it(load_inputs([path])).v[row] == "007"


def test_the_runtime_that_starts_early_is_the_one_that_fits(tmp_path, monkeypatch):
    path, started = tmp_path / "large.csv", []
    with path.open("wb") as file:
        file.truncate(500_000_000)
    monkeypatch.setattr(LandlockRuntime, "warm_up", lambda runtime, *_: started.append(runtime))

    def fitted(bytes_in_memory):
        inputs = Inputs({"data_path": path}, bytes_in_memory=bytes_in_memory)
        runtime = open_source(lambda: inputs, [path], given)[1]
        assert runtime.limits.memory_mb >= inputs.memory_mb and runtime.limits.seconds == 5
        return runtime

    given = LandlockRuntime(limits=SandboxLimits(seconds=5))
    start_for([path], given)
    assert [fitted(800_000_000)] == started
    assert fitted(2_000_000_000) is not started[0]


@pytest.mark.parametrize("late", ['{"k": 1, "v": "N/A"}', '{"k": 1, "v": {"w": 1}}', '{"k": 1, "v": "007"}'])
@pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")
def test_a_late_json_line_is_read_rightly(save, sparse_samples, late):
    rows = '{"k": 1, "v": 7}\n' * 200
    path = save(f"{rows}{late}\n{rows}", "a.jsonl")
    assert_frame_equal(as_the_sandbox_has_it(load_inputs([path])), read_table(path))


@pytest.mark.parametrize(("usual", "late"), [("2025-01-31", "2025-02-30"), ("31/01/2025", "30/02/2025")])
def test_a_late_day_that_does_not_exist_stops_the_reading(save, sparse_samples, usual, late):
    rows = f"k,{usual}\n" * 600
    with pytest.raises(ValueError, match="as a scalar of type timestamp"):
        as_the_sandbox_has_it(load_inputs([save(f"key,v\n{rows}k,{late}\n{rows}")]))


def test_keys_that_first_occur_far_down_all_become_columns(save, sparse_samples):
    rows = '{"k": 1}\n' * 400
    path = save(rows + '{"k": 1, "x": 1.5}\n' + rows + '{"k": 1, "y": 2.5}\n' + rows.rstrip(), "a.jsonl")
    assert list(load_inputs([path]).columns["data_path"]) == ["k", "x", "y"]


def test_a_large_files_successor_may_be_one_that_pandas_would_misread(save, every_file_is_large):
    origins = load_inputs([save("name,n\nAnn,1\n")]).origins
    inputs = reload_inputs(origins, [save("name,n\nAnn ,1\nBob,2\nTotal,3\n", "next.csv")])
    assert as_the_sandbox_has_it(inputs).name.tolist() == ["Ann", "Bob"]


@pytest.mark.parametrize("ending", ["Total,400000\n", ",400000\n", "Source: the ledger\n"])
def test_a_large_file_that_pandas_would_misread_is_read_here(save, every_file_is_large, ending):
    inputs = load_inputs([save("name,n\n" + "Ann,1\n" * 400_000 + ending)])
    assert inputs.symbols["df"].shape == (400_000, 2)


def test_a_large_database_or_parquet_file_is_a_path(database, tmp_path, every_file_is_large):
    pd.DataFrame({"a": ["MARKED"]}).to_parquet(tmp_path / "a.parquet")
    inputs = load_inputs([database, tmp_path / "a.parquet"])
    scope = {"pd": pd, **inputs.symbols}
    exec(inputs.reading_code, scope)
    assert scope["a"].a.tolist() == ["MARKED"]
    with closing(scope["shop_1"]) as connection, pytest.raises(sqlite3.OperationalError, match="readonly"):
        connection.execute("DELETE FROM class")
    assert "MARKED" not in str(inputs.descriptions)


def test_a_symbol_keeps_its_form_whatever_the_next_files_size(save, monkeypatch):
    path = save(TABLE)
    as_frame = load_inputs([path]).origins
    with monkeypatch.context() as patch:
        patch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
        as_path = load_inputs([path]).origins
        assert reload_inputs(as_frame, [path]).symbols["df"].shape == (1, 2)
    assert reload_inputs(as_path, [path]).symbols == {"data_path": path}
