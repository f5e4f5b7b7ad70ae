"""An agent as another agent's tool: one that answers a task, and one that takes the conversation over."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from inspect import Parameter, Signature
from types import UnionType
from typing import Any, Protocol, Union, Unpack, get_args, get_origin

from codeagent.core.effects import CallTool, Compute, Flow
from codeagent.core.errors import AgentError, ConfigurationError, ToolError
from codeagent.core.execution import CallOutcome
from codeagent.core.run import Run
from codeagent.core.text import clip, paragraphs
from codeagent.tools.names import identifier
from codeagent.tools.signature import FunctionParameters, Parameters
from codeagent.tools.tool import Tool, ToolOptions, result_text
from codeagent.typed.context import in_session

LONGEST_DESCRIPTION = 500


class Delegable(Protocol):
    """What a tool needs of an agent."""

    name: str
    prompt: str
    input_type: Any

    def answer(self, input: Any, /) -> Any: ...

    def subflow(self, input: Any, parent: Run, /) -> Flow[Any]: ...

    def plain_value(self, result: Any, /) -> Any: ...


class AgentTool(Tool[[Any], Any]):
    """Within a run the agent is a child flow, so it shares the run's limits, journal and stream.

    The task is validated as `input_type`, by default the agent's own. An agent that reads text gets it as JSON.
    """

    def __init__(self, agent: Delegable, input_type: object = None, **options: Unpack[ToolOptions]) -> None:
        options["name"] = options.get("name") or identifier(agent.name)
        described = f"Hand a task to {agent.name}. {clip(agent.prompt, LONGEST_DESCRIPTION)}".strip()
        options["description"] = options.get("description") or described
        self.agent = agent
        self.input_type = input_type or (str if reads_text(agent) else agent.input_type)
        super().__init__(partial(_answer, agent), **options)

    def _configure(self, options: ToolOptions) -> None:
        if options.get("timeout") is not None:
            raise ConfigurationError(f"An agent takes no timeout. Give {self.agent.name} limits=Limits(seconds=...).")
        super()._configure(options)

    @cached_property
    def parameters(self) -> Parameters:
        task = Parameter("task", Parameter.POSITIONAL_OR_KEYWORD, annotation=self.input_type)
        return FunctionParameters(Signature([task], return_annotation=Any), self.name)

    def input_of(self, call: CallTool) -> Any:
        return _as_input(self.agent, self.bind(call.args, call.kwargs)["task"])

    def delegate(self, task: Any, run: Run) -> Flow[Any]:
        return self.agent.subflow(task, run)

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        task = in_session(run.session, self.input_of, call)
        try:
            value = in_session(run.session, self.agent.plain_value, result := (yield from self.delegate(task, run)))
        except AgentError as error:
            if (told := error.for_calling_model(self.agent.name)) is None:
                raise
            raise ToolError(told) from error
        if hasattr(type(value), "as_picture"):  # A model gets its text form later, and the user finds the image here.
            return CallOutcome((yield from Compute(value.as_picture)))
        return CallOutcome(with_caveats(result_text(value, self.name), result) if call.as_text else value)


def with_caveats(text: str, result: Any) -> str:
    """An answer for a model to read, followed by the assumptions and warnings of each `CodeAgent` behind it."""
    return paragraphs(text, *dict.fromkeys(_caveats_in(result)))


def _caveats_in(result: Any) -> Iterator[str]:
    if type(result) is dict:
        for key, each in result.items():
            yield from (f"About {key}:\n{said}" for said in _caveats_in(each))
    elif type(result) in (list, tuple):
        for each in result:
            yield from _caveats_in(each)
    elif said := getattr(result, "caveats_for_a_model", ""):
        yield said


def _answer(agent: Delegable, task: Any) -> Any:
    return agent.plain_value(agent.answer(_as_input(agent, task)))


def _as_input(agent: Delegable, task: Any) -> Any:
    return result_text(task, agent.name) if reads_text(agent) else task


def reads_text(agent: Delegable) -> bool:
    kind = agent.input_type
    return kind in (None, Any, str) or (get_origin(kind) in (Union, UnionType) and str in get_args(kind))


class Transferred(Exception):
    """Ends the flow of an agent that has handed the conversation to `target`."""

    def __init__(self, target: str) -> None:
        self.target = target


class Transfer(Tool[[], str]):
    """Code stops at this call. After a model's call, `converse` lets the other calls of that reply end first."""

    def __init__(self, target: str, description: str) -> None:
        self.target = target
        super().__init__(_noted, name=identifier(f"transfer_to_{target}"), description=description, side_effects=False)

    def flow(self, call: CallTool, run: Run) -> Flow[CallOutcome]:
        yield from ()
        if not call.as_text:
            raise Transferred(self.target)
        return CallOutcome(_noted())


def _noted() -> str:
    return "The first transfer of a reply is made."
