import json
from datetime import date

import pandas as pd
import polars as pl
import pytest
from pydantic import BaseModel

from codeagent import CodeAgent, CodeFailed
from codeagent.agents.code.untyped import NO_CHART, require_an_answer
from codeagent.core.errors import ParseError
from codeagent.data import write_table
from codeagent.typed.equality import same_value
from tests.support.code import everything_sent, told, writes

CHART = "df.plot.bar(x='city', y='fare')\nplt.show()"
TABLE = pl.DataFrame({"city": ["Oslo", "Lima"], "id": [2**53 + 1, None], "day": [date(2024, 1, 1)] * 2})
ROWS = TABLE.to_dicts()


@pytest.mark.parametrize(
    "code",
    [
        "df.plot(); plt.close()",
        "df.plot(); plt.close(); print('Here is your chart')",
        "result = df.fare.sum()",
        "df.to_csv('a.csv')",
        "import plotly.express as px\nfig = px.bar(df, x='city', y='fare')",
        "import altair as alt\nresult = alt.Chart(df).mark_bar()",
    ],
)
@pytest.mark.parametrize("private", [False, True])
def test_code_that_gives_no_chart_goes_back_to_the_model(driver, df, code, private):
    model = writes(code, CHART)
    result = driver.run(CodeAgent(model, symbols={"df": df}, private=private), "Plot the fares.").content
    assert "plt.show()" in told(model)
    assert (result.answer, [each.name for each in result.artifacts]) == (None, ["figure-1.png"])


def test_a_chart_that_was_drawn_and_lost_is_noticed_in_any_language(df):
    agent = CodeAgent(writes("df.plot(); plt.close()"), symbols={"df": df}, fix_iterations=0, fix_retries=0)
    with pytest.raises(CodeFailed, match="no chart"):
        agent.answer("Zeichne die Preise.")


@pytest.mark.parametrize(
    "question",
    [
        "Plot fares by city",
        "Can you chart the fares?",
        "Sum the fares, then visualise them.",
        "Make a stacked bar chart of fares.",
        "A histogram, and sums by shop.",
        "Now as a pie chart",
    ],
)
def test_questions_that_ask_for_a_chart(question):
    with pytest.raises(ParseError) as refusal:
        require_an_answer(question, "result = 1", 1, [])
    assert refusal.value.message == NO_CHART


@pytest.mark.parametrize(
    "question",
    [
        "Which plot has the highest yield?",
        "Plot 7 lies in which district?",
        "Which song topped the chart?",
        "Find the shortest path in the graph.",
        "Create a chart of accounts.",
        "How tall was the histogram's first bar?",
    ],
)
def test_questions_that_do_not(question):
    assert CodeAgent(writes("result = 1")).answer(question).value == 1


@pytest.mark.parametrize(
    "value", ["df.plot()", "df.hist()", "df.groupby('city').fare.plot()", "[df.plot().figure]", "{'a': df.plot()}"]
)
def test_a_chart_as_the_result_is_the_artifact_and_not_the_answer(df, value):
    result = CodeAgent(writes(f"result = {value}"), symbols={"df": df}).answer("Plot the fares.")
    assert (result.answer, len(result.artifacts)) == (None, 1)


def test_each_question_of_a_conversation_has_its_own_chart(df):
    model = writes("df.fare.plot()", "1 / 0", "df.fare.plot.pie()\nplt.show()", "result = 1", "df.fare.plot()")
    with CodeAgent(model, symbols={"df": df}).conversation() as chat:
        first, second, third, fourth = (chat.ask(each).artifacts for each in ("Plot it.", "A pie.", "?", "Again."))
    assert [len(each) for each in (first, second, third, fourth)] == [1, 1, 0, 1]
    assert first[0].data == fourth[0].data != second[0].data


def test_a_chart_from_a_look_that_is_shown_again_comes_once(df):
    model = writes("ax = df.plot()", "ax.figure.show()\nresult = 1")
    assert len(CodeAgent(model, output_type=int, symbols={"df": df}).answer("?").artifacts) == 1


