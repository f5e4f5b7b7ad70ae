import csv
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from pandas.testing import assert_frame_equal
from python_calamine import CalamineWorkbook

from codeagent.core.errors import InputError
from codeagent.core.jsonable import jsonable
from codeagent.data import read_table, save_new, write_table
from tests.support.tables import frames
from tests.support.windows import ON_WINDOWS, windows_lacks

SUFFIXES = [".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl"]
FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "{=1}", "a\r=1", "<r>&</r>", "https://example.com"]


@dataclass
class Town:
    name: str
    people: int


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_table_comes_back_as_it_was(tmp_path, suffix):
    frame = pd.DataFrame(
        {
            "id": ["007", "é, NA"],
            "n": [-1, 2**53 + 1],
            "x": [-0.1, None],
            "ok": [True, False],
            "at": pd.to_datetime(["2025-01-31 09:30", "2025-02-03 00:00"]),
        }
    )
    before = frame.copy()
    assert_frame_equal(read_table(write_table(frame, tmp_path / f"out{suffix}")), before)
    assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        (-1.5, [["value"], ["-1.5"]]),
        (Decimal("-1.50"), [["value"], ["-1.50"]]),
        (np.array([1, 2]), [["value"], ["1"], ["2"]]),
        ({"a": 1, "b": [2]}, [["a", "b"], ["1", "[2]"]]),
        ({"a": [1, 2]}, [["a"], ["1"], ["2"]]),
        ({"x": {"n": 1}}, [["key", "n"], ["x", "1"]]),
        ([{"a": 2**53 + 1, "b": 1}, {"b": 2}], [["a", "b"], ["9007199254740993", "1"], ["", "2"]]),
        ([Town("Rome", 3)], [["name", "people"], ["Rome", "3"]]),
        (pd.Series({2024: 5}), [["index", "value"], ["2024", "5"]]),
        (pd.Series([5], pd.Index(["x"], name="n"), name="n"), [["n", "n.1"], ["x", "5"]]),
        (pd.DataFrame({"a": [1, 2]}).query("a > 1"), [["a"], ["2"]]),
        (pd.DataFrame({"k": ["x"], "v": [1]}).groupby("k").agg(["min"]), [["k", "v min"], ["x", "1"]]),
    ],
)
def test_shapes(tmp_path, value, rows):
    assert csv_rows(write_table(value, tmp_path / "out.csv")) == rows


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")
def test_results_of_mixed_types_can_be_written(tmp_path, suffix):
    frame = pd.DataFrame({"k": ["x", "y"], "v": [1, 5], "at": pd.to_datetime(["2025-01-01", None], utc=True)})
    extras = frame.assign(span=pd.Timedelta("1h"), month=pd.Period("2025-01"), ratio=np.inf)
    for number, value in enumerate([frame.describe(include="all"), pd.cut(frame.v, 2).value_counts(), extras]):
        path = write_table(value, tmp_path / f"{number}{suffix}")
        is_one_object = suffix == ".json" and isinstance(value, pd.Series)
        assert len(json.loads(path.read_bytes()) if is_one_object else read_table(path)) == len(value)


def test_json_keeps_a_values_own_shape(tmp_path):
    path = write_table({"mean": np.float64("nan"), "n": np.int64(2), 3: (1,)}, tmp_path / "out.json")
    assert json.loads(path.read_bytes()) == {"mean": None, "n": 2, "3": [1]}


@pytest.mark.parametrize(
    "value",
    [
        pd.Series({"Oslo": 1.5, "Lima": None}),
        pd.Series([1, 2], name="n"),
        pd.Series([1, 2], ["a", "a"]),
        pd.DataFrame({"k": ["x"], "v": [1]}).groupby("k").agg(["min"]),
        pd.DataFrame([[1, 2]], columns=["a", "a"]),
        {(1, "é"): np.array([1e-7, 1e22, np.inf]), "long": 10**30, "text": "\x1b\u2028"},
        [Town("Rome", 3), Decimal("1.50"), b"\xff", pd.Timedelta("1h"), pd.Timestamp("2025-01-31", tz="UTC"), pd.NaT],
        None,
    ],
)
def test_a_json_file_holds_the_json_form_of_any_value(tmp_path, value):
    assert json.loads(write_table(value, tmp_path / "out.json").read_bytes()) == jsonable(value)


@given(frames())
def test_a_json_file_holds_the_json_form_of_any_table(tmp_path_factory, frame):
    path = write_table(frame, tmp_path_factory.mktemp("json") / "out.json")
    assert json.loads(path.read_bytes()) == jsonable(frame)


