"""Code that gave an answer, to be run again with no model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from codeagent.agents.code.result import Attempt, CodeResult, CodeStatus
from codeagent.agents.code.syntax import names_read, parse_quietly
from codeagent.agents.code.workspace import Workspace, offer_symbols
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.effects import Delegate, Flow
from codeagent.core.errors import ConfigurationError, ParseError
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.interpreter import take_step
from codeagent.core.limits import Budget, Limits
from codeagent.core.run import Run, Session, Step
from codeagent.sandbox import Runtime, default_runtime
from codeagent.sandbox.symbols import kind_of
from codeagent.typed.convert import convert, require_present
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
    Without `reads_result`, the answer is the script's last expression.
    """

    code: str
    inputs: tuple[str, ...] = ()
    output: OutputType[T] | None = None
    data: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    runtime: Runtime | None = field(default=None, repr=False, compare=False)
    seed: int = 0
    reads_result: bool = True

    @classmethod
    def written_for(cls, symbols: Mapping[str, Any], code: str, **settings: Any) -> Program[Any]:
        data = {name: value for name, value in symbols.items() if kind_of(value) in ("data", "path")}
        return cls(code, tuple(symbols), data=data, **settings)

    def run(self, /, **symbols: Any) -> CodeResult[T]:
        """Run it in a fresh sandbox. If it fails, the result's status says so and reading its `value` raises."""
        session = Session()
        return sync_driver.finish(self._steps(symbols, session), session.cancel)

    async def run_async(self, /, **symbols: Any) -> CodeResult[T]:
        session = Session()
        return await async_driver.finish(self._steps(symbols, session), session.cancel)

    def subflow(self, symbols: Mapping[str, Any], parent: Run) -> Flow[CodeResult[T]]:
        """The same, as a part of an agent's flow."""
        run = Run(parent.session, parent.agent, {}, parent.budget, parent.depth + 1, layers=parent.layers)
        return (yield from Delegate(run, self._flow(symbols, run)))

    def _steps(self, symbols: Mapping[str, Any], session: Session) -> Steps[CodeResult[T]]:
        run = Run(session, "Program", {}, Budget(Limits()))
        return take_step(Step("", Delegate(run, self._flow(symbols, run)), run))

    def _flow(self, symbols: Mapping[str, Any], run: Run) -> Flow[CodeResult[T]]:
        run.runtime = self.runtime or default_runtime()
        offer_symbols(run, self._complete(symbols))
        variable = "result" if self.reads_result else None
        execution = yield from Workspace(self.seed).try_code(run, self.code, variable=variable)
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
