"""A CodeAgent over files: what `codeagent ask` and `codeagent chat` run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from typing_extensions import TypeVar

from codeagent.agents import prompts
from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.answer_checks import AnswerCheck, require_computed_findings
from codeagent.agents.code.language import LANGUAGES, LARGE_TABLE, PYTHON, language_of
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.agents.code.room import Room
from codeagent.agents.code.settings import CodeRequest, CodeSettings
from codeagent.agents.dialogue import TextInput
from codeagent.analysis.judge import Judge
from codeagent.analysis.source import Source, open_source
from codeagent.analysis.warm import WarmSandboxes
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.limits import with_default_calls
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.data import ReadOptions, ReadWarning
from codeagent.data.inputs import Given
from codeagent.databases import is_database
from codeagent.models import get_model
from codeagent.models.local import LocalModel
from codeagent.sandbox import Runtime

T = TypeVar("T", default=Any)

CALLS_WITH_A_ROW_MODEL = 1000


class Analyst(CodeAgent[T]):
    """Each table in `sources` is read now and becomes a symbol, unless a `source` that is already read is given.

    `definitions` say what the user's terms mean, as text or as the `Path` of a file. With `row_model`, the code can ask
    that model about each value of a column. The other `settings` are those of `CodeAgent`.
    """

    explores = True

    def __init__(
        self,
        *sources: Given,
        model: Model | str | None = None,
        runtime: Runtime | None = None,
        read_options: ReadOptions | None = None,
        source: Source | None = None,
        definitions: str | Path = "",
        row_model: Model | str | None = None,
        **settings: Any,
    ) -> None:
        model = get_model(model)
        if source is None:
            source, runtime = open_source(sources, read_options, runtime)
        self.source = source
        self.inputs = source.inputs
        settings["symbols"] = {**source.symbols, **(settings.get("symbols") or {})}
        self.definitions = paragraphs(source.definitions, _text_of(definitions))
        language = LANGUAGES[runtime.language] if runtime else PYTHON
        language.refuse({"A row model": row_model, LARGE_TABLE: source.setup})
        settings.setdefault("show_figures", model.reads_images and language is PYTHON)
        self.row_model = None if row_model is None else get_model(row_model)
        if self.row_model:
            settings = _with_judge(settings, self.row_model)
        super().__init__(model, runtime=runtime, **settings)
        self._sandboxes = WarmSandboxes(source, runtime)

    def replace(self, **settings: Any) -> Self:
        """The files are read again only for other `read_options`."""
        kept = {} if "read_options" in settings else {"source": self.source, "runtime": self.runtime}
        return super().replace(**{"source": None} | kept | settings)

    def deciding_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().deciding_settings().items() if not name.startswith("_")}

    def subject(self) -> Any:
        """Tables with the same names and columns count as the same data, so lessons outlast the next export."""
        return {name: sorted(map(str, self.source.profile.get(name, ()))) for name in self.symbols}

    def complete_run(self, run: Run) -> Run:
        return super().complete_run(run).child(runtime=self._sandboxes)

    def answer_checks(self) -> Sequence[AnswerCheck]:
        return [partial(require_computed_findings, self.definitions), *super().answer_checks()]

    def settings_for(self, input: TextInput | CodeRequest) -> CodeSettings:
        settings = super().settings_for(input)
        return replace(settings, setup=self.source.setup, prompt=paragraphs(settings.prompt, self.definitions))

    def instructions_for(self, input: TextInput | CodeRequest, run: Run) -> str:
        others = self.source.others(run.symbols)
        data = self.source.describe(
            private=self.private,
            room=Room.of(run).data,
            question=self.own_words(input),
            describer=self.describer,
            without=others,
        )
        definitions = self.definitions and f"{prompts.ANALYST_DEFINITIONS}\n{self.definitions}"
        return paragraphs(
            super().instructions_for(input, run.child(symbols=others)), language_of(run).described(data), definitions
        )

    def input_messages(self, input: TextInput | CodeRequest, run: Run) -> list[Message]:
        variables = {self.source.variable(name): value for name, value in run.symbols.items()}
        return super().input_messages(input, run.child(symbols=variables))

    def flow(self, input: TextInput | CodeRequest, messages: list[Message], run: Run) -> Flow[CodeResult[T]]:
        workspace = self.workspace_for(run)
        try:
            result = yield from super().flow(input, messages, run.child(state=workspace))
        except CodeFailed as failure:
            failure.result = self._with_source(failure.result)
            raise
        program = replace(result.program, origins=self.inputs.origins, columns=self.source.profile)
        gaps = Judge(self.row_model).warnings(workspace) if self.row_model else []
        return self._with_source(replace(result, warnings=(*result.warnings, *gaps), _program=program))

    def _with_source(self, result: CodeResult[T]) -> CodeResult[T]:
        doubts = self.source.warnings
        return replace(result, files=self.inputs.file_names, notes=doubts, warnings=(*result.warnings, *doubts))


def ask(question: str, *sources: Given, **settings: Any) -> CodeResult[Any]:
    """Answer one question about files, or raise. The `settings` are those of `Analyst`."""
    require_a_question(question)
    analyst = Analyst(*sources, **settings)
    for note in analyst.source.warnings:
        warnings.warn(note, ReadWarning, stacklevel=2)
    for model in (analyst.model, analyst.row_model):
        if isinstance(model, LocalModel):
            model.load()
    return analyst.answer(question)


def require_a_question(question: str) -> None:
    """If the question was forgotten, a database's address stands in its place. Its password must go nowhere."""
    if not isinstance(question, str) or os.path.exists(question):
        raise InputError("The question comes before the files, and a source stands in its place.")
    if not question.strip():
        raise InputError("The question is empty. Put it in quotes before the files.")
    first_word = question.split()[0]
    if is_database(question) and (is_database(first_word) or "=" in first_word):
        raise InputError("The question comes before the files, and a database's address stands in its place.")


def _text_of(definitions: str | Path) -> str:
    if isinstance(definitions, str):
        if definitions.endswith((".md", ".txt")) and (os.path.isfile(definitions) or len(definitions.split()) == 1):
            raise InputError(
                f"The definitions are the file name {definitions!r}. Give the file's text or, in Python, its Path."
            )
        return definitions.strip()
    try:
        return definitions.expanduser().read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the definitions in {definitions} as UTF-8 text: {error}") from None


def _with_judge(settings: dict[str, Any], row_model: Model) -> dict[str, Any]:
    if settings.get("private") and not isinstance(row_model, LocalModel):
        raise ConfigurationError(
            f"The data is private, but the row model {row_model.id} would be sent its values. Use a local: row model."
        )
    limits = with_default_calls(settings.get("limits"), CALLS_WITH_A_ROW_MODEL)
    return settings | {"limits": limits, "tools": [*settings.get("tools", ()), Judge(row_model)]}
