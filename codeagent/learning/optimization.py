"""Searching for a better tuning on some cases, and testing it once on the others."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from codeagent.agents.chat import ChatAgent
from codeagent.agents.proxy.compiled import CompiledMethod
from codeagent.agents.tuning import Tuning, wording
from codeagent.core.errors import ConfigurationError, InputError, LimitExceeded
from codeagent.core.limits import Limits
from codeagent.core.messages import Text
from codeagent.core.model import Model
from codeagent.core.settings import check_choice, checked_count, checked_number
from codeagent.core.usage import Usage
from codeagent.identity import fingerprint
from codeagent.learning.cases import Case, Cases, cases_for
from codeagent.learning.evaluation import Agent, Scorer, SharedBudget, as_agent
from codeagent.learning.examples import ExampleFinder
from codeagent.learning.instructions import InstructionSearch
from codeagent.learning.metrics import Metric
from codeagent.learning.scores import Scoreboard
from codeagent.teams.workflows import Orchestrator

Method = Literal["examples", "instructions", "full"]

FEWEST_INPUTS = 6
MOST_HELD_OUT, MOST_VALIDATED = 200, 50


@dataclass(frozen=True)
class Optimized:
    """`agent` is the original unless the `candidate` that the search found did better on the held-out cases.

    `boards` has their scores on those cases, the original's first. `notes` say what was cut short or left out.
    """

    agent: Agent
    tuning: Tuning
    improved: bool
    candidate: Tuning
    boards: tuple[Scoreboard, ...]
    usage: Usage
    notes: tuple[str, ...] = ()

    @property
    def before(self) -> float:
        return self.boards[0].mean

    @property
    def after(self) -> float:
        return self.boards[self.improved].mean

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the file that an agent takes as `tuning=`. Without a gain, no other tuning is overwritten."""
        if not self.improved and Path(path).expanduser().exists() and Tuning.load(path) != self.tuning:
            raise ConfigurationError(f"Nothing was better, and {path} holds another tuning. Save only if `improved`.")
        return self.tuning.save(path)

    def __str__(self) -> str:
        kept = [] if self.improved else ["Nothing was better, so the agent stays as it is."]
        return "\n".join([_summary(self.boards), *self.notes, *kept])


def optimize(
    agent: object,
    cases: Cases,
    method: Method = "examples",
    *,
    metric: Metric | None = None,
    held_out: Cases | None = None,
    nearest: int = 4,
    teacher: Agent | Model | str | None = None,
    runs: Mapping[str, float] | None = None,
    least_score: float = 1.0,
    reflector: ChatAgent[Any] | Model | str | None = None,
    rounds: int = 10,
    budget: Limits | None = None,
    results: str | Path | None = None,
    concurrency: int = 4,
    progress: bool | None = None,
    **settings: Any,
) -> Optimized:
    """Give the agent examples, instructions or both, learned from the cases. Its own prompt is never changed.

    A third of the cases is held out, unless `held_out` gives others. `budget` caps the whole search, and with `results`
    it resumes. `metric` and the `settings` are as for `evaluate`.
    """
    check_choice("method", method, get_args(Method))
    original, options = as_agent(agent, settings)
    if isinstance(original, Orchestrator | CompiledMethod):
        raise ConfigurationError(f"{original.name} is code, with no prompt of its own. Optimise an agent that has one.")
    if method == "instructions" and (teacher or runs):
        raise ConfigurationError('teacher= and runs= give examples, so they need the method "examples" or "full".')
    if method == "examples" and reflector:
        raise ConfigurationError('reflector= writes instructions, so it needs the method "instructions" or "full".')
    checked_count("nearest", nearest, least=1)
    checked_count("rounds", rounds, least=1)
    checked_number("least_score", least_score, most=1)
    whole = SharedBudget(budget)
    testing = Scorer(metric, results, concurrency, progress, options=options, budget=whole)
    learned, tested = _split(original, cases, held_out, testing)
    finder = None if method == "instructions" else ExampleFinder(original, teacher, least_score, testing)
    search = None if method == "examples" else InstructionSearch(original, reflector, rounds)
    unseen = {wording(case.question) for case in tested}

    def without_held_out(tuning: Tuning) -> Tuning:
        return replace(tuning, examples=[pair for pair in tuning.examples if wording(pair[0]) not in unseen])

    present = _tuning_in_use(original, options.get("scope"))
    start = without_held_out(present)
    seeds = [start]
    if finder:
        finder.take(learned, runs or {})
    boards = [
        testing.board(original.with_tuning(present) if original.prompts else original, tested, "Held-out cases, before")
    ]
    if not boards[0].scores:
        raise boards[0].unscored[0][1]
    notes = []
    if boards[0].mean == 1:
        notes.append("The agent is right on all of them already. To learn more, give harder cases.")
    else:
        learning = replace(testing, budget=whole.half_of_the_rest())  # The other half is for testing what is found.
        if finder and (examples := finder.examples(learning, notes)):
            seeds.insert(0, without_held_out(replace(start, examples=examples, nearest=nearest)))
        if search:
            validated, shown = _divide(original, learned, options, 2, MOST_VALIDATED)
            seeds = [search.best(seeds, shown, validated, learning, notes)]
    candidate = seeds[0]
    if candidate != start:
        try:
            boards.append(testing.board(original.with_tuning(candidate), tested, "Held-out cases, after"))
        except LimitExceeded as error:
            notes.append(f"What the search found could not be tested. {error.message}")
    if unscored := sum(len(board.unscored) for board in boards):
        first = next(error for board in boards for _, error in board.unscored)
        notes.append(f"{unscored} of their runs have no score, and count as 0 but never as a gain: {first.message}")
    if improved := len(boards) == 2 and _gain(*boards) > 1e-9:
        candidate = replace(candidate, note=_summary(boards))
    best = (original.with_tuning(candidate), candidate) if improved else (original, present)
    return Optimized(*best, improved, candidate, tuple(boards), whole.usage, tuple(notes))


