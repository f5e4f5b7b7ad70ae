"""A stored run as a Mermaid flowchart: a node for each step, and a box for each agent and task."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby

from codeagent.core.flowchart import Flowchart
from codeagent.store.alignment import path
from codeagent.store.plans import branches_of, tasks_in
from codeagent.store.records import RunRecord, StepRecord

MOST_BRANCHES_SHOWN = 12  # Mermaid draws no more than 500 links, and a reader follows far fewer.
_TITLES = {"CallModel": "model", "CallTool": "call", "AskApproval": "approval", "RunCode": "code", "WaitUntil": "wait"}
_NOTES = ("StartAgent", "StartPlan", "EndTask", "Recovery")
_NOT_SHOWN = (*_NOTES, "ReadClock", "OpenSandbox", "ForkSandbox", "FingerprintSandbox")


def run_diagram(run: RunRecord, steps: Sequence[StepRecord]) -> str:
    drawing = _Drawing(run, steps)
    chart = drawing.chart
    ends = drawing.flow(steps, 0, [chart.node(run.agent, run.title)])
    style = {"succeeded": "", "failed": "failed"}.get(run.status, "open")
    chart.link(ends, chart.node(run.status, style=style))
    return str(chart)


class _Drawing:
    """Each method draws steps whose paths agree in their first `depth` numbers. It links them to the nodes `before`,
    and gives the nodes at which they end."""

    def __init__(self, run: RunRecord, steps: Sequence[StepRecord]) -> None:
        self.chart = Flowchart()
        self._statuses = {task.step: task.status for task in tasks_in(steps, run.status)}

    def flow(self, steps: Sequence[StepRecord], depth: int, before: list[str]) -> list[str]:
        parts = _by_number(steps, depth)
        for number, part in list(parts.items()):
            first = part[0]
            if number not in parts:  # It is a plan's tasks, which are drawn already.
                continue
            if first.kind == "StartPlan" and len(first.place) == depth + 1:
                before = self._plan(first, parts.pop(number + 1, []), depth + 1, before)
            else:
                before = self._part(part, depth + 1, before)
        return before

    def _part(self, steps: list[StepRecord], depth: int, before: list[str]) -> list[str]:
        """One effect: a step, a `Parallel` or a sub-agent. Approvals that a deploy added lie under its number too."""
        own = [step for step in steps if len(step.place) == depth]
        inner = [step for step in steps if len(step.place) > depth]
        if any(depth in step.branches for step in inner):
            before = self._parallel(inner, depth, before)
        elif inner:
            with self.chart.box(name) if (name := _agent_of(inner, depth)) else nullcontext():
                before = self.flow(inner, depth, before)
        for step in own:
            before = self._step(step, before)
        return before

    def _parallel(self, steps: list[StepRecord], depth: int, before: list[str]) -> list[str]:
        branches = _by_number(steps, depth)
        before = self.flow(branches.pop(0, []), depth + 1, before)
        # Of many branches, those that failed or wait matter most.
        shown = sorted(branches, key=lambda number: not any(map(_style, branches[number])))[:MOST_BRANCHES_SHOWN]
        ends = [end for number in sorted(shown) for end in self.flow(branches[number], depth + 1, before)]
        if more := len(branches) - len(shown):
            ends += self._node(before, f"{more:,} more in parallel")
        return list(dict.fromkeys(ends))

    def _plan(self, plan: StepRecord, steps: list[StepRecord], depth: int, before: list[str]) -> list[str]:
        branches, tasks, ends = _by_number(steps, depth), branches_of(plan), dict[str, list[str]]()
        for task in tasks:
            status = self._statuses[path(task.place)]
            style = {"completed": "", "failed": "failed"}.get(status, "open")
            sources = [end for name in task.after for end in ends[name]] or before
            start = self._node(sources, task.name, status, style=style)
            own = (step for step in branches.get(task.place[-1], []) if step.kind != "Failure")
            ends[task.name] = self.flow(list(own), depth + 1, start)
        needed = {name for task in tasks for name in task.after}
        return [end for task in tasks if task.name not in needed for end in ends[task.name]] or before

    def _step(self, step: StepRecord, before: list[str]) -> list[str]:
        if step.kind in _NOT_SHOWN and not _style(step):
            return before
        asked = "" if step.kind == "CallModel" else step.asked
        title = f"{step.step} {_TITLES.get(step.kind, step.kind)}"
        return self._node(before, title, asked, step.answered and f"→ {step.answered}", style=_style(step))

    def _node(self, before: list[str], *lines: str, style: str = "") -> list[str]:
        node = self.chart.node(*lines, style=style)
        self.chart.link(before, node)
        return [node]


def _by_number(steps: Sequence[StepRecord], depth: int) -> dict[int, list[StepRecord]]:
    return {number: list(part) for number, part in groupby(steps, lambda step: step.place[depth])}


def _agent_of(steps: list[StepRecord], depth: int) -> str | None:
    own = (step for step in steps if len(step.place) == depth + 1 and step.kind in ("StartAgent", "CallModel"))
    return next((step.effect.get("agent") for step in own), None)


def _style(step: StepRecord) -> str:
    if step.outcome is None:
        return "open"
    result = step.outcome.get("result")
    has_failed = isinstance(result, dict) and (result.get("error_type") or result.get("error"))
    return "failed" if has_failed or "error" in step.outcome or step.kind == "Failure" else ""
