import ast
from dataclasses import replace
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from codeagent import CodeAgent, CodeFailed, InputError, Program
from codeagent.agents.code.script import MARKER
from codeagent.analysis.rerun import with_new_files
from codeagent.data import Origin, ReadOptions
from tests.support.cases import ordinary_programs
from tests.support.code import told, writes

FIXTURE = Path(__file__).parent / "fixtures" / "analysis.format1.txt"


class Top(BaseModel):
    city: str
    fare: float = Field(lt=100)


class Day(BaseModel):
    day: date
    rides: int
    tip: float | None


def program_of(df, *replies, question="Q", **settings):
    return CodeAgent(writes(*replies), symbols={"df": df}, **settings).answer(question).program


def test_format_1_still_loads(tmp_path):
    (tmp_path / "new.csv").write_text("day;city;price\n01/04/2026;Oslo;1,5\n02/04/2026;Oslo;2\n")
    program, source = with_new_files(Program.load(FIXTURE), [tmp_path / "new.csv"])
    assert program.question == "What was paid in each month?"
    assert program.run_on(source.symbols, source.profile).value == {"4": 3.5}


def test_format_2_still_loads(tmp_path):
    (tmp_path / "new.csv").write_text("id;city;price\n1;Oslo;1,5\n2;Oslo;2\n")
    program, source = with_new_files(Program.load(FIXTURE.with_name("analysis.format2.txt")), [tmp_path / "new.csv"])
    assert program.run_on(source.symbols, source.profile).value == 3.5
    changed = source.symbols["df"].assign(id=1, city="oslo", price=[150.0, 200.0])
    message = program.run(df=changed).error.message
    assert "duplicated" in message and "no longer holds 'Oslo'" in message and "times larger" in message


def test_a_loaded_program_keeps_its_type(driver, df, tmp_path):
    path = program_of(df, "result = df.loc[df.fare.idxmax()]", output_type=Top).save(tmp_path / "a.py")
    assert driver.call(Program.load(path, output_type=Top), "run", df=df.head(2)).value == Top(city="Lima", fare=2)
    assert Program.load(path).run(df=df).value == {"city": "Oslo", "fare": 6.0}
    with pytest.raises(CodeFailed, match="100"):
        _ = Program.load(path).run(df=df.assign(fare=500), accept_changes=True).value


@pytest.mark.parametrize(
    ("kind", "code", "expected"),
    [
        (float, "len(df)", 3.0),
        (date, "pd.Timestamp(2026, 1, len(df))", date(2026, 1, 3)),
        (dict[str, float], "df.groupby('city').fare.sum()", {"Lima": 2.0, "Oslo": 7.0}),
        (dict[str, Top], "df.head(1).set_index(df.city[:1].rename('key'))", {"Oslo": {"city": "Oslo", "fare": 1.0}}),
        (
            list[Day],
            "pd.DataFrame({'day': pd.to_datetime(['2026-01-03']), 'rides': len(df), 'tip': np.nan})",
            [{"day": "2026-01-03", "rides": 3, "tip": None}],
        ),
    ],
)
def test_what_passed_the_type_passes_its_record(df, kind, code, expected):
    value = Program.from_script(program_of(df, f"result = {code}", output_type=kind).script).run(df=df).value
    assert (value, type(value)) == (expected, type(expected))


def test_a_table_type_is_recorded(df):
    loaded = Program.from_script(program_of(df, "result = df.fare", output_type=pd.DataFrame).script)
    assert loaded.run(df=df).value.equals(df[["fare"]])


def test_saving_overwrites_only_on_request(df, tmp_path):
    program, path = program_of(df, "len(df)"), tmp_path / "a.py"
    path.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        program.save(path)
    assert path.read_text() == "mine"
    assert Program.load(program.save(path, overwrite=True)).run(df=df).value == 3


TEXT = st.lists(
    st.sampled_from(["\n", "\r", "\0", "\x85", '"""', "'", "\\", "#", "\udc80", MARKER, "coding: utf-7", "x()"])
)


@given(TEXT.map("".join))
def test_no_question_column_or_file_name_becomes_code(text):
    origins = {"df": Origin(text, ReadOptions(sheet=text))}
    program = Program("result = len(df)", ("df",), question=text, columns={"df": {text: "str"}}, origins=origins)
    script = replace(program, libraries={"pandas": "3"}).script.encode()
    assert [type(each) for each in ast.parse(script).body] == [ast.ImportFrom, ast.Assign, ast.Assign, ast.Expr]
    loaded = Program.from_script(script.decode())
    assert (loaded, loaded.columns, loaded.origins) == (program, program.columns, origins)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"format": 1', '"format": 4', "format 4"),
        ('"seed"', '"sed"', "damaged"),
        ("# }", "# }\nprint(1)", "code after it"),
        (MARKER, "", "no saved program"),
        (MARKER, f"open('canary', 'w')\n{MARKER}", "Move it below"),
        ("header_row=1", "header_row=open('canary', 'w')", "Move it below"),
        (MARKER, f"(\n{MARKER}", "never closed"),
    ],
)
def test_a_damaged_script_is_refused_and_not_run(tmp_path, monkeypatch, old, new, complaint):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(InputError, match=complaint):
        Program.load("a.py")
    assert not Path("canary").exists()


def test_a_script_saved_by_a_windows_editor_loads(tmp_path):
    (tmp_path / "a.py").write_text(FIXTURE.read_text(), "utf-8-sig", newline="\r\n")
    assert Program.load(tmp_path / "a.py") == Program.load(FIXTURE)


