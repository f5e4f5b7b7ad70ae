"""A CodeAgent over files: what `codeagent ask` and `codeagent chat` run."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, Self

from typing_extensions import TypeVar

from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.settings import CodeRequest, CodeSettings
from codeagent.agents.dialogue import TextInput
from codeagent.analysis.source import Source, open_source
from codeagent.analysis.warm import WarmSandboxes
from codeagent.core.effects import Flow
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.data import ReadOptions, ReadWarning
from codeagent.data.inputs import Given
from codeagent.models import get_model
from codeagent.models.local import LocalModel
from codeagent.sandbox import Runtime

T = TypeVar("T", default=Any)


class Analyst(CodeAgent[T]):
    """Each table in `sources` is read now and becomes a symbol, unless a `source` that is already read is given.

    The other `settings` are those of `CodeAgent`. A large file is read in the sandbox, before the model's code runs.
    """

    def __init__(
        self,
        *sources: Given,
        model: Model | str | None = None,
        runtime: Runtime | None = None,
        read_options: ReadOptions | None = None,
        source: Source | None = None,
        **settings: Any,
    ) -> None:
        model = get_model(model)
        if source is None:
            source, runtime = open_source(sources, read_options, runtime)
        self.source = source
        self.inputs = source.inputs
        settings["symbols"] = {**source.symbols, **(settings.get("symbols") or {})}
        super().__init__(model, runtime=runtime, **settings)
        self._sandboxes = WarmSandboxes(source, runtime)

    def replace(self, **settings: Any) -> Self:
        """The files are read again only for other `read_options`."""
        kept = {} if "read_options" in settings else {"source": self.source, "runtime": self.runtime}
        return super().replace(**{"source": None} | kept | settings)

    def deciding_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().deciding_settings().items() if not name.startswith("_")}

    def complete_run(self, run: Run) -> Run:
        return super().complete_run(run).child(runtime=self._sandboxes)

    def settings_for(self, input: TextInput | CodeRequest) -> CodeSettings:
        return replace(super().settings_for(input), setup=self.source.setup)

    def instructions(self, run: Run) -> str:
        others = self.source.others(run.symbols)
        data = self.source.describe(private=self.private, describer=self.describer, without=others)
        return paragraphs(super().instructions(run.child(symbols=others)), data)

    def input_messages(self, input: TextInput | CodeRequest, run: Run) -> list[Message]:
        variables = {self.source.variable(name): value for name, value in run.symbols.items()}
        return super().input_messages(input, run.child(symbols=variables))

    def flow(self, input: TextInput | CodeRequest, messages: list[Message], run: Run) -> Flow[CodeResult[T]]:
        result = yield from super().flow(input, messages, run)
        program = replace(result.program, origins=self.inputs.origins, columns=self.source.profile)
        return replace(result, files=self.inputs.file_names, notes=self.source.warnings, _program=program)


def ask(question: str, *sources: Given, **settings: Any) -> CodeResult[Any]:
    """Answer one question about files, or raise. The `settings` are those of `Analyst`."""
    analyst = Analyst(*sources, **settings)
    for note in analyst.source.warnings:
        warnings.warn(note, ReadWarning, stacklevel=2)
    if isinstance(analyst.model, LocalModel):
        analyst.model.load()
    return analyst.answer(question)
