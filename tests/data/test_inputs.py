import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from codeagent.core.errors import InputError
from codeagent.data import AmbiguousFile, Origin, ReadOptions, load_inputs, reload_inputs
from tests.support.windows import ON_WINDOWS

TABLE = "a,b\n1,2\n"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / ("shop #1%.db" if ON_WINDOWS else "shop #1?.db")
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            '''CREATE TABLE "Order ""Lines""" (id INTEGER, code TEXT);
            INSERT INTO "Order ""Lines""" VALUES (9007199254740993, '007'), (NULL, 'MARKED');
            CREATE TABLE class (id INTEGER PRIMARY KEY AUTOINCREMENT);'''
        )
    return path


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
        save(f"a,{name}\n1,2\n", name)
    for name in [".hidden.csv", "~$lock.xlsx", "key.pem"]:
        save("x", name)
    inputs = load_inputs([tmp_path, tmp_path])
    names = ["table_2025", "q1_sales_e", "for_table", "list_table", "pd_table", "s", "s_2", "table", "売上"]
    assert list(inputs.symbols) == names
    assert inputs.notes == [f"{tmp_path}: Left out key.pem."]


def test_files_may_be_on_different_drives(save):
    """Under Wine, the tests are on Z: and the temporary folder on C:."""
    here = Path(__file__).parents[2] / "examples" / "rides.csv"
    other = save(here.read_bytes().replace(b"Porto", b"Faro"), "more/rides.csv")
    for sources in ([here, other], [here.with_name("rides.cs[v]"), other.parent]):
        rows = sum(map(len, load_inputs(sources).symbols.values()))
        assert rows == 2 * len(load_inputs([here]).symbols["df"])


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


def test_frames_keep_their_names_and_are_not_changed_later():
    frame = pd.DataFrame({"a": [1]})
    inputs = load_inputs([frame, {"Orders": frame, "by month": frame, "pd": frame}, frame])
    frame.loc[0, "a"] = 2
    assert {name: table.a[0] for name, table in inputs.symbols.items()} == dict.fromkeys(
        ["Orders", "by_month", "pd_table", "df", "df_2"], 1
    )


@pytest.mark.parametrize("source", [7, ["a.csv"], {"a": [1]}, pd.Series([1]), None])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(InputError, match="is no source"):
        load_inputs([source])


def test_a_large_sqlite_file_is_queried_where_it_is(database, monkeypatch):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    assert load_inputs([database]).symbols["db"].sql('SELECT code FROM "Order ""Lines"""').code[0] == "007"


def months(save, count=3, folder="sales"):
    for month in range(1, count + 1):
        path = save(f"day,units\n2025-{month % 12 + 1:02}-01,{month}\n", f"{folder}/sales_{month:02}.csv")
    return path.parent


def test_a_folders_files_with_the_same_columns_are_one_table(save):
    folder = months(save)
    save("units,day\n4,2025-05-01\n", "sales/late/sales_04.csv")
    assert load_inputs([folder]).symbols["df"].drop(columns="day").to_dict("list") == {
        "units": [4, 1, 2, 3],
        "source_file": ["late/sales_04.csv", "sales_01.csv", "sales_02.csv", "sales_03.csv"],
    }
    save(TABLE, "sales/prices.csv")
    save("A unit is a box.", "sales/README.md")
    save("Active means paid.", "sales/codeagent.md")
    inputs = load_inputs([folder])
    assert (list(inputs.symbols), inputs.definitions) == (["sales", "prices", "readme_path"], "Active means paid.")
    assert load_inputs([f"{folder}/sales_0[23].csv"]).symbols["df"].units.tolist() == [2, 3]
    assert len(load_inputs([f"{folder}/**/sales*"]).symbols["df"]) == 4
    with pytest.raises(InputError, match="No file matches"):
        load_inputs([f"{folder}/*.xlsx"])


def test_a_month_that_is_not_in_the_table_is_pointed_out(save):
    folder = months(save)
    save(b"day,units\n\xe9,1\n", "sales/sales_04.csv")
    inputs = load_inputs([folder])
    assert list(inputs.symbols) == ["df", "sales_04_path"] and "lacks sales_04.csv" in str(inputs.about["df"].doubts)
    save("day,units,note\n2025-01-01,1,x\n", "sales/may.csv")
    assert "lacks may.csv, sales_04.csv" in str(load_inputs([folder]).notes)


