"""An agent as another agent's tool."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Unpack

from codeagent.agents.base import BaseAgent
from codeagent.core.effects import CallTool, Flow
from codeagent.core.errors import NoAnswer, ParseError, ReplyCutOff, ReplyRefused, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.run import Run
from codeagent.tools.tool import Tool, ToolOptions, result_text


class AgentTool(Tool[[str], Any]):
    """Within a run the agent is a child flow, so it shares the run's limits, journal and stream."""

    def __init__(self, agent: BaseAgent[Any, Any], **options: Unpack[ToolOptions]) -> None:
        options["name"] = options.get("name") or re.sub(r"\W+", "_", agent.name, flags=re.ASCII)
        options["description"] = options.get("description") or f"Hand a task to {agent.name}. {agent.prompt}".strip()
        super().__init__(partial(_answer, agent), **options)
        self.agent = agent

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(AgentTool, **self.options), (self.agent,)

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        task = self.bind(call.args, call.kwargs)["task"]
        try:
            value = self.agent.plain_value((yield from self.agent.subflow(task, run)))
        except (NoAnswer, ParseError, ReplyCutOff, ReplyRefused) as error:
            # The calling model can act on these. A spent limit or a failed provider ends the whole run.
            raise ToolError(error.message) from error
        return CallOutcome(result_text(value, self.name) if call.as_text else value)


def _answer(agent: BaseAgent[Any, Any], task: str) -> Any:
    return agent.plain_value(agent.answer(task))
