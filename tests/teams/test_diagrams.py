"""Mermaid flowcharts of plans and of stored runs."""

import re

from hypothesis import given
from hypothesis import strategies as st

from codeagent import ChatAgent, CodeAgent, Store
from codeagent.core.flowchart import Flowchart
from codeagent.store import pause
from codeagent.teams import AskApproval, Parallel, Plan, Task, step, workflow
from codeagent.testing import ScriptedModel, calls
from tests.support.cli import codeagent
from tests.support.code import writes
from tests.support.workflows import shouter


def links(diagram):
    """Between the first lines of the nodes' labels."""
    names = dict(re.findall(r'(n\d+)\["(.*?)(?:<br>|")', diagram))
    return {f"{names[source]} > {names[target]}" for source, target in re.findall(r"(n\d+) --> (n\d+)", diagram)}


def test_a_plan():
    plan = Plan([Task("end", shouter, ["a"], "high"), Task("a", shouter)])
    assert plan.diagram() == 'flowchart TD\n    n1["end<br>shouter<br>high"]\n    n2["a<br>shouter"]\n    n2 --> n1'


def test_the_run_of_a_plan_shows_its_dependencies_and_statuses():
    tasks = [Task("a", shouter), Task("b", shouter, ["a"], input=lambda *_: 1 / 0), Task("c", shouter, ["b"])]
    Plan(tasks, store=(store := Store(":memory:"))).run("x", run_id="r")
    diagram = store.diagram("r")
    assert links(diagram) == {"Plan > a", "a > 2/1/1/2 model", "2/1/1/2 model > b", "b > c", "c > failed"}
    assert '"b<br>failed"]:::failed' in diagram and '"c<br>cancelled"]:::open' in diagram


def test_the_command_draws_a_wide_run_with_the_branch_that_waits(tmp_path):
    @workflow(store=tmp_path / "s.db", approver=pause)
    def wide(_, run):
        yield from Parallel([*map(step(str.upper), "x" * 30), AskApproval("ship")])

    wide.run("go", run_id="r")
    done = codeagent("runs", "show", "r", "--diagram", "--store", tmp_path / "s.db")
    assert done.out == wide.store.diagram("r") + "\n" and len(links(done.out)) == 26
    assert {"wide > 1/31/1 approval", "1/31/1 approval > paused", "wide > 19 more in parallel"} < links(done.out)


def test_any_agents_run_has_a_box_for_each_sub_agent():
    coder = CodeAgent(writes("6 * 7"), name="coder")
    model = ScriptedModel([calls(("coder", {"task": "Multiply."})), "42"])
    ChatAgent(model, tools=[coder.as_tool()], store=(store := Store(":memory:"))).answer("Go", run_id="r")
    box = re.search(r'subgraph n\d+\["coder"\]\n(.*?)\n +end', store.diagram("r"), re.DOTALL)[1]
    assert "model" in box and "code<br>6 #42; 7" in box


@given(st.text() | st.text('"<>`[]{}|#&;%$*_\\:\n a'))
def test_no_text_gets_out_of_its_label(text):
    chart = Flowchart()
    chart.node(text)
    label = re.fullmatch(r'flowchart TD\n    n1\["(.+)"\]', str(chart))[1]
    assert not set(re.sub(r"#\d+;", "", label)) & set('"<>`[]{}|#&;%$*\\:')
