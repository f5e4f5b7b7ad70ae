"""One agent's part in a team's run, and what the others are told of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.attempts import CodeStatus
from codeagent.agents.code.result import CodeResult
from codeagent.agents.delegation import LONGEST_DESCRIPTION, AgentTool, Transfer, Transferred
from codeagent.core.actions import Steps
from codeagent.core.effects import CallTool, Delegate, Flow
from codeagent.core.errors import AgentError, ToolError
from codeagent.core.execution import HostCall
from codeagent.core.history import History, SideEffect, Turn
from codeagent.core.messages import Message
from codeagent.core.response import ToolUse
from codeagent.core.run import Perform, Run, RunTool, Step
from codeagent.core.text import clip, paragraphs
from codeagent.models.registry import NoModel
from codeagent.teams.roles import Role
from codeagent.teams.thoughts import Tree
from codeagent.teams.values import answers_in
from codeagent.tools.calls import by_name
from codeagent.tools.names import identifier
from codeagent.tools.tool import result_text

LONGEST_RESULT_PASSED_ON = 2000
WITHIN = " > "  # In a turn's speaker, between the name of a team and that of its member.


@dataclass(frozen=True)
class Member:
    """`name` is distinct within the team. With no `role`, the agent may do all that it does alone."""

    name: str
    agent: BaseAgent[Any, Any]
    role: Role | None

    @property
    def can_finish(self) -> bool:
        return self.role is None or self.role.can_finish

    @property
    def is_group(self) -> bool:
        """Whether it is made of other agents, as a team, a plan or a workflow is."""
        return isinstance(self.agent.model, NoModel)

    def spoke(self, turn: Turn) -> bool:
        return f"{turn.speaker}{WITHIN}".startswith(self.name + WITHIN)

    def _view_of(self, history: History) -> History:
        """A member that is a team is shown its own members as the speakers."""
        if not self.is_group:
            return history
        start = len(self.name + WITHIN)
        turns = (replace(turn, speaker=turn.speaker[start:] if self.spoke(turn) else "") for turn in history.turns)
        return replace(history, turns=tuple(turns))

    def run_in(self, team: Run, tools: Sequence[RunTool] = (), advice: str = "") -> Run:
        """A run with the team's history, symbols and prompt, and with further `tools`."""
        symbols = {name: each for name, each in team.symbols.items() if not self.role or self.role.allows(each)}
        run = self.agent.new_run({"symbols": symbols}, parent=team)
        return run.child(
            agent=self.name,
            history=self._view_of(team.history),
            tools=by_name([*run.tools.values(), *tools]),
            written_prompt=paragraphs(team.written_prompt, advice),
        )

    def flow(self, asked: list[Message], run: Run, team: Run) -> Flow[Any]:
        """The agent's result in its `run`, or the `Transferred` that ended its turn."""
        is_plain = asked == [Message.user(asked[0].text)]  # A workflow may take nothing but a string.

        def until_transfer() -> Flow[Any]:
            try:
                return (yield from self.agent.whole_flow(asked[0].text if is_plain else asked, run))
            except Transferred as transfer:
                return transfer

        try:
            return (yield from Delegate(run, until_transfer()))
        finally:
            team.log.add(run.log)

    def transfer(self) -> Transfer:
        described = f"Hand the conversation to {self.name}. {clip(self.agent.prompt, LONGEST_DESCRIPTION)}"
        return Transfer(self.name, described.strip())

    def words(self, result: Any) -> str:
        return result_text(answer_in(result), self.name)


class WorkerTool(AgentTool):
    """A worker is given only its task, and none of the conversation."""

    def __init__(self, member: Member, team: Run) -> None:
        super().__init__(member.agent, name=identifier(member.name))
        self._member, self._team = member, team.child(history=History())

    def delegate(self, task: Any, run: Run) -> Flow[Any]:
        calls = Calls(self._member, self._member.run_in(self._team))
        try:
            return (yield from Delegate(calls.run, self._member.agent.whole_flow(task, calls.run)))
        except AgentError as error:
            if (told := error.for_calling_model(self._member.name)) is None:
                raise
            # Unless it hears of them, the supervisor will have the same calls made again.
            raise ToolError(paragraphs(told, calls.in_words())) from error


def answer_in(result: Any) -> Any:
    """The answer in any member's result. That of untyped code may be what it printed."""
    if isinstance(result, Tree):
        return result.answer
    has_run = isinstance(result, CodeResult) and result.status is not CodeStatus.CODING
    return result.shared_answer if has_run else answers_in(result)


class Calls:
    """What a member calls in `run`, and the side effects of the agents and steps that it is made of."""

    def __init__(self, member: Member, run: Run) -> None:
        self.run = run.child(layers=(self._note, *run.layers))
        self._is_group = member.is_group
        self._is_by_model: dict[str, bool] = {}  # For the path of each call below the member.

    def _note(self, step: Step, perform: Perform) -> Steps[Any]:
        if isinstance(step.effect, CallTool) and (self._is_group or step.run.depth > self.run.depth):
            self._is_by_model[step.path] = step.effect.as_text
        return perform(step)

    def in_words(self, *, private: bool = False) -> str:
        """As text, since another model may refuse calls of tools that it lacks, and reasoning that is not its own."""
        run, logged = self.run, () if self._is_group else self.run.log.tool_uses
        own = [use for use in logged if not isinstance(run.tools.get(use.name), Transfer)]
        below = [use for use in run.session.side_effects if use.id in self._is_by_model]
        below.sort(key=lambda use: [int(part) for part in use.id.split("/")])  # They may have started in any order.
        # What a step or a sub-agent's code passed may be private, and no model has seen it.
        unseen = {use.id for use in below if not self._is_by_model[use.id]}
        effects = tuple(
            SideEffect(use.name, f"{use.name}(...)" if use.id in unseen else _in_words(use))
            for use in (*own, *below)
            if use.outcome is None or use.outcome.may_have_taken_effect
        )
        return Turn((), effects=effects, private=private).effects_note


def _in_words(use: ToolUse) -> str:
    call = HostCall(use.name, use.args, use.kwargs)
    if use.outcome and isinstance(use.outcome.value, str):
        return f"{call} -> {clip(use.outcome.value, LONGEST_RESULT_PASSED_ON)}"
    return call.with_outcome(use.outcome)