def _tuning_in_use(agent: Agent, scope: str | None) -> Tuning:
    versions: Any = agent.prompts and agent.prompts.in_force(scope)
    deployed = versions and versions[1][0]
    return Tuning.from_dict(deployed) if deployed else agent.tuning or Tuning()


def _gain(before: Scoreboard, after: Scoreboard) -> float:
    """Where an outage hit only the original, it is taken to have been right."""
    gaps = (
        (new.value if new else 0) - (old.value if old else float(new is not None))
        for (_, old), (_, new) in zip(before.by_case, after.by_case, strict=True)
    )
    return math.fsum(gaps)


def _summary(boards: Sequence[Scoreboard]) -> str:
    before, *after = boards
    change = f" before, {after[0].mean:.0%} after: {after[0].compare(before)}" if after else "."
    return f"On {before.total} held-out cases, {before.mean:.0%}{change}"


def _split(agent: Agent, cases: Cases, held_out: Cases | None, scorer: Scorer) -> tuple[list[Case], list[Case]]:
    """The cases to learn from, and those to test on. No input is among both."""
    learned = cases_for(agent, cases, scorer.metric)
    if held_out is None:
        tested, learned = _divide(agent, learned, scorer.options, 3, MOST_HELD_OUT)
    else:
        tested = cases_for(agent, held_out, scorer.metric)
        unseen = _by_input(agent, tested, scorer.options)
        groups = _by_input(agent, learned, scorer.options)
        learned = [case for key in groups if key not in unseen for case in groups[key]]
    if len(_by_input(agent, learned, scorer.options)) < FEWEST_INPUTS * 2 // 3:
        raise InputError(f"There are too few cases to learn from. Give {FEWEST_INPUTS} different inputs or more.")
    return learned, tested


def _divide(agent: Agent, cases: Sequence[Case], options: Any, one_in: int, most: int) -> tuple[list[Case], list[Case]]:
    """A sample and the rest. It goes by a hash of the input, so it hardly changes as cases are added or moved."""
    groups = [group for _, group in sorted(_by_input(agent, cases, options).items())]
    size = min(most, math.ceil(len(groups) / one_in))
    return [case for each in groups[:size] for case in each], [case for each in groups[size:] for case in each]


def _by_input(agent: Agent, cases: Sequence[Case], options: Any) -> dict[bytes, list[Case]]:
    """Inputs are the same if the model would get the same words, images and files."""
    run, groups = agent.new_run(options), defaultdict(list)
    for case in cases:
        try:
            parts = [part for message in agent.input_messages(case.question, run) for part in message.parts]
        except InputError as error:
            raise InputError(f"Case {case.id}: {error.message}") from None
        groups[fingerprint([wording(part.text) if isinstance(part, Text) else part for part in parts])].append(case)
    return groups
