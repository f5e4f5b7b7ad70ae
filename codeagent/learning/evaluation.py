"""Running an agent on the cases that have no score yet. Without an agent, they are asked as `codeagent ask` would."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.agents.hooks import checked_hook
from codeagent.agents.options import ResumeOptions, reject_unknown
from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.batch import FATAL_TO_ALL, Batch, Job, failed_response
from codeagent.core.actions import Io, Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, LimitExceeded, ModelError
from codeagent.core.limits import Budget, Limits
from codeagent.core.model import Model
from codeagent.core.response import Response
from codeagent.core.settings import checked_count
from codeagent.learning.cases import Case, Cases, cases_for, read_cases
from codeagent.learning.metrics import Judge, Metric, compared, measured
from codeagent.learning.results import ResultsFile, agent_keys, keys_of
from codeagent.learning.scores import Grade, Score, Scoreboard
from codeagent.models import get_model
from codeagent.typed.type_names import type_named

_MISHAPS = {ErrorCode.AGENT_TIMEOUT, ErrorCode.INVALID_INPUT, ErrorCode.STORE_UNAVAILABLE, ErrorCode.UNEXPECTED_ERROR}
_MODELS_OWN = {ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED, ErrorCode.LLM_CONTENT_FILTERED}

Outcome = Score | AgentError
Agent = BaseAgent[Any, Any]


def evaluate(
    cases: Cases,
    model: Model | str | None = None,
    *,
    agent: object = None,
    metric: Metric | None = None,
    tables: str | Path | None = None,
    results: str | Path | None = None,
    concurrency: int = 4,
    progress: bool | None = False,
    on_case: Callable[[Case, Outcome], object] = lambda *_: None,
    **settings: Any,
) -> Scoreboard:
    """Score an `agent`, a workflow or a proxy's method on a file of cases, or on pairs of input and expected value.

    `metric(answer, expected)` or a `Judge` takes the place of comparing the two. Scores are kept in `results` as they
    come, and reused from there. `on_case` is called as each case ends. The `settings` are those of each run, such as
    `context`. Without an agent, `model` answers questions about tables, and they are those of `Analyst`.
    """
    scorer = Scorer(metric, results, concurrency, progress, on_case)
    if agent is not None:
        if model is not None or tables is not None:
            raise ConfigurationError("An agent has its own model and data, so give no model or tables with it.")
        runnable, options = as_agent(agent, settings)
        return replace(scorer, options=options).board(runnable, cases_for(runnable, cases, metric), runnable.name)
    if not isinstance(cases, str | Path) or not isinstance(model, Model | str | None):
        raise ConfigurationError("Say what to score, as in evaluate(cases, agent=agent).")
    scorer.check_privacy(settings.get("private", False))
    listed, model = read_cases(cases, tables), get_model(model)
    keys = keys_of(listed, model, settings, metric) if results else None
    return scorer.board_of(listed, keys, _analysts(model, settings), model.id)


def as_agent(given: object, options: Mapping[str, Any]) -> tuple[Agent, dict[str, Any]]:
    """The agent, and the options of its runs. A proxy's method brings the context and scope of its object."""
    reject_unknown(options, ResumeOptions, "The run of a case")
    if isinstance(given, ProxyAgent) and len(methods := given.method_agents()) == 1:
        [given] = methods.values()
    agent = getattr(given, "method_agent", given)
    if not isinstance(agent, BaseAgent):
        raise ConfigurationError(
            f"A {type(given).__name__} cannot be scored. Give an agent, a workflow, or a method of proxy.create()."
        )
    if getattr(agent, "state", None):
        raise ConfigurationError(f"{agent.name} is stateful, so each case would change the answers to the others.")
    return agent, {**getattr(given, "run_options", {}), **options}


class _OnlyGivenLimits(Limits):
    def cap(self, name: str) -> float:
        return math.inf if getattr(self, name) is None else super().cap(name)


class SharedBudget(Budget):
    """The spend of many runs together."""

    _raised: LimitExceeded | None = None

    def __init__(self, limits: Limits | None, whole: SharedBudget | None = None) -> None:
        if not isinstance(limits, Limits | None):
            raise ConfigurationError(f"budget={limits!r} has no unit. Give it as in Limits(model_calls=500).")
        super().__init__(_OnlyGivenLimits(**asdict(limits or Limits())), whole)
        self.whole = whole

    def raise_if_used_up(self) -> None:
        """A run that it has stopped is no failure of the agent's, and must get no score."""
        if raised := self._raised or (self.whole and self.whole._raised):
            raise LimitExceeded(raised.message)

    def half_of_the_rest(self) -> SharedBudget:
        left = {name: self.calls_left(name) for name in ("model_calls", "tool_calls")}
        left["seconds"] = self.seconds_left()
        left["tokens"] = self.limits.cap("tokens") - self.usage.total_tokens
        left["dollars"] = self.limits.cap("dollars") - (self.usage.cost or 0)
        halves: Any = {name: max(0, left[name] / 2) for name, cap in asdict(self.limits).items() if cap is not None}
        return SharedBudget(Limits(**halves), self)

    def _exceeded(self, name: str) -> LimitExceeded:
        whole = self.whole or self
        spent = "The search has used its share of the budget" if self.whole else "The budget is used up"
        self._raised = LimitExceeded(f"{spent} ({name}={whole.limits.cap(name):,}). To go on, give a larger one.")
        return self._raised


