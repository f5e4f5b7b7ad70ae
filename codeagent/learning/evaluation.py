"""Asking the cases that have no score yet, as `codeagent ask` would."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from codeagent.agents.batch.workers import FATAL_TO_ALL, Job
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.analysis.analyst import Analyst
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, InputError, ModelError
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
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ConfigurationError(f"concurrency={concurrency!r} would run nothing; give a whole number, 1 or more.")
    listed, model = read_cases(cases, tables), get_model(model)
    file = None if results is None else ResultsFile(results)
    keys = keys_of(listed, model, settings) if file else map(str, range(len(listed)))
    by_key, earlier = dict(zip(keys, listed, strict=True)), file.read() if file else {}
    outcomes: dict[str, Outcome] = {key: replace(earlier[key], id=by_key[key].id) for key in by_key if key in earlier}
    for key, outcome in outcomes.items():
        on_case(by_key[key], outcome)
    reused, waiting = len(outcomes), {key: case for key, case in by_key.items() if key not in outcomes}
    with closing(_Examiner(model, settings, file).as_they_end(waiting, concurrency)) as ended:
        for key, outcome in ended:
            outcomes[key] = outcome
            on_case(by_key[key], outcome)
    in_order = [(case, outcomes[key]) for key, case in by_key.items()]
    return Scoreboard(
        tuple(outcome for _, outcome in in_order if isinstance(outcome, Score)),
        reused,
        tuple((case, outcome) for case, outcome in in_order if isinstance(outcome, AgentError)),
    )


class _Examiner:
    def __init__(self, model: Model, settings: Mapping[str, Any], file: ResultsFile | None) -> None:
        self._model = model
        self._settings = settings
        self._file = file
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._analyst = lru_cache(maxsize=4)(self._new_analyst)

    def as_they_end(self, cases: Mapping[str, Case], concurrency: int) -> Generator[tuple[str, Outcome], None, None]:
        """Cases on one table go together, so that it is read once. Closing the generator cancels what is running."""
        signals = {key: CancelSignal() for key in sorted(cases, key=lambda key: (cases[key].tables, cases[key].type))}
        pool = ThreadPoolExecutor(concurrency)
        try:
            futures = {pool.submit(self._examine, key, cases[key], cancel): key for key, cancel in signals.items()}
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for cancel in signals.values():
                cancel.set()
            pool.shutdown()

    def _examine(self, key: str, case: Case, cancel: CancelSignal) -> Outcome:
        try:
            with self._reading:
                analyst = self._analyst(case.tables, case.type)
        except InputError as unreadable:
            return unreadable
        response: Response[CodeResult[Any]] = Job(analyst, {}).run(case.question, new_id(), cancel)
        error = response.error
        if error and error.code in FATAL_TO_ALL:
            raise error
        if error and not _is_the_models_fault(error):
            return error
        result = error.result if isinstance(error, CodeFailed) else response.content
        plain = replace(response, content=response.content and response.content.value)
        score = Score.of(case, plain, result.code if result else "")
        if self._file:
            with self._writing:
                self._file.add(key, score)
        return score

    def _new_analyst(self, tables: tuple[Path, ...], kind: str) -> Analyst[Any]:
        analyst = Analyst(*tables, model=self._model, output_type=type_named(kind), **self._settings)
        for note in analyst.inputs.notes:
            warnings.warn(note, ReadWarning, stacklevel=1)
        return analyst


def _is_the_models_fault(error: AgentError) -> bool:
    return error.code in _MODELS_OWN if isinstance(error, ModelError) else error.code not in _MISHAPS
