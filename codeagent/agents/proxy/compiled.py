"""Having a method written as code, checking that code against the examples, and running it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from codeagent.agents import prompts
from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.answer_checks import AnswerCheck
from codeagent.agents.code.language import LANGUAGES
from codeagent.agents.code.program import Program
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.agents.hooks import require_valid
from codeagent.agents.options import AgentOptions
from codeagent.agents.proxy.interface import Interface
from codeagent.agents.proxy.method import Arguments, Example, Method, as_data, describe_method, write_call
from codeagent.agents.proxy.method_agents import Meter, MethodAgent, MethodOptions
from codeagent.agents.proxy.saved import data_hash, key_of, read_code, write_code
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError, InputError, ParseError
from codeagent.core.hidden import safe_repr
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import clip, paragraphs
from codeagent.documents.needs import cites
from codeagent.sandbox import Runtime
from codeagent.typed.equality import nearly_equal, same_value

MOST_SHOWN = 10
_CALL = "arguments_of_this_call"


class CompiledMethod(MethodAgent):
    """Runs the method's code in a fresh sandbox at each call."""

    def __init__(
        self, program: Program[Any], method: Method, meter: Meter, model: Model, **options: Unpack[MethodOptions]
    ) -> None:
        options["tools"] = ()
        super().__init__(method, meter, model, **options)
        self.program = program

    def input_messages(self, input: Mapping[str, Any], run: Run) -> list[Message]:
        return []

    def input_from(self, messages: list[Message]) -> Any:
        raise InputError(
            f"The arguments of this call of {self.name} were not stored. It has no effects: call it again."
        )

    def result(self, input: Mapping[str, Any], messages: list[Message], run: Run) -> Flow[Any]:
        value = (yield from self.program.subflow(_symbols(self.method, self.arguments_of(input, run)), run)).value
        yield from require_valid(self.validator, value, run)
        return value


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
        options["tools"] = ()
        super().__init__(model, runtime=runtime, **options)
        LANGUAGES[runtime.language if runtime else "python"].refuse({"Compiling a method": True})
        if self.prompt_function:
            raise ConfigurationError(
                f"{method.name} cannot be compiled with a prompt function: its code is written once, for every context."
            )
        if cites(method.output):
            raise ConfigurationError(f"{method.name} cannot be compiled: its Cited quotes would not be checked.")
        self._interface = interface
        self._method = method
        self._examples = _distinct(method, examples)
        self._shown, self._held_back = split(self._examples)

    def load_or_write(self, directory: Path) -> Program[Any]:
        path = directory / f"{self._interface.name}.{self._method.name}.py"  # The dot keeps it from being imported.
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
        return paragraphs(prompts.PROXY_COMPILE, self.prompt)

    def answer_checks(self) -> Sequence[AnswerCheck]:
        return [self._pass_examples]

    def _pass_examples(self, program: Program[Any], value: Any, run: Run) -> Flow[None]:
        candidate = self._program(program.code)
        for number, example in enumerate([*self._shown, *self._held_back]):
            outcome = yield from candidate.subflow(_symbols(self._method, example.arguments), run)
            if problem := _fault(example, outcome):
                # The model is not shown a held-back example's error, since code could put the arguments in it.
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
        calls = [write_call(method, each.arguments) for each in self._shown]
        shown = [
            f"{text} -> {json.dumps(as_data(each.result, []), ensure_ascii=False)}"
            for each, (text, images) in zip(self._shown, calls, strict=True)
            if not images  # The writer reads only text, and a result without its image would mislead it.
        ]
        return paragraphs(
            self._interface.doc,
            describe_method(method, self.describer),
            f"It returns:\n{self.describer.describe_type(method.output)}",
            "\n".join(["Examples:", *shown]) if shown else "",
            f"Write `def {_function_name(method)}{method.outline}`.",
        )

    def _first_fault(self, code: str) -> str | None:
        program = self._program(code)
        faults = (_fault(each, program.run(**_symbols(self._method, each.arguments))) for each in self._examples)
        return next(filter(None, faults), None)

    def _program(self, code: str) -> Program[Any]:
        method = self._method
        call = f"{_function_name(method)}(*{_CALL}[0], **{_CALL}[1])"
        value = f"list({call})" if method.is_iterator or method.is_async_iterator else call
        return Program(f"{code}\n\nresult = {value}", (_CALL,), method.output, runtime=self.runtime)


def _symbols(method: Method, arguments: Arguments) -> dict[str, Any]:
    """All arguments in one symbol. As symbols of their own, a path would grant its file, and a function be a tool."""
    bound = inspect.BoundArguments(method.signature, method.without_hidden_keys(arguments))
    return {_CALL: (bound.args, bound.kwargs)}


def _function_name(method: Method) -> str:
    """RestrictedPython allows no name that begins with an underscore."""
    return f"run{method.name}" if method.name.startswith("_") else method.name


def _make_folder(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"The folder {directory} cannot be made: {error}") from None


def _distinct(method: Method, examples: Sequence[Example]) -> list[Example]:
    """The examples without repeats, which would reveal held-back ones. Raises if they are too few to test code."""
    refusal = f"{method.name} cannot be compiled:"
    kept: dict[str, Example] = {}
    for example in examples:
        first = kept.setdefault(data_hash(example.arguments), example)
        if not _is_same(first.result, example.result):
            raise ConfigurationError(f"{refusal} its examples give two results for {_as_call(example)}.")
    unique = list(kept.values())
    if len(unique) < 2:
        raise ConfigurationError(
            f"{refusal} it needs at least two different examples, one to show and one to hold back, and has "
            f"{len(unique)}. Use add_example."
        )
    if _all_alike(unique):
        raise ConfigurationError(f"{refusal} all its examples have one result, so a constant would pass. Add another.")
    return unique


def split(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """The examples to show, and those to hold back: half or more, whose results differ so that no constant passes."""
    alternate = range(0, min(len(examples) - 1, 2 * MOST_SHOWN), 2)
    shown = [examples[number] for number in alternate]
    held = [each for number, each in enumerate(examples) if number not in alternate]
    if len(held) > 1 and _all_alike(held):
        other = next(number for number, each in enumerate(shown) if not _is_same(each.result, held[0].result))
        shown[other], held[0] = held[0], shown[other]
    return shown, held


def _fault(example: Example, outcome: CodeResult[Any]) -> str | None:
    if error := outcome.error:
        return f"{_as_call(example)} failed:\n{clip(error.traceback.rstrip() or error.message, 1500)}"
    if not _is_same(outcome.value, example.result):
        return f"{_as_call(example)} gave {clip(repr(outcome.value), 500)}, not {clip(repr(example.result), 500)}."
    return None


def _as_call(example: Example) -> str:
    shown = example.method.without_hidden_keys(example.arguments)
    arguments = ", ".join(f"{name}={clip(safe_repr(value), 200)}" for name, value in shown.items())
    return f"{example.method.name}({arguments})"


def _is_same(result: Any, other: Any) -> bool:
    return same_value(result, other, nearly_equal)


def _all_alike(examples: Sequence[Example]) -> bool:
    return all(_is_same(each.result, examples[0].result) for each in examples)
