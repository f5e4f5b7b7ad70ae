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
from codeagent.batch import FATAL_TO_ALL, Batch, Job, check_concurrency
from codeagent.core.actions import Io, Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ErrorCode, ModelError
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.run import new_id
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

    `on_case` hears of each case as it ends. The other `settings` are those of `Analyst`.
    """
    check_concurrency(concurrency)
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
    examiner = _Examiner(by_key, model, settings, file)
    with closing(Batch(Job(examiner.steps), waiting, concurrency, in_order=False, run_id_of=str).responses()) as ended:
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


class _Examiner:
    def __init__(
        self, cases: Mapping[str, Case], model: Model, settings: Mapping[str, Any], file: ResultsFile | None
    ) -> None:
        self._cases = cases
        self._model = model
        self._settings = settings
        self._file = file
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._analyst = lru_cache(maxsize=4)(self._new_analyst)

    def steps(self, key: str, run_id: str, cancel: CancelSignal) -> Steps[Response[Score]]:
        """The case's score. A fault that is not the model's is raised, and so is the case's failed response."""
        case = self._cases[key]
        analyst = yield from Io(partial(self._analyst_for, case))
        response = yield from analyst.batch_steps({}, case.question, new_id(), cancel)
        error = response.error
        if error and (error.code in FATAL_TO_ALL or not _is_the_models_fault(error)):
            raise error
        result = error.result if isinstance(error, CodeFailed) else response.content
        plain: Response[Any] = replace(response, content=response.content and response.content.value)
        score = Score.of(case, plain, result.code if result else "")
        yield from Io(partial(self._keep, key, score))
        return Response(score, run_id=run_id)

    def _keep(self, key: str, score: Score) -> None:
        if self._file:
            with self._writing:
                self._file.add(key, score)

    def _analyst_for(self, case: Case) -> Analyst[Any]:
        with self._reading:
            return self._analyst(case.tables, case.type)

    def _new_analyst(self, tables: tuple[Path, ...], kind: str) -> Analyst[Any]:
        analyst = Analyst(*tables, model=self._model, output_type=type_named(kind), **self._settings)
        for note in analyst.inputs.notes:
            warnings.warn(note, ReadWarning, stacklevel=1)
        return analyst


def _is_the_models_fault(error: AgentError) -> bool:
    return error.code in _MODELS_OWN if isinstance(error, ModelError) else error.code not in _MISHAPS
