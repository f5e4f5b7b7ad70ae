"""Having a method written as code, and running that code."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from codeagent.agents import prompts
from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.program import Program
from codeagent.agents.code.result import CodeFailed
from codeagent.agents.code.task import AnswerCheck
from codeagent.agents.options import AgentOptions
from codeagent.agents.proxy.checks import distinct, fault, split
from codeagent.agents.proxy.examples import Example
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Arguments, Method
from codeagent.agents.proxy.method_agents import MethodAgent
from codeagent.agents.proxy.metrics import Meter
from codeagent.agents.proxy.saved import key_of, read_code, write_code
from codeagent.agents.proxy.wording import as_data, describe_method, write_call
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError, InputError, ParseError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.sandbox import Runtime

_CALL = "arguments_of_this_call"


class CompiledMethod(MethodAgent):
    """Runs the method's code in a fresh sandbox at each call."""

    def __init__(
        self, program: Program[Any], method: Method, meter: Meter, model: Model, **options: Unpack[AgentOptions]
    ) -> None:
        super().__init__(method, meter, model, **_without_tools(options))
        self.program = program

    def input_messages(self, input: Mapping[str, Any], run: Run) -> list[Message]:
        return []

    def input_from(self, messages: list[Message]) -> Any:
        raise InputError(
            f"The arguments of this call of {self.name} were not stored. It has no effects: call it again."
        )

    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        return (yield from self.program.subflow(_symbols(self.method, self.method.check(input)), run)).value


class Compiler(CodeAgent[Any]):
    """Accepts only code that gives every example's result, those that the model was not shown included."""

    def __init__(
        self,
        interface: Interface,
        method: Method,
        examples: Sequence[Example],
        model: Model,
        runtime: Runtime | None,
        **options: Unpack[AgentOptions],
    ) -> None:
        super().__init__(model, runtime=runtime, **_without_tools(options))
        self._interface = interface
        self._method = method
        self._examples = distinct(method, examples)
        self._shown, self._held_back = split(self._examples)

    def load_or_write(self, directory: Path) -> Program[Any]:
        path = directory / f"{self._interface.name}.{self._method.name}.py"  # With this dot, nothing can import it.
        key = key_of(self._interface, self._method, self._examples, self.prompt)
        code = read_code(path, key)
        if code is None:
            _make_folder(directory)
            code = self._written()
            write_code(path, key, code)
        elif problem := self._first_fault(code):
            raise ConfigurationError(
                f"{path} fails an example. Mend it, or delete it to have it written anew. {problem}"
            )
        return self._program(code)

    def instructions(self, run: Run) -> str:
        return "\n\n".join(filter(None, [prompts.PROXY_COMPILE, self.prompt]))

    def answer_checks(self) -> Sequence[AnswerCheck]:
        return [self._pass_examples]

    def _pass_examples(self, program: Program[Any], value: Any, run: Run) -> Flow[None]:
        candidate = self._program(program.code)
        for number, example in enumerate([*self._shown, *self._held_back]):
            outcome = yield from candidate.subflow(_symbols(self._method, example.arguments), run)
            if problem := fault(example, outcome):
                # Not even the error is told of a held-back example: code could put the arguments in it.
                raise ParseError(problem if number < len(self._shown) else prompts.PROXY_HELD_BACK)

    def _written(self) -> str:
        try:
            return self.answer(self._task()).code
        except CodeFailed as error:
            if error.result.code and (problem := self._first_fault(error.result.code)):
                error.add_note(f"{self.name} was not compiled. With the last code, {problem}")
            raise

    def _task(self) -> str:
        method = self._method
        shown = (
            f"{write_call(method, each.arguments)[0]} -> {json.dumps(as_data(each.result, []), ensure_ascii=False)}"
            for each in self._shown
        )
        return paragraphs(
            self._interface.doc,
            describe_method(method, self.describer),
            f"It returns:\n{self.describer.describe_type(method.output)}",
            "\n".join(["Examples:", *shown]),
            f"Write `def {_function_name(method)}{method.outline}`.",
        )

    def _first_fault(self, code: str) -> str | None:
        program = self._program(code)
        faults = (fault(each, program.run(**_symbols(self._method, each.arguments))) for each in self._examples)
        return next(filter(None, faults), None)

    def _program(self, code: str) -> Program[Any]:
        method = self._method
        call = f"{_function_name(method)}(*{_CALL}[0], **{_CALL}[1])"
        value = f"list({call})" if method.is_iterator or method.is_async_iterator else call
        return Program(f"{code}\n\nresult = {value}", (_CALL,), method.output, runtime=self.runtime)


def _symbols(method: Method, arguments: Arguments) -> dict[str, Any]:
    """In one symbol, so that a path stays a name and opens no file, and a function is refused and not offered."""
    bound = inspect.BoundArguments(method.signature, arguments)
    return {_CALL: (bound.args, bound.kwargs)}


def _function_name(method: Method) -> str:
    """RestrictedPython allows no name that begins with an underscore."""
    return f"run{method.name}" if method.name.startswith("_") else method.name


def _without_tools(options: AgentOptions) -> AgentOptions:
    return {**options, "tools": ()}


def _make_folder(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"The folder {directory} cannot be made: {error}") from None
