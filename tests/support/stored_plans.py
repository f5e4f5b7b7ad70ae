"""The runs behind fixtures/format_3_plan.sql. Run as a script under 5ccd90e, it writes that fixture."""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd

from codeagent import Analyst, ChatAgent, CodeAgent, Store
from codeagent.teams import Plan, Task, Team, TreeOfThought
from codeagent.testing import ScriptedModel


def passing_on(store):
    """Later releases pass on more of the code's result, and less of the search's."""
    search = TreeOfThought(ScriptedModel(['["Six.", "Seven."]']), score=lambda each: each.text == "Seven.")
    code = CodeAgent(ScriptedModel(["I take seven.\n```python\nprint(7)\n```"]))
    last = Task("last", ChatAgent(ScriptedModel(["Done."])), ["search", "code"])
    count = Task("count", lambda text, printed: int(printed is None), ["code"])
    return Plan([Task("search", search), Task("code", code), last, count], name="passing", store=store)


def printer(number):
    return CodeAgent(ScriptedModel([f"```python\nprint({number})\n```"]))


def voting(store):
    """The plans agreed, since none passed on what its code printed."""
    plans = [Plan([Task("code", printer(number))]) for number in (1, 2)]
    return Team(plans, strategy="vote", name="voting", store=store)


def calling(store):
    code = ScriptedModel(["```python\nresult = [inner('x'), planned('x')]\n```"])
    tools = [printer(1).as_tool("inner"), Plan([Task("code", printer(2))]).as_tool("planned")]
    return CodeAgent(code, tools=tools, name="calling", store=store)


def judging(store):
    """Later releases word the row model's prompt otherwise."""
    code = ScriptedModel(["```python\nresult = judge(df.city, 'Is it Nordic?').sum()\n```"])
    cities = pd.DataFrame({"city": ["Oslo"]})
    return Analyst(cities, model=code, row_model=ScriptedModel(["true"]), output_type=int, name="judging", store=store)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with Store(Path(folder, "runs.db")) as store:
            passing_on(store).run("How many?", run_id="plan").unwrap()
            voting(store).run("How many?", run_id="vote").unwrap()
            calling(store).run("How many?", run_id="call").unwrap()
            judging(store).run("How many?", run_id="judge").unwrap()
        with closing(sqlite3.connect(Path(folder, "runs.db"))) as file:
            Path(sys.argv[1]).write_text("\n".join(file.iterdump()) + "\n")
