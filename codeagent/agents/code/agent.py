"""An agent that answers by writing code, running it in a sandbox and fixing it. The loop is in task.py."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.answer_checks import AnswerCheck, require_reusable
from codeagent.agents.code.conversation import Conversation
from codeagent.agents.code.functions import Functions, with_types_once
from codeagent.agents.code.language import LANGUAGES, PYTHON, language_of
from codeagent.agents.code.prompt import as_task, system_prompt
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.room import Room
from codeagent.agents.code.samples import majority_of, require_no_side_effects
from codeagent.agents.code.settings import CodeApprover, CodeOptions, CodeRequest, CodeSettings
from codeagent.agents.code.task import Task
from codeagent.agents.code.workspace import Workspace, seed_of, with_sandbox
from codeagent.agents.dialogue import TextInput, to_messages
from codeagent.agents.hooks import C, Validator, checked_hook, require_valid
from codeagent.agents.options import AgentOptions, RunOptions, check_form
from codeagent.core.effects import AskApproval, Flow, Within
from codeagent.core.errors import ConfigurationError
from codeagent.core.history import Turn
from codeagent.core.limits import DEFAULTS, with_default_calls
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Approver, Run
from codeagent.core.settings import checked_count
from codeagent.core.text import paragraphs
from codeagent.databases import Database
from codeagent.sandbox import Runtime, default_runtime
from codeagent.sandbox.symbols import host_functions
from codeagent.typed.convert import code_output_type
from codeagent.typed.output import OutputType

T = TypeVar("T", default=Any)

_EACH_SAMPLE = "Unless samples=1, each attempt"


class CodeAgent(BaseAgent[TextInput | CodeRequest, CodeResult[T], C]):
    """With `output_type`, the answer is what the code assigns to `result`; without, the first clean run gives it.

    `approve` is a function that is shown each piece of code, or True to ask the agent's `approver`.
    With `private`, the model gets names and types, and no value, output, figure or error text.
    With `show_figures`, a vision model sees the figures that its code draws while it looks at the data.
    With `reusable`, an answer that is typed in, and not computed from the symbols, goes back to the model.
    With `checks`, which is on for Python, a likely slip goes back to the model once, and is a warning if it stays.
    With `samples`, that many attempts are made, and most of them must agree.
    """

    needs_model = True
    opens_slowly = True
    explores: ClassVar[bool] = False  # See `CodeSettings`.

    @overload
    def __init__(
        self, model: Model | str | None = None, *, output_type: TypeForm[T], **options: Unpack[CodeOptions[T, C]]
    ) -> None: ...
    @overload
    def __init__(
        self: CodeAgent[Any, C],
        model: Model | str | None = None,
        *,
        output_type: object = None,
        **options: Unpack[CodeOptions[Any, C]],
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
        validate: Validator[T, C] | None = None,
        checks: bool | None = None,
        samples: int = 1,
        code_prefix: str = "",
        fix_iterations: int = 3,
        fix_retries: int = 1,
        auto_evaluate: bool = True,
        **options: Unpack[AgentOptions[C]],
    ) -> None:
        if checked_count("samples", samples, least=1) > 1:
            options["limits"] = with_default_calls(options.get("limits"), samples * int(DEFAULTS["model_calls"]))
        super().__init__(model, **options)
        self.output: OutputType[T] | None = None if output_type is None else code_output_type(output_type)
        check_form("symbols", symbols)
        if isinstance(runtime, str | type):
            raise ConfigurationError(f"runtime={runtime!r} is not a runtime. Give one as in runtime=DockerRuntime().")
        language = LANGUAGES[runtime.language] if runtime else PYTHON
        language.refuse({"checks=True": checks, "show_figures": show_figures})
        if language.name == "sql":  # JavaScript can call a database's methods, and has functions.
            has_database = any(isinstance(each, Database) for each in (symbols or {}).values())
            language.refuse({"Querying a database": has_database, "eval_format": eval_format})
        self.symbols = dict(symbols or {})
        self.runtime = runtime
        self.approve = approve
        self.private = private
        self.reusable = reusable
        self.validator = checked_hook("validate", validate, "value", "ctx")
        self.settings = CodeSettings(
            output=self.output,
            runtime=runtime,
            prompt=self.prompt,
            code_interceptor=code_interceptor,
            eval_format=eval_format,
            needs_approval=bool(approve),
            private=private,
            show_figures=show_figures and not private,
            code_prefix=code_prefix or "",
            fix_iterations=fix_iterations,
            fix_retries=fix_retries,
            auto_evaluate=auto_evaluate,
            checks=language is PYTHON if checks is None else checks,
            samples=samples,
            explores=self.explores,
        )
        if samples > 1:
            require_no_side_effects(
                host_functions(self.symbols) | {tool.name: tool for tool in self.tools}, _EACH_SAMPLE
            )

    def conversation(self, **options: Unpack[RunOptions]) -> Conversation[T]:
        """Questions that share variables and history. The options apply to each."""
        return Conversation(self, **options)

    def settings_for(self, input: TextInput | CodeRequest) -> CodeSettings:
        return self.settings.for_request(input) if isinstance(input, CodeRequest) else self.settings

    def answer_checks(self) -> Sequence[AnswerCheck]:
        """What an answer of the right type must pass as well."""
        checks: list[AnswerCheck] = [require_reusable] if self.reusable else []
        return [*checks, lambda _, value, run: require_valid(self.validator, value, run)]

    def deciding_settings(self) -> dict[str, Any]:
        return super().deciding_settings() | {"settings": replace(self.settings, runtime=None, needs_approval=False)}

    def complete_run(self, run: Run) -> Run:
        if callable(self.approve):
            run = run.child(approver=partial(_route_approval, self.approve, run.approver))
        run = with_sandbox(run, self.runtime or default_runtime(), run.symbols)
        if self.settings.samples > 1:
            require_no_side_effects(run.tools, _EACH_SAMPLE)
        return run

    def describe_symbol(self, name: str, value: Any) -> str:
        return self.describer.describe_symbol(name, value, private=self.private)

    def instructions(self, run: Run) -> str:
        room = Room.of(run).data
        listed = Functions(run, self.describe_symbol).listed
        symbols = self.describer.describe_symbols(listed, private=self.private, room=room, each=self.describe_symbol)
        return system_prompt(self.settings, self.describer, with_types_once(symbols), run)

    def instructions_for(self, input: TextInput | CodeRequest, run: Run) -> str:
        functions = Functions(run, self.describe_symbol)
        return paragraphs(self.instructions(run), functions.introduction(self.own_words(input)))

    def input_messages(self, input: TextInput | CodeRequest, run: Run) -> list[Message]:
        messages = to_messages(input.messages if isinstance(input, CodeRequest) else input)
        return as_task(messages, self.settings_for(input), run)

    def example_reply(self, output: Any, run: Run) -> Message:
        """An example's output is the code that gave its answer."""
        return Message.assistant(language_of(run).fenced(str(output)))

    def flow(self, input: TextInput | CodeRequest, messages: list[Message], run: Run) -> Flow[CodeResult[T]]:
        asked = input.messages if isinstance(input, CodeRequest) else input
        question = asked if isinstance(asked, str) else messages[-1].text
        workspace = self.workspace_for(run)
        settings, checks = self.settings_for(input), self.answer_checks()

        def new_task(run: Run, workspace: Workspace) -> Task[T]:
            return Task(settings, checks, run, workspace, question, messages, Functions(run, self.describe_symbol))

        if settings.samples > 1:
            return (yield from majority_of(settings.samples, new_task, run, workspace))
        run = run.child(state=workspace)
        return (yield from Within(run, new_task(run, workspace).solve()))

    def workspace_for(self, run: Run) -> Workspace:
        if not isinstance(workspace := run.state, Workspace):
            workspace = Workspace(seed_of(run), run.session.journal_format)
            for turn in run.history.turns:
                workspace.numbers.shown(turn.answer)
        return workspace

    def own_words(self, input: TextInput | CodeRequest) -> str:
        return to_messages(input.messages if isinstance(input, CodeRequest) else input)[-1].text

    def turn(self, asked: Turn, result: CodeResult[T], run: Run) -> Turn:
        return result.as_turn(super().turn(asked, result, run))

    def plain_value(self, result: CodeResult[T]) -> Any:
        return result.passed_on


def _route_approval(approve: CodeApprover, for_tools: Approver | None, request: AskApproval) -> bool | Awaitable[bool]:
    if request.code is not None:
        return approve(request.code)
    return for_tools(request) if for_tools else False
