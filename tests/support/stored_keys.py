"""Runs whose dict keys journal format 4 read otherwise. As a script, it writes them to the file that it is given."""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from codeagent import ChatAgent, CodeAgent, ParsedAgent, Store, tool
from codeagent.teams import workflow
from codeagent.testing import ScriptedModel, calls

Either = dict[int, int] | dict[str, int]


class Tally(BaseModel, str_to_lower=True):
    counts: dict[str, int]


def runs(store):
    """By run id: the agent and its input."""

    @workflow(store=store)
    def passing(text, run):
        return (yield from total.subflow({"counts": {"A": 5, "a": 6}}, run))

    @workflow
    def total(tally: Tally, run):
        yield from ()
        return sum(tally.counts.values())

    @tool(requires_approval=True)
    def save(tally: Tally):
        return "Saved."

    folded, numbered = '{"counts": {"A": 5, "a": 6}}', ['{"1": 5, "01": 6}', '{"1": 11}']
    code = ScriptedModel([f"```python\nresult = {folded}\n```"])
    saving = ScriptedModel([calls(("save", {"tally": {"counts": {"A": 5, "a": 6}}})), "Done."])
    return {
        "parsed": (ParsedAgent(Tally, ScriptedModel([folded]), name="parsed", store=store), "Count."),
        "either": (ParsedAgent(Either, ScriptedModel(numbered), name="either", store=store), "Count."),
        "computed": (CodeAgent(code, output_type=Tally, name="computed", store=store), "Count."),
        "saved": (ChatAgent(saving, tools=[save], approver=lambda _: True, name="saved", store=store), "Save."),
        "passed": (passing, "Count."),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with Store(Path(folder, "runs.db")) as store:
            for run_id, (agent, input) in runs(store).items():
                agent.answer(input, run_id=run_id)
        with closing(sqlite3.connect(Path(folder, "runs.db"))) as file:
            Path(sys.argv[1]).write_text("\n".join(file.iterdump()) + "\n")
