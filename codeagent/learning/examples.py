"""Where a tuning's examples come from: labelled cases, runs that scored well, and stored runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.options import RunOptions
from codeagent.agents.tuning import NoExamples, wording
from codeagent.core import sync_driver
from codeagent.core.errors import AgentError, ConfigurationError, LimitExceeded
from codeagent.core.jsonable import jsonable_for_a_model
from codeagent.core.model import Model
from codeagent.core.settings import checked_number
from codeagent.learning.cases import Case, output_of
from codeagent.learning.evaluation import Agent, Scorer, as_agent
from codeagent.learning.metrics import Judge
from codeagent.learning.scores import MOST_KEPT, Score, Verdict, kept

MOST_TAUGHT = 200  # Cases that are run to get examples.


class ExampleFinder:
    """`take` checks and collects what is free, so that a mistake shows early. `examples` pays for the rest."""

    def __init__(self, agent: Agent, teacher: Agent | Model | str | None, least_score: float, scorer: Scorer) -> None:
        self.agent, self.least_score, self.scorer = agent, least_score, scorer
        if isinstance(teacher, Model | str):
            self.teacher = agent.with_model(teacher)
        else:
            self.teacher = as_agent(teacher, {})[0] if teacher else agent
        if agent.private and not self.teacher.private:
            raise ConfigurationError(f"{agent.name} is private, and its teacher could put data into the examples.")
        self.writes_code = isinstance(agent, CodeAgent)
        self._check_privacy(self.teacher.private)
        # To a metric of the user's, an expected text may be only a keyword or a pattern.
        expects_answers = scorer.metric is None or isinstance(scorer.metric, Judge) or output_of(agent)
        self.uses_labels = expects_answers and teacher is None and not self.writes_code
        self._run = agent.new_run(cast("RunOptions", scorer.options))
        self._found: dict[str, tuple[Any, Any]] = {}
        self._unlabelled: list[Case] = []
        self._left_out = 0

    def take(self, cases: Sequence[Case], runs: Mapping[str, float]) -> None:
        if not isinstance(runs, Mapping):
            raise ConfigurationError("runs= takes the score of each stored run by its id, as in {run_id: 1.0}.")
        if runs and self.agent.private:
            raise ConfigurationError(f"{self.agent.name} is private, and a stored run may have seen data. Drop runs=.")
        if not (usable := [case for case in cases if self._is_data(case.question)]):
            raise ConfigurationError('An example holds no image or file, so use the method "instructions".')
        self._left_out = len(cases) - len(usable)
        self._fits("")  # Raises if the agent takes none.
        for case in usable:
            is_labelled = self.uses_labels and (case.expect is not None or self.scorer.metric is None)
            if not (is_labelled and self._add(case.question, case.expect)):
                self._unlabelled.append(case)
        known = {wording(case.question) for case in cases}  # A case's own label or score outranks a stored run.
        for run_id, score in runs.items():
            if checked_number(f"runs[{run_id!r}]", score, most=1) >= self.least_score:
                example = self._stored(run_id)
                self._left_out += not (example and wording(example[0]) not in known and self._add(*example))

    def examples(self, scorer: Scorer, notes: list[str]) -> list[tuple[Any, Any]]:
        def keep(case: Case, score: Score | AgentError) -> None:
            if isinstance(score, Score) and score.verdict is not Verdict.FAILED and score.value >= self.least_score:
                self._check_privacy(score.private)
                self._left_out += not self._add(case.question, score.written if self.writes_code else score.answer)

        try:
            if cases := self._unlabelled[:MOST_TAUGHT]:
                board = replace(scorer, on_case=keep).board(self.teacher, cases, "Runs for examples")
                notes.append(f"Runs that were made to get examples: {board}.")
                notes += [f"The first that has no score: {error.message}" for _, error in board.unscored[:1]]
        except LimitExceeded as error:
            notes.append(f"The search for examples ended early. {error.message}")
        if self._left_out:
            notes.append(f"{self._left_out} cases or runs could not serve as examples.")
        return [self._found[key] for key in sorted(self._found)]  # Whatever order the runs ended in.

    def _stored(self, run_id: str) -> tuple[Any, Any] | None:
        """Nothing for a run that failed, or whose input may have meant something only after earlier turns."""
        if self.teacher.store is None:
            raise ConfigurationError(f"runs= names stored runs, but {self.teacher.name} has no store=.")
        stored = self.teacher.store.run_rows.get(run_id, self._run.session.scope)
        input, window = stored.opening.get("input"), stored.opening.get("window")
        if (
            stored.record.status != "succeeded"
            or input is None
            or (window and window["last"])
            or not self._is_data(input)
        ):
            return None
        run = self.teacher.new_run(cast("RunOptions", {**self.scorer.options, "run_id": run_id}))
        # Unlike a replay, this reads the journal even if the prompt has changed since.
        result = sync_driver.finish(self.teacher._journalled(run).resume(), run.session.cancel)
        self._check_privacy(bool(run.session.private_agents))
        return input, getattr(result, "written", "") if self.writes_code else self.teacher.plain_value(result)

    def _check_privacy(self, is_private: bool) -> None:
        """Of a private run, only the code that a private model wrote is sure to hold no data."""
        if is_private and not (self.writes_code and self.teacher.private):
            raise ConfigurationError(f"{self.teacher.name} is private, so its answers cannot serve as examples.")

    def _add(self, input: Any, output: Any) -> bool:
        data = kept(output)
        is_whole = not isinstance(data, str) or 0 < len(data) <= MOST_KEPT
        if fits := is_whole and self._fits(data):
            self._found[wording(input)] = min(self._found.get(wording(input), (input, data)), (input, data), key=repr)
        return fits

    def _fits(self, output: Any) -> bool:
        try:
            return bool(self.agent.example_reply(output, self._run))
        except NoExamples:
            raise
        except AgentError:
            return False

    def _is_data(self, input: Any) -> bool:
        """Whether its JSON form gives the model the same messages."""
        try:
            data = jsonable_for_a_model(input)
            return self.agent.input_messages(data, self._run) == self.agent.input_messages(input, self._run)
        except (AgentError, TypeError, ValueError, AttributeError):
            return False
