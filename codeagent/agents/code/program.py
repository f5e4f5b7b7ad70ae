"""Code that gave an answer, to be run again with no model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from codeagent.agents.code.attempts import Attempt, CodeStatus
from codeagent.agents.code.columns import ColumnChange, Columns, column_changes, columns_of, kind_of
from codeagent.agents.code.findings import Findings
from codeagent.agents.code.language import LANGUAGES, Language
from codeagent.agents.code.measures import measured
from codeagent.agents.code.profile import Profile, content_changes, profile_of
from codeagent.agents.code.provenance import why_typed_in
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.script import Script, from_text, to_text
from codeagent.agents.code.syntax import names_read, parse_quietly
from codeagent.agents.code.wording import OLD_TITLES, OLD_WORDS, has_old_words, without_old_words
from codeagent.agents.code.workspace import Workspace, with_sandbox
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.effects import Compute, Delegate, Flow
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, ParseError
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.interpreter import take_step
from codeagent.core.jsonable import library_of
from codeagent.core.limits import Budget, Limits
from codeagent.core.run import Run, Session, Step
from codeagent.data.saving import write_file
from codeagent.databases import Database
from codeagent.sandbox import Runtime
from codeagent.sandbox.languages import in_language
from codeagent.sandbox.symbols import symbol_kind
from codeagent.typed.convert import code_output_type, convert, require_present
from codeagent.typed.output import OutputType

T = TypeVar("T")

CHANGED_CONTENTS = "ChangedContents"


def answer_of(execution: Execution, output: OutputType[T] | None, language: Language) -> Any:
    """The value of a clean run, as the caller's type. Raises `ParseError`."""
    if output is None:
        require_present(execution.value)
        return language.shaped(execution.value, None)
    if not execution.assigned:
        raise ParseError("The code assigned nothing to `result`.")
    return convert(language.shaped(execution.value, output), output)


def wrong_result(error: ParseError) -> ExecutionError:
    return ExecutionError(error.code, "WrongResult", error.message)


def data_among(symbols: Mapping[str, Any]) -> dict[str, Any]:
    """A table is a shallow copy, so that later changes to it in place are seen as changes."""
    return {
        name: value.copy(deep=False) if library_of(value) == "pandas" and hasattr(value, "columns") else value
        for name, value in symbols.items()
        if symbol_kind(value) in ("data", "path") or isinstance(value, Database)
    }


