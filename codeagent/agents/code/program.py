"""Code that gave an answer, to be run again with no model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from codeagent.agents.code.columns import Columns, column_changes, columns_of
from codeagent.agents.code.result import Attempt, CodeResult, CodeStatus
from codeagent.agents.code.syntax import names_read, parse_quietly
from codeagent.agents.code.typed_in import why_typed_in
from codeagent.agents.code.workspace import Workspace, offer_symbols
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.effects import Delegate, Flow
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, ParseError
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.interpreter import take_step
from codeagent.core.limits import Budget, Limits
from codeagent.core.run import Run, Session, Step
from codeagent.data import Inputs, Origin
from codeagent.data.saving import write_file
from codeagent.sandbox import Runtime, default_runtime
from codeagent.sandbox.symbols import symbol_kind
from codeagent.typed.convert import code_output_type, convert, require_present
from codeagent.typed.output import OutputType

T = TypeVar("T")


def answer_of(execution: Execution, output: OutputType[T] | None) -> Any:
    """The value of a clean run, as the caller's type. Raises `ParseError`."""
    if output is None:
        require_present(execution.value)
        return execution.value
    if not execution.assigned:
        raise ParseError("The code assigned nothing to `result`.")
    return convert(execution.value, output)


def wrong_result(error: ParseError) -> ExecutionError:
    return ExecutionError(error.code, "WrongResult", error.message)