@pytest.mark.parametrize(
    "code",
    [
        "result = 3.0",
        "print(df.fare.mean())\nresult = 3.0",
        "result = df.fare.mean()\nresult = 3.0",
        "mean = 3.0\nprint(mean, df.shape)\nresult = mean",
        "mean = 3.0\ndf['x'] = mean\nresult = mean",
        "import numpy as np\nnp.mean(df.fare)\nresult = np.float64(3)",
        "import pandas as pd\ndf = pd.DataFrame({'fare': [1, 2, 6]})\nresult = df.fare.mean()",
        "def mean(): return 3.0\ndf.head()\nresult = mean()",
        "for fare in df.fare: print(fare)\nresult = {'Oslo': 7}",
    ],
)
def test_typed_in(code):
    assert "typed in" in Program(code, ("df",)).why_typed_in


@pytest.mark.parametrize(
    "code",
    [
        "a = df.fare\nb = a\na = 1\nresult = b.sum()",
        "df = df.dropna()\nresult = len(df)",
        "result = 0\nfor fare in df.fare:\n    result += fare",
        "result = len(df)\nresult += 1",
        "result = 'none'\nif len(df): result = 'some'",
        "result = len(df)\nif False: result = 0",
        "result = []\nresult.append(len(df))",
        "result = {}\nresult['n'] = len(df)",
        "rows = []\nresult = {'rows': rows}\nrows.extend(df.fare)",
        "result = {'rows': []}\nrows = result['rows']\nrows.extend(df.fare)",
        "result = []\n[result.append(fare) for fare in df.fare]",
        "def f(): return n\nn = len(df)\nresult = f()",
        "def main():\n    global result\n    result = len(df)\nmain()",
        "def fill(out): out.append(len(df))\nresult = []\nfill(result)",
        "result = []\ndef fill(table): result.append(len(table))\nfill(df)",
        "import sqlite3\ndb = sqlite3.connect('')\nn = df.to_sql('t', db)\nresult = [*db.execute('select * from t')]",
        "from sklearn.cluster import KMeans\nmodel = KMeans()\nlabels = model.fit_predict(df)\nresult = model.inertia_",
        "result = eval('len(df)')",
        "result = [df for df in df.fare]",
        "match df.shape:\n    case (rows, _): pass\nresult = rows",
    ],
)
def test_computed(code):
    assert Program(code, ("df",)).why_typed_in == ""


@pytest.mark.parametrize(
    ("code", "is_typed_in"),
    [
        ("print(df.head())\n3.0", True),
        ("print(3.0)", True),
        ("print(len(df))\nprint('done')", False),
        ("len(df)", False),
    ],
)
def test_an_answer_that_is_not_assigned(code, is_typed_in):
    assert bool(Program(code, ("df",), reads_result=False).why_typed_in) == is_typed_in


@pytest.mark.parametrize(
    ("look", "code", "is_copied"),
    [
        ("df.fare.sum()", "result = 9.0 / len(df)", True),
        ("len(df)", "result = df.fare.sum() / 3", True),
        ("df.describe()", "result = (df.fare > 2.65).sum()", True),
        ("df.describe()", "spread = 2.6457\nresult = len(df) * spread", True),
        ("df.describe()", "result = len(f'{len(df)} spread by 2.65')", True),
        ("df.describe()", "result = df.fare.sum() * 1.19 / 6", False),
        ("len(df)", "result = round(df.fare.head(3).mean(), 3)", False),
        ("df.fare.max() * 7", "result = df.fare.sum() * 42", False),
        ("print(df.fare[0] * 1.609)", "result = df.fare.sum() * 1.609", False),
        ("df.fare.sum()", "unused = 9.0\nresult = df.fare.sum()", False),
    ],
)
def test_numbers_copied_from_output(df, look, code, is_copied):
    program = program_of(df, look, code, question="Times 42?", output_type=float)
    assert bool(program.why_typed_in) == is_copied
    assert Program.from_script(program.script).why_typed_in == program.why_typed_in


def test_a_typed_in_answer_stands_but_is_not_given_for_new_data(driver, df):
    program = program_of(df, "result = 42", output_type=int)
    assert program.run().value == 42
    df.loc[0, "fare"] = 100
    for each in (program, Program.from_script(program.script)):
        with pytest.raises(CodeFailed, match="typed in"):
            _ = driver.call(each, "run", df=df).value


@pytest.mark.parametrize("private", [False, True])
def test_a_reusable_agent_sends_a_typed_in_answer_back(driver, df, private):
    model = writes("result = 3", "result = len(df)")
    result = driver.answer(CodeAgent(model, symbols={"df": df}, reusable=True, private=private), "Rows?")
    assert "typed in" in told(model) and result.program.run(df=df.head(1)).value == 1


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("df.fare.sum()", True),
        ("len(df.query('fare != 2'))", True),
        ("df.groupby('city').sum(numeric_only=True)", True),
        ("df.groupby('city').sum()", True),
        ("df.count()", True),
        ("part = df[df.city == 'Oslo']\npart.iloc[:, 1].sum()", True),
        ("part = df.sort_values('city')\npart.loc[0, 'city']", False),
        ("df.city.nunique()", False),
        ("df[df['city'] == 'Oslo'].groupby('city').size()", False),
    ],
)
def test_a_retyped_column_stops_code_that_may_use_it(df, code, is_refused):
    program = program_of(df, code)
    error = program.run(df=df.assign(fare=["1", "2", "6"])).error
    assert (error and error.type) == ("ChangedColumns" if is_refused else None)
    assert program.run(df=df.astype({"fare": "Int64", "city": "category"})).error is None


def test_ordinary_programs_can_be_traced():
    for case in ordinary_programs():
        assert Program(f"{case['code']}\nresult = given", ("given",)).why_typed_in == ""