def test_named_files_keep_their_own_variables(save):
    files = sorted(months(save).iterdir())
    assert list(load_inputs(files[:2]).symbols) == ["sales_01", "sales_02"]
    symbols = load_inputs(files).symbols
    assert {name: table.units.sum() for name, table in symbols.items()} == {
        "df": 6,
        **{f"sales_0{month}": month for month in (1, 2, 3)},
    }
    assert list(symbols["sales_01"]) == ["day", "units"]


def test_named_files_with_one_name_are_told_apart(save):
    files = [save(TABLE, f"year={year}/part.csv") for year in (2023, 2024, 2025)]
    symbols = load_inputs(files).symbols
    assert symbols["df"].year.tolist() == [2023, 2024, 2025] and symbols["df"].source_file.is_unique
    assert list(symbols["part_2"]) == ["a", "b"]


def test_one_note_serves_all_the_columns_and_files_that_it_is_true_of(save, tmp_path):
    for name in ("1.csv", "2.csv"):
        save("a,b\n" + "1,2\n" * 20 + "M,M\n", name)
    told = "1.csv, 2.csv: Each of the columns 'a', 'b' stays text: 'M' is not a number."
    assert load_inputs([tmp_path]).notes == [told]


def test_partitions_become_columns(save, tmp_path):
    for part in ("year=2024/zip=007", "year=2025/zip=a%2Fb", "year=2025/zip=__HIVE_DEFAULT_PARTITION__"):
        save(pd.DataFrame({"n": [1]}).to_parquet(), f"{part}/part-0.parquet")
    table = load_inputs([tmp_path]).symbols["df"]
    assert (table.year.tolist(), table.zip.fillna("").tolist()) == ([2024, 2025, 2025], ["007", "", "a/b"])
    save("{}", "_delta_log/0.json")
    with pytest.raises(InputError, match="deleted rows"):
        load_inputs([tmp_path])


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        ("7", "007", ["7", "007"]),
        ("3.10", "3.1.2", ["3.10", "3.1.2"]),
        ("1", "1.5", [1, 1.5]),
        ("9007199254740993", "", [9007199254740993, None]),
        ("9007199254740993", "1.5", ["9007199254740993", "1.5"]),
        ("2025-01-31", "", [pd.Timestamp(2025, 1, 31), None]),
        ("2025-01-31", "soon", ["2025-01-31", "soon"]),
        ("", "x", [None, "x"]),
        ("true", "", [True, None]),
        ("NA", "7", [None, 7]),
        ("2025-01-31", "-", [pd.Timestamp(2025, 1, 31), None]),
        ("NA", "DE", ["NA", "DE"]),
        ("$5", "$6", [5, 6]),
        ("$5", "€5", ["$5", "€5"]),
        ("31/01/2025", "01/02/2025", [pd.Timestamp(2025, 1, 31), pd.Timestamp(2025, 2, 1)]),
    ],
)
def test_joining_damages_no_cell(save, tmp_path, first, second, joined):
    for number, cell in enumerate([first, second]):
        save(f"key,v\nk,{cell}\n", f"{number}.csv")
    cells = load_inputs([tmp_path]).symbols["df"].v
    assert cells.dtype != object and [None if pd.isna(cell) else cell for cell in cells] == joined


@pytest.mark.parametrize("values", [(2**63 + 1, -1), (pd.Timestamp("2025-01-01").as_unit("ns"), pd.Timestamp("9999"))])
def test_joining_keeps_values_that_no_one_type_holds(save, tmp_path, values):
    for number, value in enumerate(values):
        save(pd.DataFrame({"v": [value]}).to_parquet(), f"{number}.parquet")
    assert tuple(load_inputs([tmp_path]).symbols["df"].v.tolist()) == values


@pytest.mark.parametrize("other", ["day,k\n2025-01-02,2\n", "day,k\nNA,2\n"])
def test_stored_dates_join_those_of_a_text_file(save, tmp_path, other):
    save(pd.DataFrame({"day": [DAYS[0].date(), None], "k": 1}).to_parquet(), "1.parquet")
    save(other, "2.csv")
    inputs = load_inputs([tmp_path])
    days = pd.to_datetime(inputs.symbols["df"].day)
    assert days.dropna().tolist() == list(DAYS[: 1 if "NA" in other else 2]) and "stays text" not in str(inputs.notes)


