"""A CodeAgent that writes JavaScript or SQL, its saved programs, and the commands."""

import json
import pickle
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel

from codeagent import Analyst, CodeAgent, Store, tool
from codeagent.agents.code.language import LANGUAGES
from codeagent.agents.code.program import Program
from codeagent.agents.code.report import save_report
from codeagent.agents.code.result import CodeFailed
from codeagent.config import load_agent
from codeagent.core.errors import ConfigurationError, InputError, NoAnswer
from codeagent.core.events import CodeStarted
from codeagent.sandbox import JavaScriptRuntime, SqlRuntime
from codeagent.store import pause
from codeagent.teams import TreeOfThought
from codeagent.testing import ScriptedModel
from tests.support.cli import codeagent
from tests.support.code import everything_sent, told
from tests.support.runtimes import started

SALES = pd.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "amount": [10.5, 20.0, 31.25]})
TOTAL = (
    "const result = df.filter((row) => row.city === 'Oslo').reduce((sum, row) => sum + row.amount, 0)",
    "SELECT sum(amount) FROM df WHERE city = 'Oslo'",
)


@pytest.fixture(scope="module", params=[JavaScriptRuntime, SqlRuntime])
def each(request):
    with started("landlock") as on, request.param(on) as runtime:
        yield runtime


def pick(runtime, javascript, sql):
    return sql if runtime.language == "sql" else javascript


def writes(runtime, *pairs):
    return ScriptedModel([f"```{runtime.language}\n{pick(runtime, *pair)}\n```" for pair in pairs])


def agent(runtime, *pairs, symbols=None, **settings):
    return CodeAgent(writes(runtime, *pairs), runtime=runtime, symbols={"df": SALES, **(symbols or {})}, **settings)


def test_a_failed_step_leaves_no_trace_and_repeats_no_call(each, driver):
    sent = []

    def send(text: str) -> int:
        sent.append(text)
        return 100

    coder = agent(
        each,
        (
            "const rows = [...df]; console.log(rows.length)",
            "CREATE TABLE kept AS FROM df;\n-- look\nSELECT count(*) FROM kept",
        ),
        ("rows.pop(); send('a');\nrows.nope.x", "DELETE FROM kept; SELECT send('a');\nSELECT nope"),
        ("const result = send('a') + rows.length", "SELECT send('a') + (SELECT count(*) FROM kept)"),
        symbols={"send": send},
        output_type=int,
    )
    result = driver.answer(coder, "How many?")
    assert (result.value, sent, result.language) == (103, ["a"], each.language)
    assert "3\n" in told(coder.model, 1) and "line 2: " in told(coder.model, 2)
    assert Program.from_script(result.program.script, runtime=each).run(df=SALES, send=send).value == 103


def test_the_prompt_speaks_the_runtimes_language(each):
    for coder in (agent(each, TOTAL, output_type=list[Sale]), Analyst(SALES, model=writes(each), runtime=each)):
        text = "\n".join(message.text for message in coder.chat_messages("Total?"))
        assert f"```{each.language} block" in text
        assert not [
            word for word in ("Python", "pandas", "raise", "f-string", pick(each, "SELECT", "`result")) if word in text
        ]


class Sale(BaseModel):
    city: str
    amount: float


@pytest.mark.parametrize(
    ("output_type", "code", "expected"),
    [
        (float, TOTAL, 41.75),
        (int, ("result = 2n ** 64n + 1n", "SELECT 18446744073709551616 + 1"), 2**64 + 1),
        (date, ("result = '2025-01-02'", "SELECT DATE '2025-01-02'"), date(2025, 1, 2)),
        (list[str], ("result = [df[1].city]", "SELECT min(city) FROM df"), ["Lima"]),
        (list[int], ("result = [1, 2]", "SELECT [1, 2]"), [1, 2]),
        (dict[str, int], ("result = {a: 1}", "SELECT MAP {'a': 1}"), {"a": 1}),
        (Sale, ("result = df[1]", "FROM df WHERE amount = 20"), Sale(city="Lima", amount=20)),
        (list[Sale], ("result = df.slice(1, 2)", "FROM df WHERE amount = 20"), [Sale(city="Lima", amount=20)]),
        (dict[str, float], ("result = {Lima: df[1].amount}", "FROM df WHERE amount = 20"), {"Lima": 20}),
    ],
)
def test_typed_values(each, output_type, code, expected):
    assert agent(each, code, output_type=output_type).answer("What?").value == expected


def test_a_rounded_float_is_no_integer(each):
    coder = agent(each, ("result = 1e18 + 1", "SELECT 1e18 + 1"), output_type=int, fix_iterations=0, fix_retries=0)
    with pytest.raises(CodeFailed, match="too large to be exact"):
        coder.answer("What?")


