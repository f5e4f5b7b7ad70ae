"""A search through the steps that a model proposes."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, SupportsFloat, TypeVar, Unpack, get_args

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.language import language_of
from codeagent.agents.code.samples import require_no_side_effects
from codeagent.agents.code.workspace import Workspace, seed_of, with_sandbox
from codeagent.agents.dialogue import TextInput
from codeagent.agents.hooks import C, checked_hook
from codeagent.agents.options import AgentOptions, check_form
from codeagent.agents.outline import outline_of
from codeagent.agents.parsed import ask_typed
from codeagent.core.actions import Steps, call_function
from codeagent.core.effects import Delegate, Emit, Flow, Parallel, Within
from codeagent.core.errors import ConfigurationError, NoAnswer, ParseError, ReplyCutOff
from codeagent.core.events import Backtracked, ThoughtScored
from codeagent.core.hooks import call_hook
from codeagent.core.jsonable import is_array
from codeagent.core.limits import with_default_calls
from codeagent.core.messages import Message, with_text
from codeagent.core.model import Model
from codeagent.core.run import Run, RunContext, Sandboxes
from codeagent.core.settings import check_choice, checked_count
from codeagent.core.text import clip, paragraphs
from codeagent.sandbox import Runtime, default_runtime
from codeagent.teams.roles import tools_of
from codeagent.teams.thoughts import NotSolved, Thought, Tree
from codeagent.typed.output import OutputType, output_type

T = TypeVar("T")
Strategy = Literal["beam", "best_first", "dfs"]

RETRIES = 1
MOST_AT_ONCE = 8
LONGEST_OUTPUT = 2000
_SCORES = {"solved": 1.0, "likely": 0.7, "unsure": 0.4, "wrong": 0.0}
_PROPOSE = (
    "Propose up to {count} different candidates for the next step. They are alternatives, not a sequence: each must "
    "follow directly from the steps so far. A step that solves the problem states the answer."
)
# It offers no way to decline, which a small model would take whenever the steps so far do not hold the answer.
_FORM = 'Reply with JSON only: {{"answer": VALUE}}. VALUE has this type:\n{description}'
_WITH_CODE = " Give each its text, and the code that carries it out and prints the outcome."
_RATE = (
    "Check the last step in one sentence. Then rate it: solved if it states a correct final answer, likely if it is "
    "right and leads towards one, unsure if you cannot tell, and wrong if it has a mistake or is a dead end."
)
_CODE = "A step's {language} code is run with the variables of the steps before it. Print what you need to see."


@dataclass(frozen=True)
class CodeStep:
    text: str
    code: str


@dataclass(frozen=True)
class Rating:
    check: str
    rating: Literal["solved", "likely", "unsure", "wrong"]


class TreeOfThought(BaseAgent[TextInput, Tree, C]):
    """`score(thought)` gives a number from 0 to 1, or raises `ValueError` to prune it. By default the model scores.

    A thought below `prune_below` is dropped, and one that reaches `stop_at` is the solution. With `stop_at=None` the
    best thought is. With `symbols` or a `runtime`, each thought has code, which runs in a fork of its parent's sandbox.
    """

    needs_model = True

    def __init__(
        self,
        model: Model | str | None = None,
        *,
        strategy: Strategy = "beam",
        branch_factor: int = 3,
        beam_width: int = 2,
        max_depth: int = 5,
        max_nodes: int = 50,
        prune_below: float = 0.1,
        stop_at: float | None = 1.0,
        backtrack: bool = True,
        score: Callable[[Thought], float | Awaitable[float]] | None = None,
        symbols: Mapping[str, Any] | None = None,
        runtime: Runtime | None = None,
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        check_choice("strategy", strategy, get_args(Strategy))
        self.max_nodes = checked_count("max_nodes", max_nodes, least=1)
        options["limits"] = with_default_calls(options.get("limits"), (1 + RETRIES) * (2 * max_nodes + 1))
        super().__init__(model, **options)
        self.strategy = strategy
        self.branch_factor = checked_count("branch_factor", branch_factor, least=1)
        self.beam_width = checked_count("beam_width", beam_width, least=1)
        self.max_depth = checked_count("max_depth", max_depth, least=1)
        self.prune_below = _checked_score("prune_below=", prune_below)
        self.stop_at = None if stop_at is None else _checked_score("stop_at=", stop_at)
        self.backtrack = backtrack
        self.score = checked_hook("score", score, "thought")
        check_form("symbols", symbols)
        if not isinstance(runtime, Runtime | None):
            raise ConfigurationError(f"runtime={runtime!r} is not a runtime. Give one as in runtime=DockerRuntime().")
        self.runs_code = symbols is not None or runtime is not None
        self.symbols, self.runtime = dict(symbols or {}), runtime
        self.proposal: OutputType[list[Any]] = output_type(list[CodeStep] if self.runs_code else list[str])
        self.rating: OutputType[Rating] = output_type(Rating)
        require_no_side_effects(tools_of(self), "A thought that is thrown away")

    @property
    def opens_slowly(self) -> bool:  # type: ignore[override]
        return self.runs_code

    def deciding_settings(self) -> dict[str, Any]:
        return super().deciding_settings() | {"score": outline_of(self.score)}

    def complete_run(self, run: Run) -> Run:
        if self.runs_code:
            run = with_sandbox(run, self.runtime or default_runtime(), run.symbols)
        require_no_side_effects(run.tools, "A thought that is thrown away")
        return run

    def instructions(self, run: Run) -> str:
        if not run.runtime:
            return self.prompt
        symbols = self.describer.describe_symbols(run.symbols, private=False)
        loaded = (
            "\n".join(["These variables are already loaded:", *map(language_of(run).described, symbols)])
            if symbols
            else ""
        )
        return paragraphs(self.prompt, language_of(run).worded(_CODE), run.runtime.advice, loaded)

    def plain_value(self, result: Tree) -> str:
        return result.answer

    def flow(self, input: TextInput, messages: list[Message], run: Run) -> Flow[Tree]:
        return _Search(self, messages, run).solve()


class _Search:
    def __init__(self, agent: TreeOfThought[Any], opening: list[Message], run: Run) -> None:
        self.agent, self.opening, self.run = agent, opening, run
        self.thoughts = [Thought(opening[-1].text)]
        self.workspaces = {self.thoughts[0]: Workspace(seed_of(run), run.session.journal_format)}

    def solve(self) -> Flow[Tree]:
        agent, frontier, newest = self.agent, list(self.thoughts), list(self.thoughts)
        while frontier and (room := agent.max_nodes + 1 - len(self.thoughts)):
            parents = self._next_of(frontier)[: math.ceil(room / agent.branch_factor)]
            if parents[0] not in newest:
                yield Emit(Backtracked(tuple(each.number for each in parents)))
            proposals = yield from Parallel([self._propose(each) for each in parents], limit=MOST_AT_ONCE)
            newest = [thought for each in proposals for thought in each][:room]
            for number, thought in enumerate(newest, len(self.thoughts)):
                thought.number = number
            self.thoughts += newest
            yield from Parallel([self._judge(each) for each in newest], limit=MOST_AT_ONCE)
            if any(each.status == "solved" for each in newest):
                break
            candidates = frontier + newest if agent.backtrack else newest
            frontier = [each for each in candidates if each.status == "open" and each.depth < agent.max_depth]
        best = max(self.thoughts, key=lambda each: (each.status != "pruned" and each.depth > 0, each.score, each.depth))
        tree = Tree(tuple(self.thoughts), best)
        if best.status == "solved" or (agent.stop_at is None and best.depth and best.status != "pruned"):
            return tree
        ended = f"each way was pruned or reached max_depth={agent.max_depth}"
        is_full = len(self.thoughts) > agent.max_nodes
        raise NotSolved(tree, f"the search reached max_nodes={agent.max_nodes}" if is_full else ended)

    def _next_of(self, frontier: list[Thought]) -> list[Thought]:
        """Depth-first search is a beam of one. Where a level dies out, what is left of the one above is the deepest."""
        if self.agent.strategy == "best_first":
            return [max(frontier, key=lambda each: (each.score, each.depth))]
        depth = max(each.depth for each in frontier)
        deepest = sorted((each for each in frontier if each.depth == depth), key=lambda each: -each.score)
        return deepest[: self.agent.beam_width if self.agent.strategy == "beam" else 1]

    def _propose(self, parent: Thought) -> Flow[list[Thought]]:
        parent.status, count = "expanded", self.agent.branch_factor
        question = _PROPOSE.format(count=count) + (_WITH_CODE if self.agent.runs_code else "")
        proposed = yield from self._ask(parent, question, self.agent.proposal)
        steps = dict.fromkeys(each if isinstance(each, CodeStep) else CodeStep(each, "") for each in proposed or ())
        kept = [each for each in steps if (each.text + each.code).strip()][:count]
        return [Thought(parent.problem, 0, parent, parent.depth + 1, each.text, each.code) for each in kept]

    def _judge(self, thought: Thought) -> Flow[None]:
        agent = self.agent
        assert thought.parent
        workspace = self.workspaces[thought] = self.workspaces[thought.parent].branch()
        if thought.code:
            run = self._run_for(thought)
            yield from Within(run, _run_code(thought, workspace, run))
        if not thought.error:
            thought.score = yield from self._score(thought)
        if thought.error or thought.score < agent.prune_below:
            thought.status = "pruned"
        elif agent.stop_at is not None and thought.score >= agent.stop_at:
            thought.status = "solved"
        # Only the snapshot is kept, and only if later thoughts may start from it.
        has_future = thought.status == "open" and thought.depth < agent.max_depth
        workspace.merge([], (workspace if has_future else self.workspaces[thought.parent]).branch())
        yield from workspace.close_unused()
        yield Emit(ThoughtScored(thought.number, thought.parent.number, thought.text, thought.score, thought.status))

    def _score(self, thought: Thought) -> Flow[float]:
        if (score := self.agent.score) is None:
            rated = yield from self._ask(thought, _RATE, self.agent.rating)
            return _SCORES[rated.rating] if rated else 0.0

        def judge(context: RunContext[Any], seconds: float | None) -> Steps[str]:
            try:
                given = yield from call_function(partial(score, thought), seconds)
            except ValueError as error:
                return f"0 {clip(str(error), LONGEST_OUTPUT) or 'It was refused.'}"
            return repr(_checked_score("The score ", given))

        number, _, thought.error = ((yield from call_hook(self.run, "score", judge)) or "0").partition(" ")
        return float(number)

    def _ask(self, thought: Thought, question: str, output: OutputType[T]) -> Flow[T | None]:
        """A model that has no usable reply ends this way through the tree, and not the search."""
        prompt = paragraphs(*(each.text for each in self.opening if each.role == "system"))
        system = Message.system(
            paragraphs(prompt, _FORM.format(description=self.agent.describer.describe_type(output)))
        )
        steps = "\n".join(_in_words(each, self.run) for each in thought.path) or "None yet."
        asked = with_text(self.opening, "The problem:\n", f"\n\nThe steps so far:\n{steps}\n\n{question}")
        messages = [system, *(each for each in asked if each.role != "system")]
        # Replies that come side by side would be mixed in a stream. Where there is code, the tools are for that.
        session, tools = replace(self.run.session, streaming=False), {} if self.run.runtime else self.run.tools
        log = self.run.log.part()
        run = self._run_for(thought).child(session=session, tools=tools, log=log, sandboxes=Sandboxes())
        try:
            return (yield from Delegate(run, ask_typed(run, output, messages, retries=RETRIES))).obj
        except (ParseError, NoAnswer, ReplyCutOff) as error:
            thought.error = error.message
            return None
        finally:
            self.run.log.add(log)

    def _run_for(self, thought: Thought) -> Run:
        return self.run.child(agent=f"{self.run.agent}, thought {thought.number}", depth=self.run.depth + 1)


def _run_code(thought: Thought, workspace: Workspace, run: Run) -> Flow[None]:
    code = language_of(run).completed(thought.code, workspace.names.union(run.symbols), None)
    execution = yield from workspace.try_code(run, code + language_of(run).look, preview=True, variable=None)
    thought.output = clip(execution.stdout + execution.preview, LONGEST_OUTPUT).rstrip()
    if execution.error:
        thought.error = f"{execution.error.type}: {execution.error.message}"
    else:
        workspace.keep()
        yield from workspace.checkpoint()


def _in_words(thought: Thought, run: Run) -> str:
    ran = f"\n{language_of(run).fenced(thought.code)}\nIt printed: {thought.output or 'nothing'}"
    return f"{thought.depth}. {thought.text}{ran if thought.code else ''}"


def _checked_score(label: str, score: object) -> float:
    if not (isinstance(score, SupportsFloat) and not is_array(score) and 0 <= float(score) <= 1):
        raise ConfigurationError(f"{label}{clip(repr(score), 100)} is not a number from 0 to 1.")
    return float(score)