def test_a_stored_decimal_shows_that_there_are_no_releases(save, tmp_path):
    save("k,v\nk,3.1\n", "1.csv")
    save("k,v\nk,3.10\n", "2.csv")
    save(pd.DataFrame({"k": ["k"], "v": [3.1]}).to_parquet(), "3.parquet")
    assert load_inputs([tmp_path]).symbols["df"].v.tolist() == [3.1] * 3


def folder_of(save, *texts):
    paths = [save(text, f"folder/{number}.csv") for number, text in enumerate(texts)]
    return paths[0].parent


def test_each_file_keeps_its_own_ways_and_its_place(save):
    folder = folder_of(
        save,
        "zip,day,n,price\n10115,31/01/2025,1,1.5\n",
        "Sales\n\nzip;day;n;price\n01067;01/30/2025;;2,5\n01069;01/29/2025;3;1.003,5\n",
        "zip\tday\tn\tprice\n80331\t2025-01-28\t4\t4\n",
        "zip,day,n,price\n20095,27.01.2025,NA,5.5\n",
        "price,zip,day,n\n6.5,50667,2025-01-26,6\n",
    )
    table = load_inputs([folder]).symbols["df"]
    assert table.zip.tolist() == ["10115", "01067", "01069", "80331", "20095", "50667"]
    assert table.day.dt.day.tolist() == [31, 30, 29, 28, 27, 26]
    assert table.n.fillna(0).tolist() == [1, 0, 3, 4, 0, 6]
    assert table.price.tolist() == [1.5, 2.5, 1003.5, 4, 5.5, 6.5]


@pytest.mark.parametrize(
    ("name", "cell"), [("due date", "45000"), ("day", "01/31/24"), ("day", "31/01/2024"), ("'+/-", "1.50")]
)
def test_a_disputed_column_is_spelt_as_in_its_file(save, name, cell):
    folder = folder_of(save, f"k,{name}\na,{cell}\n", f"k,{name}\nb,soon\n")
    assert load_inputs([folder]).symbols["df"].iloc[:, 1].tolist() == [cell, "soon"]


@pytest.mark.parametrize(
    ("rows", "keys"),
    [("a,1,\nb,2,\nTotal,3,\n", ["a", "b", "z"]), ("a,1,1\nb,2,2\nTotal,9,3\n", ["a", "b", "Total", "z"])],
)
def test_a_disputed_column_does_not_change_which_rows_are_totals(save, rows, keys):
    folder = folder_of(save, f"k,v,w\n{rows}", "k,v,w\nz,007,1\n")
    assert load_inputs([folder]).symbols["df"].k.tolist() == keys


@pytest.mark.parametrize(("cell", "usual", "value"), [("1.250", 1.25, 1250), ('"1,250"', 1250, 1.25)])
def test_decimal_commas_in_other_files_outweigh_the_custom_of_the_separator(save, cell, usual, value):
    commas, unsure = 'k,v\na,"1.212,75"\n', f"k,v\nb,{cell}\n"
    assert load_inputs([folder_of(save, "k;v\na;1.212,75\n", unsure)]).symbols["df"].v[1] == usual
    inputs = load_inputs([folder := folder_of(save, commas, unsure)])
    assert inputs.symbols["df"].v.tolist() == [1212.75, value] and "1.csv: It has two readings" in inputs.notes[0]
    assert reload_inputs(inputs.origins, [save(unsure, "next/2.csv").parent]).symbols["df"].v[0] == value
    with pytest.raises(AmbiguousFile, match=r"1\.csv: Column 'v' is ambiguous"):
        load_inputs(sorted(folder.iterdir()))
    with pytest.raises(AmbiguousFile, match=r"1\.csv: Column 'v' is ambiguous"):
        load_inputs([folder_of(save, commas, unsure, "k,v\nc,1.5\n")])


def test_a_file_of_dashes_is_pointed_out(save, tmp_path):
    save("key,v\nk,7\n", "1.csv")
    save("key,v\nk,-\n", "2.csv")
    [note] = load_inputs([tmp_path]).notes
    assert note.startswith("2.csv: Column 'v' holds only marks")


def test_booleans_with_a_gap_join_those_without(save, tmp_path):
    save(pd.DataFrame({"v": [True, None]}).to_parquet(), "1.parquet")
    save(pd.DataFrame({"v": [False]}).to_parquet(), "2.parquet")
    assert load_inputs([tmp_path]).symbols["df"].v.tolist() == [True, pd.NA, False]


DAYS = pd.date_range("2025-01-01", periods=2)