@dataclass(frozen=True)
class Program(Script[T]):
    """A script that can run. It keeps the `data` that it was written for.

    It keeps no host function: those have effects, so each run is handed them.
    """

    data: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    runtime: Runtime | None = field(default=None, repr=False, compare=False)

    @classmethod
    def load(cls, path: str | Path, output_type: Any = None, *, runtime: Runtime | None = None) -> Program[Any]:
        """Read a saved script, without running it. With no `output_type`, the recorded one applies."""
        try:
            return cls.from_script(Path(path).expanduser().read_text("utf-8-sig"), output_type, runtime=runtime)
        except (InputError, OSError, UnicodeError, SyntaxError, RecursionError) as error:
            raise InputError(f"Cannot load {path}: {getattr(error, 'strerror', None) or error}") from error

    @classmethod
    def from_script(cls, text: str, output_type: Any = None, *, runtime: Runtime | None = None) -> Program[Any]:
        chosen: dict[str, Any] = {} if output_type is None else {"output": code_output_type(output_type)}
        return cls(**from_text(text) | chosen, runtime=runtime)

    def save(self, path: str | Path, *, overwrite: bool = False) -> Path:
        """Write it as a readable script. The data is not saved."""
        LANGUAGES[self.language].check_name(path)
        return write_file(path, self.script.encode(), overwrite=overwrite)

    @property
    def script(self) -> str:
        libraries = self.libraries or self._runtime.libraries
        return to_text(replace(self, columns=self._columns, profile=self._profile, libraries=libraries))

    @property
    def why_typed_in(self) -> str:
        """Empty if the answer is computed from the inputs, and so holds for other data too."""
        return why_typed_in(self.outline, self.inputs, self.copied, reads_result=self.reads_result)

    def run(self, /, *, accept_changes: bool = False, **symbols: Any) -> CodeResult[T]:
        """Run it in a fresh sandbox. If it fails, the result's status says so and reading its `value` raises.

        Given data, it fails without running if its answer is typed in, a column that it uses is gone or retyped, or the
        contents have changed in a way that would make it wrong. With `accept_changes`, those last are only warnings.
        """
        return self.run_on(symbols, columns_of(symbols), accept_changes=accept_changes)

    def run_on(self, symbols: Mapping[str, Any], columns: Columns, *, accept_changes: bool = False) -> CodeResult[T]:
        """The same, given the columns: a symbol that is the path of a large file does not show its own."""
        session = Session()
        return sync_driver.finish(self._steps(symbols, columns, accept_changes, session), session.cancel)

    async def run_async(self, /, *, accept_changes: bool = False, **symbols: Any) -> CodeResult[T]:
        session = Session()
        steps = self._steps(symbols, columns_of(symbols), accept_changes, session)
        return await async_driver.finish(steps, session.cancel)

    def subflow(self, symbols: Mapping[str, Any], parent: Run) -> Flow[CodeResult[T]]:
        """Run it as a part of an agent's flow, with no check of the inputs."""
        run = Run(parent.session, parent.agent, parent.budget, depth=parent.depth + 1, layers=parent.layers)
        run = with_sandbox(run, self._runtime, self._complete(symbols))
        return (yield from Delegate(run, self._flow(run, checks=False)))

    @property
    def _runtime(self) -> Runtime:
        return in_language(self.language, self.runtime)

    @property
    def _columns(self) -> Columns:
        return {
            **columns_of({name: each for name, each in self.data.items() if name not in self.columns}),
            **self.columns,
        }

    @cached_property
    def _profile(self) -> Profile:
        if self.profile:
            return self.profile
        with measured(self.outline, self.data, self.columns, self._runtime, self.setup) as tables:
            return profile_of(self.outline, tables)

    def _was_empty(self, table: str, column: str) -> bool:
        """A file's empty column is read as one of numbers, whatever it is for."""
        was = self._profile[table].columns.get(column) if table in self._profile else None
        return bool(was and was.empty == 1 and not was.numbers) and kind_of(self._columns[table][column]) == "numbers"

    def _changes(self, given: Mapping[str, Any], columns: Columns) -> list[ColumnChange]:
        filled = [
            ColumnChange(f"The column {column!r} of {table} was empty and now holds {kind_of(kind)}.", True)
            for table, kinds in columns.items()
            for column, kind in kinds.items()
            if self._was_empty(table, column) and kind_of(kind) not in ("numbers", None)
        ]
        symbols = {**self.data, **given}  # A table that is kept may be joined to one that is new.
        with measured(self.outline, symbols, {**self.columns, **columns}, self._runtime, self.setup) as tables:
            return [*filled, *content_changes(self.outline, self._profile, tables)]

    def _steps(
        self, given: Mapping[str, Any], columns: Columns, accept: bool, session: Session
    ) -> Steps[CodeResult[T]]:
        run = with_sandbox(Run(session, "Program", Budget(Limits())), self._runtime, self._complete(given))
        # Any data counts as new, since even the very same object may have been changed in place.
        flow = self._on_new_data(run, given, columns, accept) if data_among(given) else self._flow(run, checks=True)
        result: CodeResult[T] = yield from take_step(Step("", Delegate(run, flow), run))
        return result

    def _on_new_data(self, run: Run, given: Mapping[str, Any], columns: Columns, accept: bool) -> Flow[CodeResult[T]]:
        if refusal := (yield from Compute(lambda: self._refusal(columns))):
            return self._result(Execution(error=refusal))
        changes = yield from Compute(lambda: self._changes(given, columns))
        if not accept and (texts := [change.text for change in changes if change.matters]):
            error = ExecutionError(ErrorCode.INVALID_INPUT, CHANGED_CONTENTS, "\n".join(texts))
            return self._result(Execution(error=error))
        result = yield from self._flow(run, checks=True)
        warnings = [*(change.text for change in changes), *result.warnings]
        if not result.error and isinstance(findings := result.answer, Findings):
            warnings += [OLD_TITLES] if findings.tables or result.artifacts else []
            printed = result.stdout.replace(findings.text, "").lstrip("\n")
            result = replace(result, stdout=printed, _value=cast("T", without_old_words(findings, self.outline)))
        if not result.error and has_old_words(result.answer, result.stdout, self.outline):
            warnings.append(OLD_WORDS)
        return replace(result, warnings=tuple(warnings))

    def _refusal(self, columns: Columns) -> ExecutionError | None:
        before = {
            table: {column: "" if self._was_empty(table, column) else kind for column, kind in kinds.items()}
            for table, kinds in self._columns.items()
        }
        if texts := [change.text for change in column_changes(self.outline, before, columns) if change.matters]:
            return ExecutionError(ErrorCode.INVALID_INPUT, "ChangedColumns", " ".join(texts))
        if reason := self.why_typed_in:
            advice = "It would be wrong for new data. Ask again with reusable=True, or --save."
            return ExecutionError(ErrorCode.VALIDATION_ERROR, "TypedIn", f"{reason} {advice}")
        return None

    def _flow(self, run: Run, *, checks: bool) -> Flow[CodeResult[T]]:
        workspace, variable = Workspace(self.seed, run.session.journal_format), "result" if self.reads_result else None
        checks = checks and self.language == "python"
        return self._result((yield from workspace.try_code(run, self.code, variable=variable, checks=checks)))

    def _result(self, execution: Execution) -> CodeResult[T]:
        value, error = None, execution.error
        try:
            value = None if error else answer_of(execution, self.output, LANGUAGES[self.language])
        except ParseError as refusal:
            error = wrong_result(refusal)
        status = CodeStatus.FAILURE if error else CodeStatus.SUCCESS
        attempt = Attempt(status, "", self.code, execution.stdout, error)
        return CodeResult(
            status,
            self.code,
            (attempt,),
            execution.stdout,
            execution.artifacts,
            question=self.question,
            language=self.language,
            warnings=tuple(each.message for each in execution.suspicions),
            _stdout_alone=execution.stdout_alone,
            _value=value,
            _program=self,
        )

    def _complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # A misspelt name would leave the old data in place, and give the old answer.
        if unknown := given.keys() - set(self.inputs):
            raise ConfigurationError(
                f"The program has no input {min(unknown)!r}. Its inputs are: {', '.join(self.inputs) or 'none'}."
            )
        symbols = {**self.data, **given}
        if absent := set(self.inputs) - symbols.keys():
            tree = parse_quietly(self.outline)
            if needed := sorted(absent & names_read(tree) if tree else ()):
                raise ConfigurationError(f"The program needs {', '.join(needed)}: call run({needed[0]}=...).")
        return symbols