@pytest.mark.parametrize(("printing", "answer"), [("", None), ("print('Done')", "Done")])
def test_warnings_are_never_the_answer(printing, answer):
    noise = "import logging, os, warnings\nwarnings.warn('old'); logging.warning('odd'); n = os.write(2, b'C')"
    result = CodeAgent(writes(f"{noise}\n{printing}")).answer("?")
    assert result.answer == result.program.run().answer == answer
    assert "UserWarning: old" in result.stdout


def test_a_report_holds_nothing_of_a_plotly_page(df, tmp_path):
    model = writes("import plotly.express as px\nresult = px.bar(df, x='city', y='fare')")
    result = CodeAgent(model, symbols={"df": df}).answer("Plot the fares.")
    page = result.save_report(tmp_path / "report.html").read_text()
    assert result.answer is None and "figure-1.html" in page and "<script" not in page


class Row(BaseModel):
    city: str
    id: int | None
    day: date


@pytest.mark.parametrize(
    ("code", "output_type", "expected"),
    [
        ("table", list[Row], [Row(**row) for row in ROWS]),
        ("table.head(1)", Row, Row(**ROWS[0])),
        ("table['id']", list[int | None], [2**53 + 1, None]),
        ("table.select(pl.col('id').max())", int, 2**53 + 1),
        ("table.select('city')", dict[str, list[str]], {"city": ["Oslo", "Lima"]}),
        ("table.select('id')", pd.DataFrame, pd.DataFrame({"id": pd.array([2**53 + 1, None])})),
        ("table", pl.DataFrame, TABLE),
        ("table.to_dicts()", pl.DataFrame, TABLE),
        ("table.select('city')", pl.Series, TABLE["city"]),
        ("df.groupby('city').fare.max()", pl.DataFrame, pl.DataFrame({"city": ["Lima", "Oslo"], "fare": [2.0, 6.0]})),
    ],
)
def test_polars_tables_become_the_output_type(df, code, output_type, expected):
    agent = CodeAgent(writes(f"result = {code}"), output_type=output_type, symbols={"table": TABLE, "df": df})
    value = agent.answer("?").value
    assert type(value) is type(expected) and same_value(value, expected)


def test_a_polars_answer_is_written_as_a_table(tmp_path):
    result = CodeAgent(writes("result = table"), symbols={"table": TABLE}).answer("?")
    assert json.loads(json.dumps(result.to_dict()))["value"] == [row | {"day": "2024-01-01"} for row in ROWS]
    assert "9007199254740993</td>" in result.save_report(tmp_path / "report.html").read_text()
    assert "Oslo,9007199254740993,2024-01-01" in write_table(result.value, tmp_path / "a.csv").read_text()
    assert result.program.run(table=TABLE.drop("id")).error.type == "ChangedColumns"
    assert not same_value(TABLE, TABLE.reverse())


@pytest.mark.parametrize("output_type", [None, pd.DataFrame])
@pytest.mark.parametrize(("query", "ending"), [("table.lazy()", ".collect()"), ("duckdb.sql('from table')", ".df()")])
def test_a_query_that_was_not_run_goes_back_to_the_model(output_type, query, ending):
    model = writes(f"import duckdb\nresult = {query}".replace("from table", "select 1"), "result = table")
    CodeAgent(model, output_type=output_type, symbols={"table": TABLE}).answer("?")
    assert ending in told(model)


@pytest.mark.parametrize("private", [False, True])
def test_polars_tables_are_described(private):
    model, table = writes("result = 1"), TABLE.with_columns(kind=pl.col("city").cast(pl.Enum(["Oslo", "Lima"])))
    CodeAgent(model, symbols={"table": table, "ids": TABLE["id"], "all": [table]}, private=private).answer("?")
    text = everything_sent(model)
    assert "table: polars DataFrame" in text and "ids: polars Series" in text and "'day': Date" in text
    assert ("'city': String, one of 'Lima', 'Oslo'" in text) == ("Oslo" in text) == (not private)


def test_the_model_is_told_of_the_installed_libraries():
    model = writes("import no_such_module", "result = 1")
    CodeAgent(model).answer("?")
    assert all(name in told(model) for name in ("duckdb", "polars", "seaborn", "plotly", "altair"))