@dataclass(frozen=True)
class Program(Generic[T]):
    """A script, the names of its `inputs`, and its output type.

    It keeps the `data` it was written for, but no host function: those have effects, so each run is handed them.
    Without `reads_result`, the answer is the script's last expression. `copied` are the numbers that the model took
    from the data's output. `origins`, `columns` and `libraries` say what it was written for.
    """

    code: str
    inputs: tuple[str, ...] = ()
    output: OutputType[T] | None = None
    data: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    runtime: Runtime | None = field(default=None, repr=False, compare=False)
    seed: int = 0
    reads_result: bool = True
    question: str = ""
    copied: frozenset[float] = field(default=frozenset(), repr=False)
    origins: Mapping[str, Origin] = field(default_factory=dict, repr=False, compare=False)
    columns: Columns = field(default_factory=dict, repr=False, compare=False)
    libraries: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def written_for(cls, symbols: Mapping[str, Any], code: str, **settings: Any) -> Program[Any]:
        data = {name: value for name, value in symbols.items() if symbol_kind(value) in ("data", "path")}
        return cls(code, tuple(symbols), data=data, **settings)

    @classmethod
    def load(cls, path: str | Path, output_type: Any = None, *, runtime: Runtime | None = None) -> Program[Any]:
        """Read a saved script, without running it. With no `output_type`, the recorded one applies."""
        try:
            return cls.from_script(Path(path).expanduser().read_text("utf-8-sig"), output_type, runtime=runtime)
        except (InputError, OSError, UnicodeError, SyntaxError, RecursionError) as error:
            raise InputError(f"Cannot load {path}: {getattr(error, 'strerror', None) or error}") from error

    @classmethod
    def from_script(cls, text: str, output_type: Any = None, *, runtime: Runtime | None = None) -> Program[Any]:
        from codeagent.agents.code.script import from_script

        chosen: dict[str, Any] = {} if output_type is None else {"output": code_output_type(output_type)}
        return cls(**from_script(text) | chosen, runtime=runtime)

    def save(self, path: str | Path, *, overwrite: bool = False) -> Path:
        """Write it as a readable script. The data is not saved."""
        return write_file(path, self.script.encode(), overwrite=overwrite)

    @property
    def script(self) -> str:
        from codeagent.agents.code.script import to_script

        return to_script(self, self.libraries or self._runtime.libraries)

    @property
    def table_columns(self) -> Columns:
        return {**columns_of(self.data), **self.columns}

    @property
    def why_typed_in(self) -> str:
        """Empty if the answer is computed from the inputs, and so holds for other data too."""
        return why_typed_in(self.code, self.inputs, self.copied, reads_result=self.reads_result)

    def differences(self, inputs: Inputs) -> list[str]:
        """What has changed since it was written, and does not stop it from running."""
        changes = column_changes(self.code, self.table_columns, inputs.columns)
        now = self._runtime.libraries
        return [f"{change.text} The script does not name it." for change in changes if not change.matters] + [
            f"The script was written with {name} {version}, and runs with {now[name]}."
            for name, version in self.libraries.items()
            if now.get(name, version).split(".")[:2] != version.split(".")[:2]
        ]

    def run(self, /, **symbols: Any) -> CodeResult[T]:
        """Run it in a fresh sandbox. If it fails, the result's status says so and reading its `value` raises.

        Given data, it fails without running if its answer is typed in, or a column that it uses is gone or retyped.
        """
        return self.run_on(Inputs(symbols, columns=columns_of(symbols)))

    def run_on(self, inputs: Inputs) -> CodeResult[T]:
        """The same, for files that have been read."""
        session = Session()
        return sync_driver.finish(self._steps(inputs, session), session.cancel)

    async def run_async(self, /, **symbols: Any) -> CodeResult[T]:
        session = Session()
        inputs = Inputs(symbols, columns=columns_of(symbols))
        return await async_driver.finish(self._steps(inputs, session), session.cancel)

    def subflow(self, symbols: Mapping[str, Any], parent: Run) -> Flow[CodeResult[T]]:
        """Run it as a part of an agent's flow, with no check of the inputs."""
        run = Run(parent.session, parent.agent, {}, parent.budget, parent.depth + 1, layers=parent.layers)
        return (yield from Delegate(run, self._flow(symbols, run)))

    @property
    def _runtime(self) -> Runtime:
        return self.runtime or default_runtime()

    def _steps(self, inputs: Inputs, session: Session) -> Steps[CodeResult[T]]:
        self._complete(inputs.symbols)
        if refusal := self._refusal(inputs):
            return self._result(Execution(error=refusal))
        run = Run(session, "Program", {}, Budget(Limits()))
        result: CodeResult[T] = yield from take_step(Step("", Delegate(run, self._flow(inputs.symbols, run)), run))
        return result

    def _refusal(self, inputs: Inputs) -> ExecutionError | None:
        # Even the very same object may have been changed in place.
        if not any(symbol_kind(value) in ("data", "path") for value in inputs.symbols.values()):
            return None
        changes = column_changes(self.code, self.table_columns, inputs.columns)
        if texts := [change.text for change in changes if change.matters]:
            return ExecutionError(ErrorCode.INVALID_INPUT, "ChangedColumns", " ".join(texts))
        if reason := self.why_typed_in:
            advice = "It would be wrong for new data. Ask again with reusable=True, or --save."
            return ExecutionError(ErrorCode.VALIDATION_ERROR, "TypedIn", f"{reason} {advice}")
        return None

    def _flow(self, symbols: Mapping[str, Any], run: Run) -> Flow[CodeResult[T]]:
        run.runtime = self._runtime
        offer_symbols(run, self._complete(symbols))
        variable = "result" if self.reads_result else None
        return self._result((yield from Workspace(self.seed).try_code(run, self.code, variable=variable)))

    def _result(self, execution: Execution) -> CodeResult[T]:
        value, error = None, execution.error
        try:
            value = None if error else answer_of(execution, self.output)
        except ParseError as refusal:
            error = wrong_result(refusal)
        status = CodeStatus.FAILURE if error else CodeStatus.SUCCESS
        attempt = Attempt(status, "", self.code, execution.stdout, error)
        return CodeResult(
            status, self.code, (attempt,), execution.stdout, execution.artifacts, _value=value, _program=self
        )

    def _complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # A misspelt name would leave the old data in place, and give the old answer.
        if unknown := given.keys() - set(self.inputs):
            raise ConfigurationError(
                f"The program has no input {min(unknown)!r}. Its inputs are: {', '.join(self.inputs) or 'none'}."
            )
        symbols = {**self.data, **given}
        if absent := set(self.inputs) - symbols.keys():
            tree = parse_quietly(self.code)
            if needed := sorted(absent & names_read(tree) if tree else ()):
                raise ConfigurationError(f"The program needs {', '.join(needed)}: call run({needed[0]}=...).")
        return symbols