@pytest.mark.parametrize("value", [object(), {1: "a", "1": "b"}, "\ud800"])
def test_what_has_no_json_form_is_refused(tmp_path, value):
    with pytest.raises(InputError, match="Cannot write"):
        write_table(value, tmp_path / "out.json")
    assert not any(tmp_path.iterdir())


def test_json_lines_spell_cells_as_json_does(tmp_path):
    frame = pd.DataFrame({"bytes": [b"\xff"], "span": pd.Timedelta("1h"), "gap": np.nan})
    assert [json.loads(write_table(frame, tmp_path / "out.jsonl").read_bytes())] == jsonable(frame)


def test_a_csv_cell_that_is_not_a_number_is_readable_text(tmp_path):
    row = [b"abc", pd.Timedelta("1h"), pd.Period("2025-01"), complex("nan"), slice(1)]
    texts = ["abc", "PT1H", "2025-01", "", "slice(None, 1, None)"]
    assert csv_rows(write_table([row], tmp_path / "out.csv"))[1] == texts


def test_no_csv_cell_is_a_formula(tmp_path):
    frame = pd.DataFrame({"=h": pd.Categorical(FORMULAS), "n": -1}, index=FORMULAS)
    header, *rows = csv_rows(write_table(frame, tmp_path / "out.csv"))
    inert = [f"'{text}" for text in FORMULAS[:5]] + FORMULAS[5:]
    assert (header, rows) == (["index", "'=h", "n"], [[text, text, "-1"] for text in inert])


def test_no_excel_cell_is_a_formula_or_a_link(tmp_path):
    path = write_table(pd.DataFrame({"=h": FORMULAS, "n": -1}), tmp_path / "out.xlsx")
    with zipfile.ZipFile(path) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"hyperlink" not in sheet
    rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    assert rows == [["=h", "n"], *([text, -1] for text in FORMULAS)]


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    for name, cause in [("mine.csv", "exists"), ("a.xlsx", "fit a cell"), ("a.doc", "format")]:
        with pytest.raises(InputError, match=cause):
            write_table("x" * 40_000, tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.csv"]
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_racing_saves_each_get_a_name(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda number: save_new(tmp_path, "plots/a.png", bytes([number])), range(20)))
    assert [path.read_bytes()[0] for path in paths] == list(range(20))
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"a.png", *(f"a-{n}.png" for n in range(2, 21))}


@pytest.mark.parametrize("name", ["../a", "x/../../a", "..\\a", "{outside}/a", "", ".", "x/"])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    folder, outside = tmp_path / "out", tmp_path / "outside"
    folder.mkdir()
    outside.mkdir()
    with pytest.raises(InputError, match="within"):
        save_new(folder, name.format(outside=outside), b"x")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "outside"]


@windows_lacks("symbolic links")
def test_no_link_is_followed(tmp_path):
    folder, outside = tmp_path / "out", tmp_path / "outside"
    folder.mkdir()
    outside.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "link.csv").symlink_to(outside / "new.csv")
    for name in ("link/a", "link/new/a"):
        with pytest.raises(InputError, match="within"):
            save_new(folder, name, b"x")
    with pytest.raises(InputError, match="exists"):
        write_table(1, folder / "link.csv")
    assert not any(outside.iterdir())


@pytest.mark.parametrize(
    "name", ["a:b.png", "10:30.png", "NUL", "con.txt", "x/Com1 .csv", 'why? <"a|b*">', "a. ", "..."]
)
def test_any_name_gives_an_ordinary_file_of_its_own(tmp_path, name):
    path = save_new(tmp_path, name, b"x")
    assert [(each, each.read_bytes()) for each in tmp_path.rglob("*") if each.is_file()] == [(path, b"x")]
    assert not (ON_WINDOWS and (":" in path.name or path.name.lower().startswith(("nul", "con", "com1"))))
    assert ON_WINDOWS or path == tmp_path / name


def test_a_saved_name_holds_no_control_characters(tmp_path):
    assert save_new(tmp_path, "a\x1b[2J\n\0.png", b"x").name.isprintable()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_guarded_text_and_plain_numbers_read_back_as_they_were(tmp_path, name):
    texts = ["=1+1", "+49 30 123", "-5 apples", "@ann", "'=1", "'t Zandt", "-", "-5"]
    frame = pd.DataFrame({"+/-": texts, "n": [-1e-07, -2.5, 3, 4, 5, 6, 7, 8]})
    assert read_table(write_table(frame, tmp_path / name)).equals(frame)


def test_a_dict_of_series_is_one_table(tmp_path):
    value = {"a": pd.Series({2024: 1, 2025: 2}), "b": pd.Series({2025: 2**53 + 1})}
    written = write_table(value, tmp_path / "t.csv").read_text()
    assert written.splitlines() == ["index,a,b", "2024,1,", "2025,2,9007199254740993"]
