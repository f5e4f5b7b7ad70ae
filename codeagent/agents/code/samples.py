"""Several independent attempts at one task, of which a majority must give the same value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from codeagent.agents.code.attempts import Attempt, CodeStatus
from codeagent.agents.code.findings import Findings
from codeagent.agents.code.result import CodeFailed, CodeResult, Disagreement
from codeagent.agents.code.task import Task
from codeagent.agents.code.workspace import Workspace
from codeagent.core.effects import Compute, Flow, Parallel, Within
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, LimitExceeded, NeedsClarification, NoAnswer
from codeagent.core.execution import ExecutionError
from codeagent.core.jsonable import has_labels, is_pandas_table
from codeagent.core.limits import Budget
from codeagent.core.polars_tables import without_polars
from codeagent.core.run import Run, RunLog, RunTool
from codeagent.typed.equality import nearly_equal, same_value

T = TypeVar("T")

VARIED = 0.7  # The temperature of all samples but the first. At 0 they would be one attempt, counted n times.

Outcome = CodeResult[Any] | AgentError


def require_no_side_effects(tools: Mapping[str, RunTool], caller: str) -> None:
    """For work that is done several times, or may be thrown away."""
    for name in (name for name, tool in tools.items() if tool.side_effects):
        raise ConfigurationError(
            f"{caller} could call {name}, which may have side effects. "
            "If it only reads, mark it with @tool(side_effects=False)."
        )


def majority_of(
    count: int, new_task: Callable[[Run, Workspace], Task[T]], run: Run, workspace: Workspace
) -> Flow[CodeResult[T]]:
    """The workspace goes on as that of the first sample in the majority."""
    whole = new_task(run, workspace)
    yield from whole.run_prefix()
    yield from workspace.checkpoint()
    branches = [workspace.branch() for _ in range(count)]
    runs = [_run_of_sample(run, branch, number, count) for number, branch in enumerate(branches, 1)]
    chosen = None
    try:
        outcomes = yield from Parallel(
            [_outcome(each, new_task(each, b)) for each, b in zip(runs, branches, strict=True)]
        )
        agreeing = yield from Compute(partial(largest_group, outcomes))
        first = outcomes[agreeing[0]]
        results = [whole.for_report(_as_result(outcome)) for outcome in outcomes]
        if isinstance(first, AgentError) and all(isinstance(each, CodeFailed | LimitExceeded) for each in outcomes):
            raise CodeFailed(results[0]) if isinstance(first, CodeFailed) else first
        if 2 * len(agreeing) <= count:
            raise Disagreement(results)
        if isinstance(first, AgentError):
            raise first
        chosen = agreeing[0]
    finally:
        workspace.merge(branches, None if chosen is None else branches[chosen])
        _merge_logs(run.log, [each.log for each in runs], chosen or 0)
    yield from workspace.close_unused()
    agreement = len(agreeing) if first.written else 1, count
    return replace(results[chosen], agreement=agreement, model=run.log.answered_by)


def _run_of_sample(run: Run, branch: Workspace, number: int, count: int) -> Run:
    """Each has a fixed share of the model calls, so that one that keeps failing cannot starve the others."""
    limits = run.budget.limits
    share = replace(limits, model_calls=max(int(limits.cap("model_calls")) // count, 1))
    return run.child(
        agent=f"{run.agent}, sample {number}",
        depth=run.depth + 1,
        budget=Budget(share, run.budget),
        temperature=run.temperature if number == 1 else run.temperature or VARIED,
        state=branch,
        log=replace(run.log.part(), failed_roles=set()),
    )


def _outcome(run: Run, task: Task[T]) -> Flow[Outcome]:
    try:
        return (yield from Within(run, task.solve()))
    except (CodeFailed, NoAnswer, NeedsClarification) as error:
        return error
    except LimitExceeded as error:
        if error.code is not ErrorCode.AGENT_MAX_ITERATIONS:
            raise
        return error


def _as_result(outcome: Outcome) -> CodeResult[Any]:
    if isinstance(outcome, CodeResult | CodeFailed):
        return outcome.result if isinstance(outcome, CodeFailed) else outcome
    error = ExecutionError(outcome.code, type(outcome).__name__, outcome.message)
    return CodeResult(CodeStatus.FAILURE, "", (Attempt(CodeStatus.FAILURE, "", error=error),))


def _merge_logs(log: RunLog, logs: Sequence[RunLog], chosen: int) -> None:
    for each in logs:
        log.add(each)
    log.last_exchange, log.answered_by = logs[chosen].last_exchange, logs[chosen].answered_by
    log.has_last_word = logs[chosen].has_last_word


def largest_group(outcomes: Sequence[object]) -> list[int]:
    """The positions of the results, plain values or refusals that agree. A failure agrees with nothing."""
    column_orders: dict[frozenset[Any], list[Any]] = {}
    votes = [_vote(outcome, column_orders) for outcome in outcomes]
    groups = ([at for at, other in enumerate(votes) if same_value(vote, other, _agree)] for vote in votes)
    return max(groups, key=len)


def _vote(outcome: object, column_orders: dict[frozenset[Any], list[Any]]) -> Any:
    if isinstance(outcome, AgentError):
        return type(outcome) if isinstance(outcome, NoAnswer | NeedsClarification) else object()
    if isinstance(outcome, CodeResult):
        if not outcome.written:  # Replies in prose agree that nothing is to be computed.
            return str
        if outcome.answer is None and outcome.artifacts:
            return [artifact.data for artifact in outcome.artifacts]
        outcome = outcome.answer
    if isinstance(outcome, Findings):  # Figures alone would not do: "rose 12%" and "fell 12%" have the same.
        return outcome.text, [_vote(table, column_orders) for table in outcome.tables.values()]
    answer = without_polars(outcome)
    if is_pandas_table(answer, ndim=2) and answer.columns.is_unique:
        # Tables with the same column names are compared name by name.
        answer = answer[column_orders.setdefault(frozenset(answer.columns), list(answer.columns))]
    return _Table(answer) if is_pandas_table(answer) else answer


class _Table:
    """A vote that is taken apart only if it must be, since that is slow for a large one."""

    def __init__(self, table: Any) -> None:
        self.table = table

    @cached_property
    def rows(self) -> Any:
        return _rows(self.table)


def _agree(left: Any, right: Any) -> bool:
    if isinstance(left, _Table) and isinstance(right, _Table):
        is_as_long = len(left.table) == len(right.table)
        return is_as_long and (left.table.equals(right.table) or same_value(left.rows, right.rows, nearly_equal))
    if isinstance(left, _Table) or isinstance(right, _Table):
        left, right = (each.rows if isinstance(each, _Table) else each for each in (left, right))
        return same_value(left, right, nearly_equal)
    return nearly_equal(left, right)


def _rows(value: Any) -> Any:
    """A table's rows by their first cell. Its column names and the order of its rows are each model's own choice."""
    frame = value if value.ndim == 2 else value.to_frame()
    if has_labels(frame):
        frame = frame.set_axis(range(frame.shape[1]), axis=1).reset_index(allow_duplicates=True)
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    if frame.shape[1] < 2:
        return [cell for row in rows for cell in row]
    if (
        frame.shape[1] == 2
        and frame.iloc[:, 0].map(repr).is_unique
        and all(isinstance(row[0], str | int) for row in rows)
    ):
        return dict(rows)
    return sorted(rows, key=lambda row: [f"{cell:.8e}" if isinstance(cell, float) else str(cell) for cell in row])
