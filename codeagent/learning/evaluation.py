"""Asking the cases that have no score yet, as `codeagent ask` would."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from codeagent.agents.code.result import CodeFailed
from codeagent.analysis.analyst import Analyst
from codeagent.batch import FATAL_TO_ALL, Batch, Job
from codeagent.core.actions import Io, Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ErrorCode, ModelError
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.run import new_id
from codeagent.core.settings import checked_count
from codeagent.data import ReadWarning
from codeagent.learning.cases import Case, read_cases
from codeagent.learning.results import ResultsFile, keys_of
from codeagent.learning.scores import Score, Scoreboard
from codeagent.models import get_model
from codeagent.typed.type_names import type_named

_MISHAPS = {ErrorCode.AGENT_TIMEOUT, ErrorCode.INVALID_INPUT, ErrorCode.STORE_UNAVAILABLE, ErrorCode.UNEXPECTED_ERROR}
_MODELS_OWN = {ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED, ErrorCode.LLM_CONTENT_FILTERED}

Outcome = Score | AgentError


def evaluate(
    cases: str | Path,
    model: Model | str | None = None,
    *,
    tables: str | Path | None = None,
    results: str | Path | None = None,
    concurrency: int = 4,
    on_case: Callable[[Case, Outcome], object] = lambda *_: None,
    **settings: Any,
) -> Scoreboard:
    """Score `model` on a file of cases. Scores are kept in `results` as they come, and reused from there.

    `on_case` is called as each case ends. The other `settings` are those of `Analyst`.
    """
    checked_count("concurrency", concurrency, least=1)
    listed, model = read_cases(cases, tables), get_model(model)
    file = None if results is None else ResultsFile(results)
    keys = keys_of(listed, model, settings) if file else map(str, range(len(listed)))
    by_key, earlier = dict(zip(keys, listed, strict=True)), file.read() if file else {}
    outcomes: dict[str, Outcome] = {key: replace(earlier[key], id=by_key[key].id) for key in by_key if key in earlier}
    for key, outcome in outcomes.items():
        on_case(by_key[key], outcome)
    reused = len(outcomes)
    # Cases on one table go together, so that it is read once.
    waiting = sorted(
        (key for key in by_key if key not in outcomes), key=lambda key: (by_key[key].tables, by_key[key].type)
    )
    analyst_for = _analysts(model, settings)

    def steps(key: str, run_id: str, cancel: CancelSignal) -> Steps[Response[Score]]:
        analyst = yield from Io(partial(analyst_for, by_key[key]))
        score = yield from _score(by_key[key], analyst, cancel)
        if file:
            yield from Io(partial(file.add, key, score))
        return Response(score, run_id=run_id)

    with closing(Batch(Job(steps), waiting, concurrency, in_order=False, run_id_of=str).responses()) as ended:
        for response in ended:
            key, error = response.run_id, response.error
            if error and error.code in FATAL_TO_ALL:
                raise error
            outcomes[key] = error or response.unwrap()
            on_case(by_key[key], outcomes[key])
    in_order = [(case, outcomes[key]) for key, case in by_key.items()]
    return Scoreboard(
        tuple(outcome for _, outcome in in_order if isinstance(outcome, Score)),
        reused,
        tuple((case, outcome) for case, outcome in in_order if isinstance(outcome, AgentError)),
    )


def _analysts(model: Model, settings: Mapping[str, Any]) -> Callable[[Case], Analyst[Any]]:
    """A function that gives a case's analyst. Cases with the same tables and type share one, even across threads."""
    reading = threading.Lock()

    @lru_cache(maxsize=4)
    def new_analyst(tables: tuple[Path, ...], kind: str) -> Analyst[Any]:
        analyst = Analyst(*tables, model=model, output_type=type_named(kind), **settings)
        for note in analyst.inputs.notes:
            warnings.warn(note, ReadWarning, stacklevel=1)
        return analyst

    def analyst_for(case: Case) -> Analyst[Any]:
        with reading:
            return new_analyst(case.tables, case.type)

    return analyst_for


def _score(case: Case, analyst: Analyst[Any], cancel: CancelSignal) -> Steps[Score]:
    """Ask the question. A fault that is not the model's is raised, and the case then has no score."""
    response = yield from analyst.batch_steps({}, case.question, new_id(), cancel)
    error = response.error
    if error and (error.code in FATAL_TO_ALL or not _is_the_models_fault(error)):
        raise error
    result = error.result if isinstance(error, CodeFailed) else response.content
    plain: Response[Any] = replace(response, content=response.content and response.content.value)
    return Score.of(case, plain, result.code if result else "")


def _is_the_models_fault(error: AgentError) -> bool:
    return error.code in _MODELS_OWN if isinstance(error, ModelError) else error.code not in _MISHAPS
