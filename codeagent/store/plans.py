"""The tasks of the plans in a run, as its journal shows them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from codeagent.core.events import TaskStatus
from codeagent.store.alignment import Place, path
from codeagent.store.records import RunStatus, StepRecord, TaskRecord


@dataclass(frozen=True, slots=True)
class Branch:
    """A task, and the place under which its steps lie."""

    name: str
    agent: str
    after: list[str]
    place: Place


def branches_of(plan: StepRecord) -> list[Branch]:
    """The tasks of a `StartPlan` step, each after those that it depends on."""
    *flow, number = plan.place
    tasks = {
        each["name"]: Branch(each["name"], each["agent"], each["after"], (*flow, number + 1, branch))
        for branch, each in enumerate(plan.effect["tasks"], 1)
    }
    order = TopologicalSorter({name: each.after for name, each in tasks.items()}).static_order()
    return [tasks[name] for name in order]


def dependents(steps: Sequence[StepRecord], place: Place) -> Iterator[Place]:
    """The branches of the tasks that depend, however indirectly, on a task that holds the step at `place`."""
    for plan in (step for step in steps if step.kind == "StartPlan"):
        affected = set()
        for task in branches_of(plan):
            if place[: len(task.place)] == task.place:
                affected.add(task.name)
            elif affected.intersection(task.after):
                affected.add(task.name)
                yield task.place


def tasks_in(steps: Sequence[StepRecord], run_status: RunStatus) -> list[TaskRecord]:
    """`steps` are in their order, so a plan comes before the plans within it."""
    below: defaultdict[Place, list[StepRecord]] = defaultdict(list)
    for step in steps:
        for depth in range(len(step.place)):
            below[step.place[:depth]].append(step)
    records: dict[Place, TaskRecord] = {}
    for plan in (step for step in steps if step.kind == "StartPlan"):
        owners = (
            records[outer].name for depth in range(len(plan.place), 0, -1) if (outer := plan.place[:depth]) in records
        )
        prefix = next((f"{name}/" for name in owners), "")
        statuses: dict[str, TaskStatus] = {}
        for task in branches_of(plan):
            status = _status(task, below[task.place], {statuses[name] for name in task.after}, run_status)
            statuses[task.name] = status
            after = tuple(prefix + name for name in task.after)
            records[task.place] = TaskRecord(prefix + task.name, task.agent, after, status, path(task.place))
    return [records[place] for place in sorted(records)]


def _status(task: Branch, steps: list[StepRecord], before: set[TaskStatus], run_status: RunStatus) -> TaskStatus:
    own = {step.kind for step in steps if step.place[:-1] == task.place}
    if "EndTask" in own:
        return "completed"
    if "Failure" in own:
        return "failed"
    if before & {"failed", "cancelled"}:
        return "cancelled"
    if before - {"completed"} or (steps and run_status == "paused"):
        return "blocked"
    if run_status != "running":
        return "pending"
    return "spawning" if "StartPlan" in own else "running" if steps else "scheduled"
