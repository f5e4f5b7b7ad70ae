"""An agent as another agent's tool."""

from __future__ import annotations

from functools import partial
from typing import Any, Protocol, Unpack

from codeagent.core.effects import CallTool, Compute, Flow
from codeagent.core.errors import AgentError, ConfigurationError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.tools.names import identifier
from codeagent.tools.tool import Tool, ToolOptions, result_text
from codeagent.typed.context import with_context

LONGEST_DESCRIPTION = 500


class Delegable(Protocol):
    """What a tool needs of an agent."""

    name: str
    prompt: str

    def answer(self, input: Any, /) -> Any: ...

    def subflow(self, input: Any, parent: Run, /) -> Flow[Any]: ...

    def plain_value(self, result: Any, /) -> Any: ...


class AgentTool(Tool[[str], Any]):
    """Within a run the agent is a child flow, so it shares the run's limits, journal and stream."""

    def __init__(self, agent: Delegable, **options: Unpack[ToolOptions]) -> None:
        options["name"] = options.get("name") or identifier(agent.name)
        described = f"Hand a task to {agent.name}. {clip(agent.prompt, LONGEST_DESCRIPTION)}".strip()
        options["description"] = options.get("description") or described
        self.agent = agent
        super().__init__(partial(_answer, agent), **options)

    def _configure(self, options: ToolOptions) -> None:
        if options.get("timeout") is not None:
            raise ConfigurationError(f"An agent takes no timeout. Give {self.agent.name} limits=Limits(seconds=...).")
        super()._configure(options)

    def input_of(self, call: CallTool) -> Any:
        return self.bind(call.args, call.kwargs)["task"]

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        task = with_context(run.session.context, self.input_of, call)
        try:
            value = self.agent.plain_value((yield from self.agent.subflow(task, run)))
        except AgentError as error:
            if (told := error.for_calling_model(self.agent.name)) is None:
                raise
            raise ToolError(told) from error
        if hasattr(type(value), "as_picture"):  # A model gets its text form later, and the user finds the image here.
            return CallOutcome((yield from Compute(value.as_picture)))
        return CallOutcome(result_text(value, self.name) if call.as_text else value)


def _answer(agent: Delegable, task: str) -> Any:
    return agent.plain_value(agent.answer(task))
