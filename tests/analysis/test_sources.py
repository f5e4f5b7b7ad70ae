"""Each kind of source, from the question to the answer and on to a rerun."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy

from codeagent import Analyst, ModelError, ask
from codeagent.analysis.source import open_source, start_for
from codeagent.core.errors import RunDiverged
from codeagent.data import ReadOptions
from codeagent.databases import errors
from codeagent.sandbox import LandlockRuntime, SandboxLimits
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from tests.cli.test_mcp import connected, texts
from tests.support.cases import CASES, needs_cases, read_cases
from tests.support.cli import codeagent
from tests.support.code import everything_sent, writes
from tests.support.runtimes import started

pytestmark = pytest.mark.filterwarnings("ignore::codeagent.data.ReadWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def every_file_is_large(monkeypatch):
    monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def shop(name, value):
    with closing(sqlite3.connect(name)) as connection:
        connection.executescript(f"CREATE TABLE t (n INTEGER); INSERT INTO t VALUES ({value})")
    return f"sqlite:///{name}"


def described(*sources, private=False, **how):
    return open_source(sources, None, None)[0].describe(private=private, **how)


def saved(code, *sources):
    ended = codeagent("ask", "Total?", *sources, "--type", "int", "--save", "analysis.py", replies=[code])
    assert ended.code == 0, ended.err


def rerun(*sources):
    ended = codeagent("rerun", "analysis.py", *sources, "--json")
    assert ended.code == 0, ended.err
    return int(ended.out)


def run_by_python():
    return int(subprocess.run([sys.executable, "analysis.py"], capture_output=True, check=True).stdout)


def test_frames_and_an_engine_are_sources(driver):
    frame = pd.DataFrame({"n": [1, 2]})
    model = writes("result = int(df.n.sum() + costs.n.sum() + db.sql('SELECT n FROM t').n[0])")
    analyst = Analyst(frame, {"costs": frame}, sqlalchemy.create_engine(shop("shop.db", 5)), model=model)
    assert driver.answer(analyst, "?").value == 11


@pytest.mark.parametrize("runtime_name", ["landlock", "docker", "restricted"], indirect=True)
def test_a_sandbox_that_has_queried_a_large_file_still_forks(runtime, every_file_is_large):
    source, _ = open_source([write("t.csv", "code,n\n" + "7,1\n" * 40_000 + "007,1\n")], None, runtime)
    query = "db.sql('SELECT code, sum(n) AS n FROM t GROUP BY code ORDER BY n').values.tolist()"
    with runtime.open(source.symbols) as sandbox:
        assert sandbox.run(f"{source.setup}\n{query}").value == [["007", 1], ["7", 40_000]]
        assert "Binder" in sandbox.run("db.sql('SELECT absent FROM t')").error.message
        with sandbox.fork() as fork:
            assert fork.run(query).value == [["007", 1], ["7", 40_000]]


def test_a_table_four_times_the_memory_is_queried_and_too_many_rows_are_refused():
    import duckdb

    rows = "SELECT range % 3 AS k, repeat('x', 500) AS note FROM range(3300000)"
    with duckdb.connect() as connection:
        connection.execute(f"COPY ({rows}) TO 't.parquet'")
    model = writes("db.sql('FROM t')", "result = db.sql('SELECT sum(length(note)) AS n FROM t GROUP BY k').n.tolist()")
    with started("landlock", SandboxLimits(memory_mb=400)) as runtime:
        result = ask("?", "t.parquet", model=model, runtime=runtime, output_type=list[int])
    assert result.value == [550_000_000] * 3 and "do not fit in memory" in result.attempts[0].error.message


def test_the_runtime_that_starts_early_is_the_one_that_fits(monkeypatch):
    warmed = []
    monkeypatch.setattr(LandlockRuntime, "warm_up", lambda runtime, *_: warmed.append(runtime))
    os.truncate(write("large.bin", b"\0"), 2**32)
    given = LandlockRuntime(limits=SandboxLimits(memory_mb=1024))
    start_for(["large.bin"], given)
    fitted = open_source(["large.bin"], None, given)[1]
    assert [fitted] == warmed and fitted.limits.memory_mb == 1024 and fitted.limits.disk_mb > 4096


FILES = {
    "MARK latin.csv": b"name,n\nMARK\xe9,1\n",
    "MARK wide.csv": "a,b\n1,2\n3,4,MARK,MARK\n5,6\n7,8\n",
    "MARK page.html": "<title>MARK</title><table><tr><th>MARK<tr><td>7</table>",
    "MARK notes.txt": "MARK is a word, and this is a sentence about it.\nIt goes on.\n",
    "MARK sales.csv": "MARK (USD thousands)\n\nname,n\nAnn,1\nBob,2\n\nSource: MARK ledger of the north\n",
}


@pytest.mark.parametrize("private", [False, True])
def test_no_file_stops_a_question(private):
    model = writes(
        "import pandas as pd\n[page] = pd.read_html(mark_page_path)\n"
        "result = int(df.n.sum() + len(mark_latin_path.read_text('cp1252')) + page.iloc[0, 0])"
    )
    result = ask("?", *(write(*each) for each in FILES.items()), model=model, private=private, output_type=int)
    sent = everything_sent(model)
    assert result.value == 25 and "not utf-8" in sent.lower()
    assert all(any(name in line for line in result.warnings) for name in ("latin", "wide", "page", "notes"))
    quotes = ["MARK", "USD thousands", "ledger", r"MARK\xe9", "is a word", "MARK sales.csv"]
    assert [quote in sent for quote in quotes] == [not private] * len(quotes)


def test_an_mcp_client_gets_a_folder_with_a_refused_file():
    for name, content in FILES.items():
        write(f"lake/{name}", content)

    async def session():
        async with connected("lake") as (client, run):
            assert "USD thousands" in str(await client.list_tools())
            assert texts(await run("int(df.n.sum()) + len(mark_latin_path.read_text('cp1252'))")) == ["18"]

    asyncio.run(session())


def test_each_files_title_reaches_the_model():
    for number, unit in enumerate(["thousands", "thousands", "millions"]):
        write(f"sales/{number}.csv", f"Sales in {unit}\n\nname,n\nAnn,1\nBob,2\n")
    assert "2.csv: Sales in millions" in described("sales")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("private", [False, True])
def test_a_large_tables_labels_reach_the_model(every_file_is_large, suffix, private):
    frame = pd.DataFrame({"region": ["North"] * 50 + ["south"], "n": 1})
    write(name := f"t.{suffix}", frame.to_csv(index=False) if suffix == "csv" else frame.to_parquet())
    assert ("'region': one of 'North', 'south'" in described(name, private=private)) != private


def test_a_private_model_learns_why_its_query_of_a_large_table_failed(every_file_is_large):
    replies = ["db.sql('SELECT k::int FROM t')", "db.sql('SELECT absent FROM t')", "result = len(db.sql('FROM t'))"]
    ended = codeagent("ask", "Rows?", write("t.csv", "k,n\nMARK,1\n"), "--private", replies=replies)
    assert ended.code == 0 and errors.BAD_VALUE in ended.sent and errors.NO_COLUMN in ended.sent
    assert "MARK" not in ended.sent and "LargeTables" not in ended.out + ended.err + ended.sent


def test_a_private_model_is_told_that_a_table_has_several_files():
    for name in ("budget", "actual"):
        write(f"plans/{name}.csv", "city,n\nOslo,1\n")
    assert "several files" in (text := described("plans", private=True)) and "budget" not in text


def test_a_rerun_on_another_database_keeps_its_files():
    saved("result = int(df.n.sum() + db.sql('SELECT n FROM t').n[0])", shop("a.db", 5), write("t.csv", "k,n\na,1\n"))
    assert rerun(shop("b.db", 6)) == 7


def test_a_title_is_crowded_out_neither_by_doubts_nor_by_other_tables():
    names, odd = (",".join(f"{letter}{number}" for number in range(80)) for letter in "cM")
    write("wide.csv", f"Sales (USD thousands)\n\n{names}\n" + f"{'1,' * 79}1\n" * 20 + f"{odd}\n")
    assert "USD thousands" in (text := described("wide.csv", room=6000)) and "'M0' is not a number" in text
    write("costs.csv", "Costs (EUR millions)\n\nitem,cost\npen,1\nink,2\n")
    text = described("wide.csv", "costs.csv", room=3000, question="Sales?")
    assert "costs: DataFrame with" in text and "USD thousands" in text and "EUR millions" in text


def test_a_pdf_gives_its_text_and_tables():
    import matplotlib.figure

    figure = matplotlib.figure.Figure()
    axes = figure.add_subplot(title="Fees are in euros")
    axes.axis("off")
    axes.table([["Oslo", "3"], ["Lima", "4"]], colLabels=["city", "fee"], loc="center")
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig("fees.pdf")
    model = writes("result = [int(df.fee.sum()), 'in euros' in fees_pages[0]]")
    assert ask("?", "fees.pdf", model=model).value == [7, True] and "in euros" in everything_sent(model)


@pytest.mark.parametrize("private", [False, True])
def test_hundreds_of_files_fit_any_room_and_the_wanted_one_comes_first(private):
    for number in range(150):
        write(f"lake/table {number}.csv", f"id,measure_{number}\n1,2\n")
        write(f"lake/note {number}.md", "Nothing of interest.\n" * 99)
    write("lake/zz.csv", "beach,rainfall\nCarson,2\n")
    source = open_source(["lake"], None, None)[0]
    for room in (600, 3000, 20_000):
        text = source.describe(private=private, room=room, question="Which beaches had rainfall?")
        assert room * 0.4 < len(text) <= room and text.split("\n")[1].startswith("zz:") and "rainfall" in text


@pytest.mark.parametrize("is_large", [False, True])
def test_a_rerun_takes_in_a_further_month(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("codeagent.data.inputs.LARGE_FILE_BYTES", 0)
    for month in range(3):
        write(f"sales/{month}.csv", "city,n\nOslo,1\n")
    write("sales/factor.md", "2")
    table = "db.sql('FROM sales')" if is_large else "df"
    saved(f"result = int({table}.n.sum()) * int(factor_path.read_text())", "sales")
    write("sales/3.csv", "city,n\nOslo,2\n")
    assert rerun() == rerun("sales/*") == run_by_python() == 10


def test_a_rerun_never_swaps_two_months():
    for name, value in {"february": 100, "march": 110, "april": 130}.items():
        write(f"{name}.csv", f"city,n\nOslo,{value}\n")
    saved("result = int(march.n.sum() - february.n.sum())", "february.csv", "march.csv")
    refused = codeagent("rerun", "analysis.py", "march.csv", "april.csv")
    assert refused.code and "february=march.csv march=april.csv" in refused.err
    assert rerun("february=march.csv", "march=april.csv") == 20


def test_a_script_of_format_1_on_large_files_still_runs():
    shutil.copy(Path(__file__).parent / "fixtures" / "large.format1.txt", "analysis.py")
    shop("shop.db", 50)
    write("rides.csv", "city,fare\nOslo,1\nLima,2\n")
    assert rerun() == run_by_python() == 53
    assert rerun("shop.db", write("next.csv", "city;fare\nOslo;10\nLima;20\nTotal;30\n")) == 80


@needs_cases
def test_every_question_of_kramabench_reaches_the_model():
    cases = read_cases("kramabench/questions.jsonl")
    assert len(cases) == 56
    for tables in dict.fromkeys(tuple(case["table"]) for case in cases):
        questions = [case["question"] for case in cases if tuple(case["table"]) == tables]
        model = writes(*["result = 1"] * len(questions))
        analyst = Analyst(*(CASES / "kramabench" / table for table in tables), model=model, output_type=int)
        for question in questions:
            assert analyst.answer(question).value == 1 and question in model.requests[-1].messages[-1].text
            assert len(model.requests[-1].messages[0].text) < 40_000
        assert len(analyst.inputs.file_names) == len(set(tables))


def test_a_stored_run_replays_and_resumes_though_its_file_is_now_read_by_another_query(
    every_file_is_large, monkeypatch, driver
):
    def analyst(*replies):
        model = ScriptedModel([each if isinstance(each, Exception) else f"```python\n{each}\n```" for each in replies])
        return Analyst("t.parquet", model=model, store=store, output_type=int)

    pq.write_table(pa.table({"v": [1.0, 9.0, float("nan")]}), "t.parquet")
    count = "result = len(db.sql('FROM t WHERE v > 5'))"
    with Store("runs.db") as store:
        with monkeypatch.context() as earlier:
            earlier.setattr("codeagent.data.large._may_hold_nan", lambda head: set())
            assert driver.call(analyst(count), "run", "How many?", run_id="done").unwrap().value == 2
            down = analyst("print(len(db.sql('FROM t')))", ModelError("It is down."))
            assert driver.call(down, "run", "How many?", run_id="down").error
        assert driver.call(analyst(), "replay", "done").unwrap().value == 2
        assert driver.call(analyst(count, count), "resume", "down").unwrap().value == 1


def test_a_stored_run_diverges_if_its_large_file_is_now_read_with_other_options(every_file_is_large):
    def analyst(decimal):
        model = ScriptedModel(["```python\nresult = float(db.sql('FROM t').v.sum())\n```"])
        return Analyst("t.csv", model=model, store=store, read_options=ReadOptions(decimal=decimal))

    Path("t.csv").write_text("k;v\na;1.250\nb;2.500\n")
    with Store("runs.db") as store:
        assert analyst(".").run("The sum?", run_id="a").unwrap().value == 3.75
        assert analyst(".").replay("a").unwrap().value == 3.75
        for response in (analyst(",").replay("a"), analyst(",").run("The sum?", run_id="a")):
            assert isinstance(response.error, RunDiverged) and "read options" in response.error.message