@pytest.mark.parametrize(
    ("indexes", "column", "labels"),
    [
        ([DAYS[:1], DAYS[1:]], "index", list(DAYS)),
        ([pd.Index(["a"], name="k"), [0]], "k", ["a", None]),
        ([[0], pd.Index(["b"], name="k")], "k", [None, "b"]),
        ([pd.Index(["a"], name="v"), pd.Index(["b"], name="v")], "v.1", ["a", "b"]),
    ],
)
def test_joining_keeps_the_labels_of_rows(save, tmp_path, indexes, column, labels):
    for number, index in enumerate(indexes):
        save(pd.DataFrame({"v": [number]}, index).to_parquet(), f"{number}.parquet")
    table = load_inputs([tmp_path]).symbols["df"]
    assert set(table) == {column, "v", "source_file"} and table.v.tolist() == [0, 1]
    assert [None if pd.isna(label) else label for label in table[column]] == labels


def test_a_copy_is_not_counted_twice(save, workbook, tmp_path):
    for name, units in {"may.csv": 1, "may (1).csv": 1, "may - Copy.csv": 1, "may (2).csv": 20, "june.csv": 1}.items():
        save(f"item,units\npen,{units}\n", name)
    workbook({"Sheet1": [["units", "item"], [1, "pen"]]}, "may.xlsx")
    inputs = load_inputs([tmp_path])
    assert inputs.symbols["df"].source_file.tolist() == ["june.csv", "may (2).csv", "may.csv"]
    assert "those of may.csv" in inputs.notes[0]
    save("item\tunits\npen\t1.01\n", "june.tsv")
    assert "may hold the same data" in str(load_inputs([tmp_path]).notes)


def test_sheets_are_joined_by_their_columns_and_by_name_only_where_those_repeat(workbook, tmp_path):
    rows, other = [["item", "units"], ["pen", 1]], [["x", "y"], [1, 2]]
    workbook({"Sales": rows}, "s1.xlsx")
    origins = load_inputs([tmp_path]).origins
    workbook({"Sales": rows, "Rates": other}, "s2.xlsx")
    assert sorted(map(len, load_inputs([tmp_path]).symbols.values())) == [1, 2]
    assert len(reload_inputs(origins, []).symbols["df"]) == 2
    (tmp_path / "plans").mkdir()
    workbook({"Budget": rows, "Actual": rows}, "plans/p1.xlsx")
    workbook({"Budget": rows}, "plans/p2.xlsx")
    plans = load_inputs([tmp_path / "plans"])
    assert {name: len(table) for name, table in plans.symbols.items()} == {"p_budget": 2, "p1_actual": 1}
    with pytest.raises(InputError, match="p1_actual needs"):
        reload_inputs(plans.origins, [f"{tmp_path}/plans/p2*"], used={"p1_actual"})


@pytest.mark.parametrize(
    ("name", "text", "is_table"),
    [
        ("server.log", "2025-01-01 INFO started, ok\n2025-01-02 WARN slow\n", False),
        ("settings.yaml", "a: 1\nb: 2\n", False),
        ("README", "Hello there.\nIt is, I think, data.\n", False),
        ("columns.txt", "id: the id, unique\nname: the name, in full\nage: years, whole\n", False),
        ("export.dat", "name|city\nAnn|Oslo\nBob|Lima\n", True),
        ("export.txt", "name\tcity\nAnn\t\nBob\tLima\n", True),
        ("export", "name, age\nAnn, 3\nBob, 4\n", True),
    ],
)
def test_text_is_a_table_only_if_its_name_or_its_cells_say_so(save, name, text, is_table):
    path = save(text, name)
    for options in (ReadOptions(), ReadOptions(date_order="dmy")):
        assert ("df" in load_inputs([path], options).symbols) == is_table


def test_a_rerun_gives_a_path_to_the_script_that_reads_one(save):
    folder = months(save)
    save(b"day,units\n\xe9,4\n", "sales/sales_04.csv")
    for place in ("sales", "sales/old"):
        save("A unit is a box, or a bag.\nNothing more, or less.\n", f"{place}/notes.txt")
    origins = load_inputs([folder]).origins
    months(save, 4)
    again = reload_inputs(origins, []).symbols
    assert again["df"].units.sum() == 6 and again["sales_04_path"].name == "sales_04.csv"
    assert again["notes_path"] != again["notes_path_2"]
    assert reload_inputs(origins, [], used={"df"}).symbols["df"].units.sum() == 10


