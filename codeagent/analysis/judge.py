"""The function by which an analysis asks a model about each value of a column."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Literal

from codeagent.agents import prompts
from codeagent.agents.code.workspace import Workspace
from codeagent.agents.parsed import ParsedAgent
from codeagent.batch import DEFAULT_CONCURRENCY
from codeagent.core.effects import CallTool, Emit, Flow, Parallel
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, LimitExceeded, ToolError
from codeagent.core.events import Progress
from codeagent.core.execution import CallOutcome
from codeagent.core.jsonable import is_missing, is_pandas_table, jsonable, library_of
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.polars_tables import without_polars
from codeagent.core.run import Run
from codeagent.tools import Tool
from codeagent.typed.context import STRICT_FORMAT
from codeagent.typed.type_names import type_named

# With these tags, a cell could end its text and ask a question of its own.
_FENCE = re.compile(r"<(?=/?text\s*>)", re.IGNORECASE)


def judge(column: Any, question: str, kind: str | list[str] = "bool") -> Any:
    """Ask a language model the question about each value of a Series (or each row of a DataFrame), where only
    understanding the text can answer it. Gives a Series with the same index, None where there is no answer.
    `kind` is "bool", "int", "float", "str", "date", or a list of the labels to choose from.
    Call it once for the whole column, as in `judge(df["note"], "Is it urgent?").sum()`.
    Each distinct value costs one model call, so filter first."""
    raise ToolError("judge works only within an Analyst's run.")


class Judge(Tool[..., Any]):
    """Each value is a child flow, so it shares the run's limits, journal and stream."""

    def __init__(self, model: Model) -> None:
        super().__init__(judge, side_effects=False)
        self.model = model

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        import pandas as pd

        assert isinstance(run.state, Workspace)
        given, judged = self.bind(call.args, call.kwargs), run.state.judged
        column, question, kind = without_polars(given["column"]), given["question"], given.get("kind", "bool")
        texts, asked = texts_of(column), (question, str(kind))
        new = [text for text in dict.fromkeys(texts) if text is not None and (asked, text) not in judged]
        if len(new) > (left := run.budget.calls_left("model_calls")):
            raise LimitExceeded(
                f"The code asked to judge {len(new):,} distinct values, and the run has {left:,.0f} model calls left. "
                "To allow more, give --max-calls N, or limits=Limits(model_calls=N).",
                code=ErrorCode.AGENT_MAX_ITERATIONS,
            )
        is_earlier = run.session.began_before(STRICT_FORMAT)
        prompt = prompts.EARLIER_JUDGE.format(question=question) if is_earlier else prompts.JUDGE
        agent = ParsedAgent(_type(kind), self.model, prompt=prompt, name="Judge")
        done = count(1)

        def judge_each(share: Sequence[str]) -> Flow[None]:
            for text in share:
                # In two parts, so that each piece of a text that is too long comes with the question.
                parts = prompts.JUDGED_TEXT.format(_FENCE.sub("&lt;", text)), prompts.JUDGED_QUESTION.format(question)
                judged[asked, text] = yield from _verdict(agent, text if is_earlier else [Message.user(*parts)], run)
                yield Emit(Progress(next(done), len(new)))

        yield Parallel(
            [judge_each(new[first::DEFAULT_CONCURRENCY]) for first in range(min(len(new), DEFAULT_CONCURRENCY))]
        )
        verdicts = [judged.get((asked, text)) for text in texts]
        return CallOutcome(pd.Series(verdicts, index=column.index if library_of(column) == "pandas" else None))

    def warnings(self, workspace: Workspace) -> list[str]:
        """One, if the model has had no answer for some values. Any later code may rest on those, so it stays."""
        verdicts = list(workspace.judged.items())
        records = (each for cell in workspace.cells for each in cell.calls if each.call.name == self.name)
        for record in (each for each in records if not each.outcome.error_type):  # All that a resumed chat has.
            with suppress(ToolError, TypeError):  # An interceptor may have changed the call or its result.
                given = self.bind(record.call.args, record.call.kwargs)
                asked = given["question"], str(given.get("kind", "bool"))
                pairs = zip(texts_of(without_polars(given["column"])), record.outcome.value, strict=False)
                verdicts += [((asked, text), verdict) for text, verdict in pairs if text]
        missing, total = len({key for key, verdict in verdicts if is_missing(verdict)}), len(dict(verdicts))
        warning = f"The row model gave no answer for {missing:,} of {total:,} values, which count as missing."
        return [warning] if missing else []


def _verdict(agent: ParsedAgent[Any], asked: str | list[Message], run: Run) -> Flow[Any]:
    try:
        return (yield from agent.subflow(asked, run)).obj
    except AgentError as error:
        if error.for_calling_model(agent.name) is None:  # It is no fault of this one value.
            raise
        return None


def texts_of(column: Any) -> list[str | None]:
    """What the model is shown of each value, or None for a missing one."""
    if is_pandas_table(column, ndim=2):
        column = column.to_dict("records")
    elif not isinstance(column, list | tuple) and getattr(column, "ndim", 0) != 1:
        raise ToolError(
            f"judge was given one {type(column).__name__}. Give it the whole column, with no apply or loop."
        )
    texts = (
        None if is_missing(each) else each if isinstance(each, str) else json.dumps(jsonable(each), ensure_ascii=False)
        for each in column
    )
    return [text if text and text.strip() else None for text in texts]


def _type(kind: str | list[str]) -> Any:
    if isinstance(kind, list) and kind:
        return Literal[tuple(kind)]
    try:
        return type_named(str(kind))
    except ConfigurationError:
        raise ToolError(f'kind={kind!r} is not "bool", "int", "float", "str", "date" or a list of labels.') from None
