"""One agent's part in a team's run, and what the others are told of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.result import CodeResult
from codeagent.agents.delegation import LONGEST_DESCRIPTION, AgentTool, Transfer, Transferred
from codeagent.core.effects import Delegate, Flow
from codeagent.core.execution import HostCall
from codeagent.core.history import History, SideEffect, Turn
from codeagent.core.messages import Message
from codeagent.core.response import ToolUse
from codeagent.core.run import Run, RunTool
from codeagent.core.text import clip, paragraphs
from codeagent.sandbox.symbols import symbol_kind
from codeagent.teams.roles import Role
from codeagent.teams.thoughts import Tree
from codeagent.teams.values import answers_in
from codeagent.tools.calls import by_name
from codeagent.tools.names import identifier
from codeagent.tools.tool import result_text

LONGEST_RESULT_PASSED_ON = 2000


@dataclass(frozen=True)
class Member:
    """`name` is distinct within the team. With no `role`, the agent may do all that it does alone."""

    name: str
    agent: BaseAgent[Any, Any]
    role: Role | None

    @property
    def can_finish(self) -> bool:
        return self.role is None or self.role.can_finish

    def run_in(self, team: Run, tools: Sequence[RunTool] = (), advice: str = "") -> Run:
        """A run with the team's history, symbols and prompt, and with further `tools`."""
        symbols = team.symbols
        if self.role and not self.role.can_use_tools:
            symbols = {name: value for name, value in symbols.items() if symbol_kind(value) in ("data", "path")}
        run = self.agent.new_run({"symbols": symbols}, parent=team)
        return run.child(
            agent=self.name,
            history=team.history,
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
        own = self._member.run_in(self._team)
        return (yield from Delegate(own, self._member.agent.whole_flow(task, own)))


def answer_in(result: Any) -> Any:
    """The answer in any member's result. That of untyped code may be what it printed."""
    return result.answer if isinstance(result, CodeResult | Tree) else answers_in(result)


def calls_made(run: Run, *, private: bool) -> str:
    """As text, since another model may refuse calls of tools that it lacks, and reasoning that is not its own."""
    uses = (use for use in run.log.tool_uses if not isinstance(run.tools.get(use.name), Transfer))
    made = (use for use in uses if use.outcome is None or use.outcome.may_have_taken_effect)
    return Turn((), effects=tuple(SideEffect(use.name, _in_words(use)) for use in made), private=private).effects_note


def _in_words(use: ToolUse) -> str:
    call = HostCall(use.name, use.args, use.kwargs)
    if use.outcome and isinstance(use.outcome.value, str):
        return f"{call} -> {clip(use.outcome.value, LONGEST_RESULT_PASSED_ON)}"
    return call.with_outcome(use.outcome)
