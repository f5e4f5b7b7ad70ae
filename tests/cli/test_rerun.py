import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from codeagent.analysis.analyst import ask
from tests.support.cli import OUT_OF_REACH, codeagent
from tests.support.code import writes
from tests.support.model_replies import Say

TOTAL = "result = df[df.day.dt.month > 2].price.sum()"
APRIL = "day,city,price\n01/04/2026,Oslo,10\n02/04/2026,Lima,20\n"


def saved(rides, *replies, options=("--type", "float")):
    ended = codeagent("ask", "Total?", rides, "--save", "analysis.py", *options, replies=replies)
    assert ended.code == 0, ended.err
    return ended


def rerun(text, *options, **settings):
    Path("april.csv").write_text(text)
    return codeagent("rerun", "analysis.py", "april.csv", "--json", *options, **settings)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Gives the code that makes `df`, where it is not loaded."""
    if request.param == "large":
        monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    return 'df = db.sql("FROM rides")\n' if request.param == "large" else ""


@pytest.mark.parametrize(
    "text",
    [
        APRIL,
        "day;city;price\n01/04/2026;Oslo;10,5\n02/04/2026;Lima;19,5\n",
        "Rides in April\n\n" + APRIL,
        "price,tip,day,city\n10,1,2026-04-01,Oslo\n20,2,2026-04-02,Lima\n",
    ],
)
def test_next_months_file_gives_next_months_number(rides, any_size, text):
    saved(rides, any_size + TOTAL)
    assert rerun(text).out == "30.0\n"


@pytest.mark.parametrize(
    ("code", "printed"),
    [(TOTAL, "12.0"), ("result = (df.price\n.max())", "8.0"), ("result = print('rows:', len(df))", "rows: 3")],
)
def test_plain_python_and_rerun_print_the_answer(rides, any_size, code, printed):
    saved(rides, any_size + code, options=())
    assert subprocess.check_output([sys.executable, "analysis.py"], text=True) == f"{printed}\n"
    assert codeagent("rerun", "analysis.py").out == f"Answer:\n{printed}\n"


def test_a_sample_is_the_same_in_plain_python(rides):
    code = "from __future__ import annotations\nresult = df.sample(999, replace=True).price.cumsum().sum()"
    answer = saved(rides, code, options=["--json"]).out
    assert subprocess.check_output([sys.executable, "analysis.py"], text=True) == answer


def test_typed_in_answers_go_back_and_looks_are_left_out(rides):
    ended = saved(
        rides, "print(df.price.cumprod().sum())", "df.head()", "result = 35.25", "result = 35.25 / len(df)", TOTAL
    )
    assert "typed in" in str(ended.requests[3].body["messages"][-1]) and "uses 35.25" in ended.sent
    assert "df.head" not in (script := Path("analysis.py").read_text()) and "35.25" not in script


def test_a_look_that_the_answer_depends_on_is_kept(rides):
    saved(rides, "print(df.sample(50, replace=True))", "result = df.sample(99, replace=True).price.cumsum().sum()")
    assert "sample(50" in Path("analysis.py").read_text()


def test_a_script_that_gives_another_answer_is_not_saved(rides):
    code = "result = len(df) + np.random.default_rng().random()"
    ended = codeagent("ask", "Q", rides, "--save", "analysis.py", replies=[code])
    assert (ended.code, Path("analysis.py").exists()) == (1, False)
    assert "not give the same answer" in ended.err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (APRIL.replace("price", "Price"), "no column 'price' (it has 'Price')"),
        (APRIL.replace("10", "ten").replace(",20\n", ",twenty\n"), "'price' of df held numbers and now holds text"),
    ],
)
def test_a_changed_column_is_named_before_anything_runs(rides, text, complaint):
    saved(rides, f"print('it ran')\n{TOTAL}")
    ended = rerun(text)
    assert (ended.code, ended.out) == (2, "")
    assert complaint in ended.err and "it ran" not in ended.err


def test_a_column_that_is_not_used_is_only_noted(rides):
    saved(rides, TOTAL)
    ended = rerun(APRIL.replace("city", "town"))
    assert ended.out == "30.0\n" and "Note: df has no column 'city'" in ended.err


def test_an_edited_script_runs_in_the_sandbox_only_and_is_validated(rides, tmp_path):
    saved(rides, TOTAL)
    script, canary = Path("analysis.py"), tmp_path / "canary"
    original = script.read_text()
    script.write_text(original.replace(TOTAL, f"{TOTAL} * 2"))
    assert rerun(APRIL).out == "60.0\n"
    for edit, complaint in [
        (f"open({canary.as_posix()!r}, 'w')\n{TOTAL}", OUT_OF_REACH),
        ("result = df.city[0]", "number"),
    ]:
        script.write_text(original.replace(TOTAL, edit))
        ended = rerun(APRIL)
        assert (ended.code, ended.out, canary.exists()) == (1, "", False)
        assert complaint in ended.err


def test_repair_shows_the_diff_and_keeps_the_original(rides, any_size):
    saved(rides, any_size + TOTAL)
    original, mended = Path("analysis.py").read_text(), TOTAL.replace("price", "fare")
    ended = rerun(APRIL.replace("price", "fare"), "--repair", replies=[any_size + mended])
    assert json.loads(ended.out) == 30 and f"-{TOTAL}\n+{mended}\n" in ended.err
    assert "no column 'price'" in ended.sent.replace("\\", "") and "Total?" in ended.sent
    assert "Warning: A model changed the script, which had stopped:" in ended.err
    assert Path("analysis.py").read_text() == original
    assert codeagent("rerun", "analysis-repaired.py", "april.csv", "--json").out == "30.0\n"


@pytest.mark.parametrize("accept", [[], ["--accept-changes"]])
def test_a_private_repair_keeps_the_error_to_itself(rides, accept):
    saved(rides, "result = df.city.map(lambda city: {'Oslo': 1, 'Lima': 2}[city]).sum()")
    ended = rerun(APRIL.replace("Lima", "LimaX"), "--repair", "--private", *accept, replies=["result = len(df)"])
    assert ended.code == 0 and "LimaX" in ended.err and "LimaX" not in ended.sent


def test_a_repair_that_changes_nothing_accepts_nothing(rides):
    saved(rides, code := "result = df.price.sum()")
    ended = rerun(APRIL.replace("0\n", "000\n"), "--repair", replies=[code])
    assert (ended.code, ended.out, Path("analysis-repaired.py").exists()) == (2, "", False)


def test_a_column_that_was_empty_may_be_accepted_as_another_type(rides):
    Path(rides).write_text("price,refunded\n1,\n2,\n")
    saved(rides, "result = df[df.refunded.isna()].price.sum()")
    april = "price,refunded\n1,2026-04-20\n2,\n"
    assert (ended := rerun(april)).code == 2 and "was empty and now holds dates" in ended.err
    assert rerun(april, "--accept-changes").out == "2.0\n"


def test_a_script_is_saved_though_its_sum_differs_by_rounding(rides):
    saved(rides, "result = df.price.sum() + np.random.default_rng().random() * 1e-10")


def test_a_repair_cannot_keep_a_copied_number(rides):
    code = "result = 35.25 / len(df)"
    ask("Q", rides, model=writes("df.price.cumprod().sum()", code), output_type=float).program.save("analysis.py")
    ended = rerun(APRIL, "--repair", replies=[code])
    assert (ended.code, ended.out, Path("analysis-repaired.py").exists()) == (1, "", False)
    assert "uses 35.25" in ended.err


def test_a_new_title_row_does_not_lose_the_decimal_mark(rides):
    Path(rides).write_text("city;price\nOslo;1,5\n")
    saved(rides, "result = df.price.sum()")
    assert rerun("April\n\ncity;price\nOslo;1.234\n", "--accept-changes").out == "1234.0\n"


def test_a_column_that_is_empty_this_month_keeps_its_type(rides):
    saved(rides, "result = df.price.sum() + df.city.str.len().sum() + df.day.dt.day.sum()")
    assert rerun("day,city,price\n,,10\n,,20\n", "--accept-changes").out == "30.0\n"


def test_changed_contents_stop_it_until_they_are_accepted_and_saved(rides):
    saved(rides, "print('it ran')\nresult = df[df.city != 'Lima'].price.sum()")
    renamed = APRIL.replace("Lima", "LIMA")
    ended = rerun(renamed, "--report", "stopped.html", "--save", "new.py")
    assert (ended.code, ended.out, Path("new.py").exists()) == (2, "", False)
    assert "no longer holds 'Lima', which the script names (it has 'LIMA')" in ended.err
    assert "--accept-changes" in ended.err and "it ran" not in ended.err
    assert "was not run, because the data has changed" in Path("stopped.html").read_text()

    ended = rerun(renamed, "--accept-changes", "--report", "accepted.html", "--save", "new.py")
    page = Path("accepted.html").read_text()
    assert (ended.code, ended.out) == (0, "30.0\n")
    assert "no longer holds" in page and "Data: april.csv" in page and "Total?</h1>" in page
    assert codeagent("rerun", "new.py", "--json").out == "30.0\n"


def test_the_contents_of_a_large_file_are_compared_too(rides, monkeypatch):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    saved(rides, """result = db.sql("SELECT sum(price) FROM rides WHERE city = 'Oslo'").iloc[0, 0]""")
    assert '"Lima"' not in Path("analysis.py").read_text()
    assert rerun(APRIL.replace("day", "date")).out == "10.0\n"
    ended = rerun(APRIL.replace("Oslo", "OSLO").replace("0\n", "000\n"))
    assert "'city' of rides no longer holds 'Oslo'" in ended.err and "'price' of rides has changed its" in ended.err
    assert "rides has no column 'price'" in rerun(APRIL.replace("price", "fare")).err


def test_it_shows_how_it_paired_the_files_and_never_guesses(rides):
    for name, total in {"february": 100, "march": 110, "april": 130}.items():
        Path(f"{name}.csv").write_text(f"city,price\nOslo,{total}\n")
    change = "result = round(march.price.sum() / february.price.sum() - 1, 2)"
    codeagent("ask", "Change?", "february.csv", "march.csv", "--save", "a.py", replies=[change])
    unsure = codeagent("rerun", "a.py", "march.csv", "april.csv", "--json")
    assert (unsure.code, unsure.out) == (2, "") and "february=" in unsure.err
    told = codeagent("rerun", "a.py", "february=march.csv", "march=april.csv", "--json", "--report", "a.html")
    assert told.out == "0.18\n" and "february: march.csv, in place of february.csv" in told.err


def test_the_sandboxs_checks_watch_a_rerun(rides):
    saved(rides, "result = df.groupby('city').price.sum().sum()")
    ended = rerun(f"{APRIL}03/04/2026,Oslo,5\n04/04/2026,,7\n", "--report", "out.html")
    assert (ended.code, ended.out) == (0, "35.0\n") and "Warning: Grouping left out 1 of" in ended.err
    assert "<h2>Warnings</h2>" in Path("out.html").read_text()


def test_a_database_that_changes_does_not_keep_a_script_from_being_saved(rides):
    with closing(sqlite3.connect("a.db")) as connection:
        connection.execute("CREATE TABLE t (n INTEGER)")
    saved("sqlite:///a.db", "result = float(db.sql('SELECT random()').iloc[0, 0])")
    assert codeagent("rerun", "analysis.py").code == 0


@pytest.mark.parametrize("command", [["rerun"], ["exec"], ["exec", "a.py"], ["run"], ["eval"]])
def test_the_password_of_a_misplaced_url_is_not_repeated(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text("print(1)")
    ended = codeagent(*command, "postgresql://me:MARKED@127.0.0.1/shop")
    assert ended.code and "me:***@127.0.0.1" in ended.err and "MARKED" not in ended.err


def test_a_script_of_format_1_says_what_it_lacks_and_can_be_given_it(rides):
    old = Path(__file__).parents[1] / "agents/code/fixtures/analysis.format1.txt"
    Path("analysis.py").write_text(old.read_text())
    assert "has no rows" in rerun("day,city,price\n").err
    ended = rerun(APRIL, "--save", "new.py")
    assert json.loads(ended.out) == {"4": 30} and "no profile" in ended.err
    Path("may.csv").write_text(APRIL.replace("0\n", "000\n"))
    assert "times larger" in codeagent("rerun", "new.py", "may.csv").err


FINDINGS = """change = df.price.iloc[-1] / df.price.max() - 1
result = {"findings": f"Takings **fell** by {change:+.1%}, most in {df.city.iloc[-1]}.", "tables": {"All": df.price}}"""


@pytest.mark.parametrize("repair", [False, True])
def test_last_months_words_are_not_this_months(rides, repair):
    saved(rides, Say(f"The trend is downward.\n```python\n{FINDINGS}\n```"), options=())
    mending = {"replies": [FINDINGS.replace("price", "fare")]} if repair else {}
    text = APRIL.replace("price", "fare") if repair else APRIL
    ended = rerun(text, "--report", "out.html", *["--repair"] * repair, **mending)
    shown = Path("out.html").read_text().partition("<details>")[0]
    for place in (ended.out, shown):
        assert "fell" not in place and "downward" not in place
        assert "+0.0%" in place and "Lima" in place and "left out" in place
