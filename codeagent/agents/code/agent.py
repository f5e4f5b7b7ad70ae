"""An agent that answers by writing code, running it in a sandbox and fixing it. The loop is in task.py."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack, overload

from typing_extensions import TypeVar

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.conversation import Conversation, Memory, thread_turn
from codeagent.agents.code.program import Program
from codeagent.agents.code.prompt import as_task, system_prompt
from codeagent.agents.code.request import CodeApprover, CodeOptions, CodeRequest, CodeSettings
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.task import Task
from codeagent.agents.code.workspace import Workspace, offer_symbols, seed_of
from codeagent.agents.dialogue import TextInput, to_messages
from codeagent.agents.images.figures import figure_parts
from codeagent.agents.options import AgentOptions, RunOptions, ThreadSession, check_form
from codeagent.core.effects import AskApproval, Flow
from codeagent.core.errors import ConfigurationError, ErrorCode, ParseError
from codeagent.core.execution import Execution
from codeagent.core.messages import Message, Part
from codeagent.core.model import Model
from codeagent.core.run import Approver, Run
from codeagent.sandbox import Runtime, default_runtime
from codeagent.typed.convert import code_output_type
from codeagent.typed.output import OutputType

T = TypeVar("T", default=Any)


class CodeAgent(BaseAgent[TextInput | CodeRequest, CodeResult[T]]):
    """With `output_type`, the answer is what the code assigns to `result`; without, the first clean run gives it.

    `approve` is a function that is shown each piece of code, or True to ask the agent's `approver`.
    With `private`, the model gets names and types, and no value, output, figure or error text.
    With `show_figures`, a vision model sees the figures that its code draws while it looks at the data.
    With `reusable`, an answer that is typed in, and not computed from the symbols, goes back to the model.
    """

    opens_slowly = True

    @overload
    def __init__(
        self, model: Model | str | None = None, *, output_type: type[T], **options: Unpack[CodeOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: CodeAgent[Any],
        model: Model | str | None = None,
        *,
        output_type: object = None,
        **options: Unpack[CodeOptions],
    ) -> None: ...
    def __init__(
        self,
        model: Model | str | None = None,
        *,
        output_type: object = None,
        symbols: Mapping[str, Any] | None = None,
        runtime: Runtime | None = None,
        code_interceptor: Callable[[str], str] | None = None,
        eval_format: bool = False,
        approve: CodeApprover | bool | None = None,
        private: bool = False,
        show_figures: bool = False,
        reusable: bool = False,
        code_prefix: str = "",
        fix_iterations: int = 3,
        fix_retries: int = 1,
        auto_evaluate: bool = True,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, **options)
        self.output: OutputType[T] | None = None if output_type is None else code_output_type(output_type)
        check_form("symbols", symbols)
        if isinstance(runtime, str | type):
            raise ConfigurationError(f"runtime={runtime!r} is not a runtime. Give one as in runtime=DockerRuntime().")
        self.symbols = dict(symbols or {})
        self.runtime = runtime
        self.code_interceptor = code_interceptor
        self.eval_format = eval_format
        self.approve = approve
        self.private = private
        self.reusable = reusable
        self.show_figures = show_figures and not private
        if self.show_figures and self.output is None:
            raise ConfigurationError(
                "show_figures needs an output_type: without one, the first clean run ends the task."
            )
        self.settings = CodeSettings(code_prefix or "", fix_iterations, fix_retries, auto_evaluate)

    def conversation(self, **options: Unpack[RunOptions]) -> Conversation[T]:
        """Questions that share variables and history. The options apply to each."""
        return Conversation(self, **options)

    def prepare(self, run: Run) -> None:
        run.symbols = {**self.symbols, **run.symbols}
        if callable(self.approve):
            run.approver = partial(_route_approval, self.approve, run.approver)

    def equip(self, run: Run) -> None:
        run.runtime = self.runtime or default_runtime()
        offer_symbols(run, run.symbols)

    def instructions(self, run: Run) -> str:
        return system_prompt(self, run)

    def input_messages(self, input: TextInput | CodeRequest, run: Run) -> list[Message]:
        messages = to_messages(input.messages if isinstance(input, CodeRequest) else input)
        return as_task(messages, self, run, self.settings.for_input(input).code_prefix)

    def flow(self, input: TextInput | CodeRequest, messages: list[Message], run: Run) -> Flow[CodeResult[T]]:
        asked = input.messages if isinstance(input, CodeRequest) else input
        question = asked if isinstance(asked, str) else messages[-1].text
        task = partial(Task, self, run, self.settings.for_input(input), question, messages)
        if isinstance(run.sandbox, Memory):
            return run.sandbox.turn(task)
        alone = task(Workspace(seed_of(run)))
        return thread_turn(alone) if isinstance(run.session, ThreadSession) and not run.depth else alone.solve()

    def review(self, program: Program[T], value: T, run: Run) -> Flow[None]:
        """A subclass may check an answer further. A `ParseError` sends its message back to the model."""
        if self.reusable and (reason := program.why_typed_in):
            raise ParseError(f"{reason} Compute it, so that it holds for other data.", code=ErrorCode.LLM_BAD_REPLY)
        yield from ()

    def figures_to_show(self, execution: Execution, run: Run) -> Sequence[Part]:
        return figure_parts(execution.artifacts, run) if self.show_figures else ()

    def plain_value(self, result: CodeResult[T]) -> T:
        return result.value


def _route_approval(approve: CodeApprover, for_tools: Approver | None, request: AskApproval) -> bool | Awaitable[bool]:
    if request.code is not None:
        return approve(request.code)
    return for_tools(request) if for_tools else False