def test_rows_of_a_doubtful_shape_go_back():
    with started("landlock") as on, SqlRuntime(on) as sql:
        for output_type, doubtful, words, better, expected in [
            (str, "'Oslo', 1", "1 row(s) of 2 column(s)", "'Oslo'", "Oslo"),
            (dict[str, int], "1 low, 2 high", "one entry or two", "2025 AS key, 2 AS value", {"2025": 2}),
        ]:
            model = ScriptedModel([f"SELECT {doubtful}", f"SELECT {better}"])
            assert CodeAgent(model, runtime=sql, output_type=output_type).answer("Which?").value == expected
            assert words in told(model, 1)
        with pytest.raises(CodeFailed, match="gave NULL"):
            agent(sql, ("", "SELECT sum(amount) FROM df WHERE false"), fix_iterations=0, fix_retries=0).answer("Sum?")


def test_a_paused_run_resumes_with_its_variables(each, tmp_path):
    sent = []

    @tool(requires_approval=True)
    def send(n: int) -> int:
        sent.append(n)
        return n

    look = (
        "const n = Math.floor(Math.random() * 1e9); n",
        "CREATE TABLE t AS SELECT (random() * 1e9)::INT n;\n-- look\nFROM t",
    )
    settings = {"symbols": {"send": send}, "output_type": int, "store": Store(tmp_path / "runs.db"), "approver": pause}
    first = agent(each, look, ("result = send(n)", "SELECT send(n) FROM t"), **settings)
    run_id = first.run("Send it.").run_id
    (request,) = settings["store"].pending(run_id)
    settings["store"].approve(run_id, request.step)
    later = agent(each, **settings)
    assert [later.resume(run_id).unwrap().value] == [later.replay(run_id).unwrap().value] == sent
    assert str(sent[0]) in told(first.model, 1)


def test_a_thought_sees_what_its_code_gives(each):
    steps = json.dumps([{"text": "Count", "code": pick(each, "df.length", "SELECT count(*) FROM df"), "answer": "3"}])
    search = TreeOfThought(
        ScriptedModel([steps]), runtime=each, symbols={"df": SALES}, score=lambda _: 1.0, branch_factor=1
    )
    assert search.answer("How many?").thoughts[-1].output.endswith("3")


def test_samples_are_compared(each):
    other = ("result = df.length", "SELECT count(*) FROM df")
    result = Analyst(SALES, model=writes(each, TOTAL, other, TOTAL), runtime=each, samples=3).answer("Total?")
    assert result.agreement == (2, 3)


def test_an_index_is_described_as_the_code_finds_it(each):
    symbols = {"df": SALES.set_index("city"), "totals": pd.Series({"Oslo": 1})}
    code = (
        "result = df[0].city + totals[0].index + totals[0].value",
        "SELECT min(city || index || value) FROM df, totals WHERE amount < 11",
    )
    coder = agent(each, code, symbols=symbols, output_type=str)
    assert coder.answer("What?").value == "OsloOslo1"
    sent, part = everything_sent(coder.model), pick(each, "key", "column")
    assert f"the {part} 'city'" in sent and f"the {part} 'index'" in sent and "pandas" not in sent


def test_events_and_reports_name_the_language(each, tmp_path):
    events = list(agent(each, ("// Note\nresult = 1", "-- Note\nSELECT 1"), output_type=int).stream("What?"))
    assert [event.language for event in events if isinstance(event, CodeStarted)] == [each.language]
    page = save_report(events[-1].response, tmp_path / "report.html").read_text()
    assert f'class="comment">{pick(each, "//", "--")} Note' in page


def test_private_mode_sends_no_value(each):
    secret = pd.DataFrame({"name": ["canary-7d41\n\nLINE 1: x\n ^"], "pay": [987654]})
    coder = agent(
        each,
        ("console.log(df); df", "-- look\nFROM df"),
        ("throw Object.assign(new Error(df[0].pay), {name: 'x' + df[0].pay})", "SELECT error(name) FROM df"),
        ("df[0].none[df[0].name]", "SELECT name::INT FROM df"),
        (
            "throw Object.assign(new Error(df[0].name), {name: 'Unusable'})",
            "FROM df; SELECT pay * 100000000000000000 FROM df",
        ),
        ("result = df[0].name", "SELECT name FROM df"),
        ("throw new NoAnswer(df[0].name)", "SELECT no_answer(name) FROM df"),
        symbols={"df": secret},
        output_type=int,
        private=True,
        fix_iterations=5,
    )
    with pytest.raises(NoAnswer) as declined:
        coder.answer("What?")
    sent = everything_sent(coder.model) + declined.value.for_calling_model("coder")
    assert len(coder.model.requests) == 6 and "canary" not in sent and "987654" not in sent


def test_a_conversation_keeps_its_variables_through_a_save(each, tmp_path):
    first = ("const n = df.length; const result = n", "CREATE TABLE t AS SELECT count(*) n FROM df; FROM t")
    with agent(each, first, output_type=int).conversation() as chat:
        assert chat.ask("How many?").value == 3
        chat.save(tmp_path / "chat.json")
        with pytest.raises(ConfigurationError, match="notebook needs Python"):
            chat.save_notebook(tmp_path / "chat.ipynb")
    with agent(each, ("const result = n * 2", "SELECT n * 2 FROM t"), output_type=int).conversation() as chat:
        chat.resume(tmp_path / "chat.json")
        assert chat.ask("Doubled?").value == 6
    with pytest.raises(InputError, match=f"held in {each.language}"):
        CodeAgent(ScriptedModel([]), symbols={"df": SALES}).conversation().resume(tmp_path / "chat.json")


