"""What a member of a team may do, and the layers that watch it at work."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from codeagent.agents.base import BaseAgent
from codeagent.agents.delegation import AgentTool
from codeagent.core.actions import Steps
from codeagent.core.effects import AskApproval, CallModel, CallTool, Delegate, RunCode, Wait
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.core.events import Activity
from codeagent.core.run import Perform, RunTool, Step
from codeagent.sandbox.symbols import host_functions, symbol_kind


class Role(StrEnum):
    """To finish is to give the team's answer. To delegate is to call another agent as a tool."""

    WORKER = "worker"
    SUPERVISOR = "supervisor"
    AUTONOMOUS = "autonomous"
    REVIEWER = "reviewer"

    @property
    def can_finish(self) -> bool:
        return self is not Role.WORKER

    @property
    def can_delegate(self) -> bool:
        return self is Role.SUPERVISOR

    @property
    def can_use_tools(self) -> bool:
        return self in (Role.WORKER, Role.AUTONOMOUS)

    def allows(self, symbol: object) -> bool:
        if isinstance(symbol, AgentTool):
            return self.can_delegate
        return self.can_use_tools or symbol_kind(symbol) in ("data", "path")

    def check(self, agent: BaseAgent[Any, Any]) -> None:
        """A model can call only what its agent holds, so a role is kept if the agent holds nothing that it forbids."""
        for name, tool in tools_of(agent).items():
            is_agent = isinstance(tool, AgentTool)
            if not (self.can_delegate if is_agent else self.can_use_tools):
                raise self._refusal(agent, "delegate" if is_agent else "use tools", name)
        if agent.toolsets and not self.can_use_tools:
            raise self._refusal(agent, "use tools", f"an {type(agent.toolsets[0]).__name__}")

    def _refusal(self, agent: BaseAgent[Any, Any], action: str, held: str) -> ConfigurationError:
        return ConfigurationError(
            f"{agent.name} has the role {self}, which may not {action}, but it has {held}. "
            "Give that to another member, or choose another role or strategy."
        )


def tools_of(agent: BaseAgent[Any, Any]) -> dict[str, RunTool]:
    return {**host_functions(agent.symbols), **{tool.name: tool for tool in agent.tools}}


def announce_activity(step: Step, perform: Perform) -> Steps[Any]:
    """A layer. Sub-agents inherit it, so it covers every agent below a team."""
    match step.effect:
        case CallModel():
            yield from step.run.announce(Activity("thinking"))
        case CallTool() | RunCode():
            yield from step.run.announce(Activity("acting"))
        case AskApproval() | Wait():
            yield from step.run.announce(Activity("waiting"))
        case Delegate(run=other):
            yield from step.run.announce(Activity("waiting"))
            try:
                return (yield from perform(step))
            finally:
                yield from other.announce(Activity("done"))
    return (yield from perform(step))


def refuse_tools(step: Step, perform: Perform) -> Steps[Any]:
    """A layer for a reviewer that is made of other agents. A workflow's own steps are no model's choice."""
    if isinstance(step.effect, CallTool) and step.run.models:
        raise ToolError(f"{step.effect.name} was not called: a reviewer may not use tools.")
    return (yield from perform(step))


def refuse_side_effects(step: Step, perform: Perform) -> Steps[Any]:
    """A layer for attempts that may be outvoted. It covers the tools of servers and of sub-agents too."""
    if isinstance(step.effect, CallTool) and step.run.has_side_effects(step.effect.name):
        raise ToolError(f"{step.effect.name} was not called: it may have side effects, which a vote does not allow.")
    return (yield from perform(step))
