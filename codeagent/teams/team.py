"""Several agents that answer as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, Unpack, get_args

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.samples import require_no_side_effects
from codeagent.agents.delegation import AgentTool, reads_text
from codeagent.agents.document_input import DocumentInput, DocumentInputAgent
from codeagent.agents.hooks import C
from codeagent.agents.options import AgentOptions
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.history import Turn
from codeagent.core.limits import with_default_calls
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.settings import check_choice, checked_count
from codeagent.core.text import paragraphs
from codeagent.models.registry import NoModel
from codeagent.teams import strategies
from codeagent.teams.member import Member, answer_in
from codeagent.teams.roles import Role, announce_activity, tools_of
from codeagent.teams.workflows import Orchestrator

Strategy = Literal["handoff", "supervisor", "review", "vote"]

_FLOWS = {
    "handoff": strategies.hand_off,
    "supervisor": strategies.supervise,
    "review": strategies.review,
    "vote": strategies.vote,
}
# The role that exactly one member has, by default the first, and the role of all the others.
_FIXED_ROLES = {"supervisor": (Role.SUPERVISOR, Role.WORKER), "review": (Role.WORKER, Role.REVIEWER)}
_REFUSED_ROLE = {"handoff": Role.REVIEWER, "vote": Role.WORKER}


class Team(DocumentInputAgent[Any, C]):
    """The result is that of the member who answered. The team's `prompt` follows each member's own.

    `roles` are by the members' names. `max_rounds` caps the handoffs in a turn, and the drafts in a review.
    """

    def __init__(
        self,
        members: Sequence[BaseAgent[Any, Any]],
        strategy: Strategy = "handoff",
        *,
        roles: Mapping[str, Role | str] | None = None,
        max_rounds: int = 5,
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        check_choice("strategy", strategy, get_args(Strategy))
        if not (isinstance(members, Sequence) and len(members) > 1 and all(isinstance(m, BaseAgent) for m in members)):
            raise ConfigurationError("A team takes a list of two or more agents, as in Team([triage, billing]).")
        for option in ("model", "tools", "temperature", "fallback_model"):
            if options.get(option) not in (None, [], ()):
                raise ConfigurationError(f"A team calls no model itself. Give {option}= to its members.")
        calls = sum(int(each.limits.cap("model_calls")) for each in members)
        options["limits"] = with_default_calls(options.get("limits"), calls)
        super().__init__(NoModel("A team has no model. Give one to each member."), **options)
        self.strategy = strategy
        self.max_rounds = checked_count("max_rounds", max_rounds, least=1)
        self.members = _with_roles(by_distinct_name(members), strategy, roles or {})
        self.private = any(each.private for each in members)
        for member in self.members:
            _check(member, strategy)
        if strategy != "vote" and len({each.transfer().name for each in self.members}) < len(members):
            names = ", ".join(each.name for each in self.members)
            raise ConfigurationError(f"Tools are named after {names}, so these must differ in ASCII letters or digits.")

    def with_model(self, model: Model | str) -> Self:
        return self.replace(members=[each.agent.with_model(model) for each in self.members])

    def models_by_role(self) -> dict[str, Model | None]:
        """A thread's history must fit every member's model. The first one summarises it."""
        models = (model for each in self.members for model in each.agent.models_by_role().values() if model)
        return {f"member {number}" if number else "main": model for number, model in enumerate(models)}

    def complete_run(self, run: Run) -> Run:
        return run if announce_activity in run.layers else run.child(layers=(announce_activity, *run.layers))

    def plain_value(self, result: Any) -> Any:
        return answer_in(result)

    def turn(self, asked: Turn, result: Any, run: Run) -> Turn:
        """Every member's model reads the thread, so it keeps no answer that may be a private member's."""
        turn = super().turn(asked, result, run)
        may_be_private = any(each.agent.private and (not turn.speaker or each.spoke(turn)) for each in self.members)
        return replace(turn, private=False).for_private_agent() if may_be_private else turn

    def flow(self, input: DocumentInput, messages: list[Message], run: Run) -> Flow[Any]:
        prompt = paragraphs(*(each.text for each in messages if each.role == "system"))
        asked = [each for each in messages if each.role != "system"][len(run.history.messages) :]
        if not asked:
            raise InputError("The input holds only a system message. Add what the team is asked.")
        return _FLOWS[self.strategy](self.members, asked, run.child(written_prompt=prompt), self.max_rounds)


def by_distinct_name(agents: Sequence[BaseAgent[Any, Any]]) -> dict[str, BaseAgent[Any, Any]]:
    """The second agent of a name is `name_2`, and so on."""
    named: dict[str, BaseAgent[Any, Any]] = {}
    for agent in agents:
        name, number = agent.name, 1
        while name in named:
            name = f"{agent.name}_{(number := number + 1)}"
        named[name] = agent
    return named


def _with_roles(
    agents: Mapping[str, BaseAgent[Any, Any]], strategy: str, given: Mapping[str, Role | str]
) -> tuple[Member, ...]:
    if not isinstance(given, Mapping):
        raise ConfigurationError('roles= takes a role by each member\'s name, as in roles={"clerk": "worker"}.')
    for name, role in given.items():
        if name not in agents:
            raise ConfigurationError(f"roles= names {name!r}, who is no member. The members: {', '.join(agents)}.")
        check_choice("role", role, tuple(Role))
    roles = {name: Role(role) for name, role in given.items()}
    if strategy in _FIXED_ROLES:
        single, rest = _FIXED_ROLES[strategy]
        if single not in roles.values():
            roles |= dict.fromkeys([name for name in agents if name not in roles][:1], single)
        roles = dict.fromkeys(agents, rest) | roles
        if Counter(roles.values()) != {single: 1, rest: len(agents) - 1}:
            raise ConfigurationError(f"The strategy {strategy} takes one {single}, and each other member is a {rest}.")
    elif (refused := _REFUSED_ROLE[strategy]) in roles.values():
        raise ConfigurationError(f"The strategy {strategy} has no place for a {refused}.")
    members = tuple(Member(name, agent, roles.get(name)) for name, agent in agents.items())
    if not any(each.can_finish for each in members):
        raise ConfigurationError("Every member is a worker, so none may give the answer. Give one another role.")
    return members


def _check(member: Member, strategy: str) -> None:
    agent, is_called = member.agent, strategy == "supervisor" and not member.can_finish
    if member.role:
        member.role.check(agent)
    if strategy == "supervisor" and member.can_finish and isinstance(agent, Team | Orchestrator):
        raise ConfigurationError(f"{member.name} has no model of its own to call workers with, so it cannot supervise.")
    if not (is_called or reads_text(agent)):
        raise ConfigurationError(
            f"{member.name} takes a typed input and no text, so it can only work for a supervisor."
        )
    if agent.private and (strategy in _FIXED_ROLES or not member.can_finish):
        raise ConfigurationError(
            f"{member.name} is private, but as a {member.role} it would show its data to another member's model. "
            "A private agent can vote, or answer after a handoff."
        )
    if strategy == "vote":
        own = {name: tool for name, tool in tools_of(agent).items() if not isinstance(tool, AgentTool)}
        require_no_side_effects(own, f"{member.name}, who may be outvoted,")