@dataclass(frozen=True)
class Scorer:
    """`options` are those of each run. When the `budget` runs out, its error is raised."""

    metric: Metric | None
    results: str | Path | None
    concurrency: int
    progress: bool | None
    on_case: Callable[[Case, Outcome], object] = lambda *_: None
    options: Mapping[str, Any] = field(default_factory=dict)
    budget: SharedBudget | None = None

    def __post_init__(self) -> None:
        checked_count("concurrency", self.concurrency, least=1)
        if not isinstance(self.metric, Judge):
            checked_hook("metric", self.metric, "answer", "expected")

    def check_privacy(self, is_private: bool) -> None:
        if is_private and isinstance(self.metric, Judge):
            raise ConfigurationError("The agent is private, and a judge would read its answers. Give a function.")

    def board(self, agent: Agent, cases: Sequence[Case], title: str) -> Scoreboard:
        self.check_privacy(agent.private)
        keys = agent_keys(cases, agent, self.options, self.metric) if self.results else None
        return self.board_of(cases, keys, lambda _: agent, title)

    def board_of(
        self, cases: Sequence[Case], keys: Iterable[str] | None, agent_for: Callable[[Case], Agent], title: str
    ) -> Scoreboard:
        file = ResultsFile(self.results) if self.results else None
        by_key = dict(zip(keys or map(str, range(len(cases))), cases, strict=True))
        earlier = file.read() if file else {}
        outcomes: dict[str, Outcome] = {
            key: replace(earlier[key], id=case.id) for key, case in by_key.items() if key in earlier
        }
        for key, outcome in outcomes.items():
            self.on_case(by_key[key], outcome)
        reused = len(outcomes)
        # Cases on one table go together, so that it is read once.
        waiting = sorted(
            (key for key in by_key if key not in outcomes), key=lambda key: (by_key[key].tables, by_key[key].type)
        )

        def steps(key: str, run_id: str, cancel: CancelSignal) -> Steps[Response[Score]]:
            agent = yield from Io(partial(agent_for, by_key[key]))
            score = yield from self._score(by_key[key], agent, cancel)
            if file:
                yield from Io(partial(file.add, key, score))
            return Response(score, run_id=run_id)

        progress = self.progress if waiting else False
        batch = Batch(
            Job(steps), waiting, self.concurrency, in_order=False, run_id_of=str, title=title, progress=progress
        )
        with closing(batch.responses()) as ended:
            for response in ended:
                key, error = response.run_id, response.error
                if error and error.code in FATAL_TO_ALL:
                    raise error
                if error and self.budget:
                    self.budget.raise_if_used_up()
                outcomes[key] = error or response.unwrap()
                self.on_case(by_key[key], outcomes[key])
        in_order = [(case, outcomes[key]) for key, case in by_key.items()]
        return Scoreboard(
            tuple(outcome for _, outcome in in_order if isinstance(outcome, Score)),
            reused,
            tuple((case, outcome) for case, outcome in in_order if isinstance(outcome, AgentError)),
            tuple((case, outcome if isinstance(outcome, Score) else None) for case, outcome in in_order),
        )

    def _score(self, case: Case, agent: Agent, cancel: CancelSignal) -> Steps[Score]:
        """A fault that is not the agent's, such as a judge's, is raised, and the case then has no score."""
        response, is_private = yield from self._run(agent, case.question, self.options, cancel)
        error, result, grade = response.error, response.content, Grade(0.0)
        if error and (error.code in FATAL_TO_ALL or not _is_the_models_fault(error)):
            raise error
        if not error:
            self.check_privacy(is_private)  # Only a run shows that a workflow or a team has a private agent within it.
            answer, usage = agent.plain_value(result), response.usage
            if isinstance(self.metric, Judge):
                judged, _ = yield from self._run(self.metric.agent, self.metric.question(case, answer), {}, cancel)
                grade, usage = self.metric.grade(judged), usage + judged.usage
            else:
                grade = (yield from measured(self.metric, case, answer)) if self.metric else compared(case, answer)
            response = replace(response, content=answer, usage=usage)
        result = error.result if isinstance(error, CodeFailed) else result
        code, written = (result.code, result.written) if isinstance(result, CodeResult) else ("", "")
        return replace(Score.of(case, response, code, grade), written=written, private=is_private)

    def _run(self, agent: Agent, input: Any, options: Any, cancel: CancelSignal) -> Steps[tuple[Response[Any], bool]]:
        """The response, and whether a private agent took part."""
        run = agent.new_run(options, cancel=cancel)
        # Like a fork, it only tries something out: no memory may learn one case's answer and tell it to the next.
        run = run.child(session=replace(run.session, is_fork=True), budget=Budget(run.budget.limits, self.budget))
        try:
            response = yield from agent.steps(input, run)
        except Exception as error:
            response = failed_response(error, "", run.session.run_id)
        if self.budget:  # Even after a success: the agent may have caught the refusal, and answered worse.
            self.budget.raise_if_used_up()
        return response, bool(run.session.private_agents)


def _analysts(model: Model, settings: Mapping[str, Any]) -> Callable[[Case], Agent]:
    """A function that gives a case's analyst. Cases with the same tables and type share one, even across threads."""
    from codeagent.analysis.analyst import Analyst
    from codeagent.data import ReadWarning

    reading = threading.Lock()

    @lru_cache(maxsize=4)
    def new_analyst(tables: tuple[Path, ...], kind: str) -> Agent:
        analyst = Analyst(*tables, model=model, output_type=type_named(kind), **settings)
        for note in analyst.inputs.notes:
            warnings.warn(note, ReadWarning, stacklevel=1)
        return analyst

    def analyst_for(case: Case) -> Agent:
        with reading:
            return new_analyst(case.tables, case.type)

    return analyst_for


def _is_the_models_fault(error: AgentError) -> bool:
    return error.code in _MODELS_OWN if isinstance(error, ModelError) else error.code not in _MISHAPS