def test_a_typed_in_answer_is_not_reusable(each):
    look, typed = ("console.log(df)", "-- look\nFROM df"), ("result = 41.75", "SELECT 41.75")
    copied = ("result = df.length * 0 + 31.25", "SELECT 31.25 FROM df LIMIT 1")
    coder = agent(each, look, typed, copied, TOTAL, output_type=float, reusable=True)
    assert coder.answer("Total?").value == 41.75
    assert "typed in" in told(coder.model, 2) and "31.25, typed in" in told(coder.model, 3)


def test_a_program_notices_changed_data(each):
    program = Program.from_script(agent(each, TOTAL, output_type=float).answer("Total?").program.script, runtime=each)
    assert program.run(df=SALES.assign(amount=[1.0, 20.0, 30.0])).value == 31
    assert "no column 'amount'" in program.run(df=SALES.rename(columns={"amount": "total"})).error.message
    assert "Oslo" in program.run(df=SALES.assign(city=["OSLO", "Lima", "OSLO"])).error.message


@pytest.mark.parametrize("suffix", ["js", "sql"])
def test_format_3_still_loads(suffix):
    text = (Path(__file__).parent / "fixtures" / f"analysis.format3.{suffix}").read_text()
    assert Program.from_script(text).run(df=SALES).value == 41.75
    assert "\n# ----" not in text  # An earlier release finds none of its markers, and so refuses the file.
    with pytest.raises(ConfigurationError, match="this runtime runs"):
        Program.from_script(text, runtime=SqlRuntime() if suffix == "js" else JavaScriptRuntime()).run(df=SALES)
    with pytest.raises(InputError, match="not written in that"):
        Program.from_script(text.replace('"language": "', '"language": "x'))


def test_what_only_python_has_is_refused(each):
    for settings in ({"checks": True}, {"show_figures": True, "output_type": int}):
        with pytest.raises(ConfigurationError, match="needs Python"):
            agent(each, **settings)
    with pytest.raises(ConfigurationError, match="chart needs Python"):
        agent(each).answer("Draw a bar chart of the amounts")
    with pytest.raises(ConfigurationError, match="row model needs Python"):
        Analyst(SALES, model=writes(each), row_model=writes(each), runtime=each)
    with pytest.raises(ConfigurationError, match="'odd' cannot be used"):
        agent(each, TOTAL, symbols={"odd": 1j}).answer("Total?")


def test_the_code_is_found_among_drafts_and_imagined_output():
    sql = LANGUAGES["sql"]
    reply = "First\n```sql\nSELECT a FROM t\n```\nNo:\n```SQL\nSELECT '''' FROM t\n```\nIt gives\n```sql\n42\n```"
    assert (sql.find_code(reply), sql.find_prose(reply)) == ("SELECT '''' FROM t", "First\nNo:\nIt gives")
    assert (sql.find_code("SELECT 1"), sql.find_code("Select a table.")) == ("SELECT 1", None)
    assert (sql.find_code(python := "Here:\n```python\nx = 1\n```"), sql.find_prose(python)) == (None, "")


def test_a_runtime_pickles(each):
    assert repr(pickle.loads(pickle.dumps(each))) == repr(each)


def test_ask_saves_a_script_that_rerun_and_exec_run(each, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SALES.to_csv("old.csv", index=False)
    SALES.assign(amount=[1, 20, 30]).to_csv("new.csv", index=False)
    script, reply = f"total.{pick(each, 'js', 'sql')}", f"```\n```{each.language}\n{pick(each, *TOTAL)}"
    options = ["--language", each.language, "--type", "float", "--save", script]
    asked = codeagent("ask", "Total in Oslo?", "old.csv", *options, replies=[reply])
    assert asked.code == 0 and "41.75" in asked.out, asked.err
    misnamed = codeagent("ask", "Total?", "old.csv", *options[:-1], "x.py", replies=[reply])
    assert f"Name it x{Path(script).suffix}" in misnamed.err and not misnamed.requests
    assert "Name it x." in codeagent("rerun", script, "--save", "x.py").err and not Path("x.py").exists()
    assert "needs Python" in codeagent("ask", "Total?", "old.csv", "--checks", *options[:2], replies=[reply]).err
    assert "41.75" in codeagent("rerun", script).out and "31" in codeagent("rerun", script, "new.csv").out
    Path(script).write_text(Path(script).read_text() + pick(each, "console.log(result)", ""))
    assert codeagent("exec", script, "old.csv").out.endswith("41.75\n")


def test_an_agent_file_chooses_the_language(each, tmp_path):
    (tmp_path / "a.yaml").write_text(f"version: 1\nkind: code\nruntime: {{language: {each.language}, seconds: 5}}\n")
    runtime = load_agent(tmp_path / "a.yaml", model=writes(each)).runtime
    assert (type(runtime), runtime.limits.seconds) == (type(each), 5)