def test_what_only_the_user_knows_is_still_asked(save, tmp_path):
    save("day,n\n01/02/2025,1\n", "a.csv")
    save("other,n\n31/01/2025,1\n", "b.csv")
    with pytest.raises(AmbiguousFile, match="--date-order"):
        load_inputs([tmp_path])
    with pytest.raises(InputError, match="cannot be read"):
        load_inputs([tmp_path / "absent.csv"])
    with pytest.raises(InputError, match=r"^s3://bucket/a.csv is not on this machine"):
        load_inputs(["s3://bucket/a.csv?token=1"])


def test_a_further_file_joins_its_table_on_a_rerun(save):
    folder = months(save, 23)
    save(TABLE, "sales/prices.csv")
    stored = json.dumps({name: origin.to_dict() for name, origin in load_inputs([folder]).origins.items()})
    origins = {name: Origin.from_dict(data) for name, data in json.loads(stored).items()}
    months(save, 24)
    for sources in ([], [folder], [f"{folder}/*.csv"], sorted(folder.iterdir())):
        symbols = reload_inputs(origins, sources).symbols
        assert (symbols["sales"].units.sum(), symbols["prices"].shape) == (300, (1, 2))
    assert reload_inputs(origins, [f"sales={folder}/sales_24.csv"]).symbols["sales"].source_file[0] == "sales_24.csv"


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("sales_04.csv", "day,count\n2025-01-01,1\n", r"lacks \['units'\]"),
        ("april.csv", "day,units,note\n2025-01-01,1,x\n", r"adds \['note'\]"),
        ("april.csv", b"day,units\n\xe9,1\n", "was refused"),
        ("sales_04.csv", "", "It is empty"),
    ],
)
def test_a_further_file_is_never_left_out_in_silence(save, name, content, said):
    origins = load_inputs([folder := months(save)]).origins
    save(content, f"sales/{name}")
    with pytest.raises(InputError, match=said):
        reload_inputs(origins, [folder])


@pytest.mark.parametrize("content", ["Sales in April\n\nday,units\n2025-04-01,4\n", "day;units\n2025-04-01;4\n"])
def test_a_further_file_that_was_saved_in_another_way_joins_too(save, content):
    origins = load_inputs([folder := months(save)]).origins
    save(content, "sales/april.csv")
    assert reload_inputs(origins, [folder]).symbols["df"].units.sum() == 10


def test_named_files_may_grow_in_number_if_only_their_whole_is_used(save):
    origins = load_inputs(sorted(months(save).iterdir())).origins
    files = sorted(months(save, 4).iterdir())
    assert reload_inputs(origins, files, used={"df"}).symbols["df"].units.sum() == 10
    with pytest.raises(InputError, match="Give 3 file"):
        reload_inputs(origins, files, used={"sales_01"})


@pytest.mark.parametrize("names", [("feb.csv", "mar.csv", "apr.csv"), ("s_02.csv", "s_03.csv", "s_04.csv")])
@pytest.mark.parametrize("knows_columns", [True, False])
def test_files_that_could_be_swapped_are_paired_only_by_the_user(save, names, knows_columns):
    february, march, april = (save(f"a,b\n{number},0\n", name) for number, name in enumerate(names, 2))
    first = load_inputs([february, march])
    (before, after), columns = first.symbols, first.columns if knows_columns else None
    with pytest.raises(InputError, match=f"as in: {before}=.*{march.name} {after}=.*{april.name}"):
        reload_inputs(first.origins, [march, april], columns=columns)
    for sources in ([f"{after}={april}", f"{before}={march}"], [f"{after}={april}", march]):
        again = reload_inputs(first.origins, sources, columns=columns)
        assert (again.symbols[before].a[0], again.symbols[after].a[0]) == (3, 4)
        assert again.pairs[0] == f"{before}: {march}, in place of {february}"
    assert reload_inputs(first.origins, [march, february], columns=columns).symbols[before].a[0] == 2
    with pytest.raises(InputError, match="no variable other"):
        reload_inputs(first.origins, [f"other={april}"])


def test_files_with_new_names_are_paired_by_their_columns(save):
    first = load_inputs([save(TABLE, "one.csv"), save("x,y\n1,2\n", "two.csv")])
    again = reload_inputs(first.origins, [save("x,y\n5,6\n", "p.csv"), save(TABLE, "q.csv")], columns=first.columns)
    assert again.symbols["two"].x[0] == 5
