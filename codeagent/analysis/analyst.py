"""A CodeAgent over files: what `codeagent ask` and `codeagent chat` run."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import TypeVar

from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.request import CodeRequest
from codeagent.agents.code.result import CodeResult
from codeagent.agents.dialogue import TextInput
from codeagent.analysis.source import read_while_starting
from codeagent.core.effects import Flow
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.data import Inputs, ReadOptions, ReadWarning, load_inputs
from codeagent.models import get_model
from codeagent.models.local import LocalModel
from codeagent.sandbox import Runtime

T = TypeVar("T", default=Any)


class Analyst(CodeAgent[T]):
    """Each table in `files` is read now and becomes a symbol, unless `inputs` that are already read are given.

    The other `settings` are those of `CodeAgent`. A large file is read in the sandbox, before the model's code runs.
    """

    def __init__(
        self,
        *files: str | Path,
        model: Model | str | None = None,
        runtime: Runtime | None = None,
        read_options: ReadOptions | None = None,
        inputs: Inputs | None = None,
        **settings: Any,
    ) -> None:
        model = get_model(model)
        if inputs is None:
            inputs, runtime = read_while_starting(partial(load_inputs, files, read_options), files, runtime)
        self.inputs = inputs
        settings["symbols"] = inputs.symbols | dict(settings.get("symbols") or {})
        settings["prompt"] = "\n\n".join(filter(None, [settings.get("prompt"), *inputs.descriptions.values()]))
        super().__init__(model, runtime=runtime, **settings)

    # The model is told of a large file's table, and not of its path.

    def instructions(self, run: Run) -> str:
        symbols = {name: value for name, value in run.symbols.items() if name not in self.inputs.read_as}
        return super().instructions(replace(run, symbols=symbols))

    def input_messages(self, input: TextInput | CodeRequest, run: Run) -> list[Message]:
        symbols = {self.inputs.read_as.get(name, name): value for name, value in run.symbols.items()}
        return super().input_messages(input, replace(run, symbols=symbols))

    def flow(self, input: TextInput | CodeRequest, messages: list[Message], run: Run) -> Flow[CodeResult[T]]:
        request = input if isinstance(input, CodeRequest) else CodeRequest(input)
        prefix = "\n".join(filter(None, [self.inputs.reading_code, self.settings.for_input(input).code_prefix]))
        result = yield from super().flow(replace(request, code_prefix=prefix), messages, run)
        program = replace(result.program, origins=self.inputs.origins, columns=self.inputs.columns)
        return replace(result, files=self.inputs.file_names, notes=tuple(self.inputs.notes), _program=program)


def ask(question: str, *files: str | Path, **settings: Any) -> CodeResult[Any]:
    """Answer one question about files, or raise. The `settings` are those of `Analyst`."""
    analyst = Analyst(*files, **settings)
    for note in analyst.inputs.notes:
        warnings.warn(note, ReadWarning, stacklevel=2)
    if isinstance(analyst.model, LocalModel):
        analyst.model.load()
    return analyst.answer(question)
