"""A sandbox whose state is always that of the code that was kept."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from codeagent.agents.code.language import language_of
from codeagent.agents.code.ledger import CallRecord, Ledger, Recording
from codeagent.agents.code.provenance import ShownNumbers
from codeagent.core.effects import CloseSandbox, ContinueCode, Emit, Flow, OpenSandbox, RunCode
from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.core.events import CodeEnded, CodeStarted
from codeagent.core.execution import Artifact, CallOutcome, Execution, ExecutionError, HostCall, SandboxSource
from codeagent.core.response import ToolUse
from codeagent.core.run import Run
from codeagent.sandbox.symbols import host_functions, symbol_kind
from codeagent.tools.calls import use_tool


@dataclass(frozen=True, slots=True)
class Cell:
    """A piece of code that ran, with the names that it defines, the host calls that it made and its output."""

    code: str
    names: set[str]
    calls: tuple[CallRecord, ...] = ()
    stdout: str = ""
    artifacts: tuple[Artifact, ...] = ()


@dataclass(frozen=True, slots=True)
class _Trial:
    cell: Cell
    ledger: Ledger
    made: list[CallRecord]


def with_sandbox(run: Run, runtime: SandboxSource, symbols: Mapping[str, Any]) -> Run:
    """A run whose sandboxes hold the symbols and the run's tools. Each function among them is a tool of that run."""
    tools = {name.replace("-", "_"): tool for name, tool in run.tools.items()}
    if clash := tools.keys() & symbols.keys():
        raise ConfigurationError(f"{min(clash)!r} is the name of both a tool and a symbol. Rename one.")
    symbols = {**symbols, **tools}
    return run.child(runtime=runtime, symbols=symbols, tools=dict(host_functions(symbols)))


def seed_of(run: Run) -> int:
    """Taken from the run's id, so that a resumed run draws the same random numbers."""
    if run.session.seed is not None:
        return run.session.seed
    return int.from_bytes(hashlib.sha256(run.session.run_id.encode()).digest()[:4])


class Workspace:
    """After `try_code`, `keep` makes that code one of the `cells`. Otherwise the next code starts without it.

    To undo code, a fresh sandbox reruns the cells, with the same seed and with host calls answered from the record.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.cells: list[Cell] = []
        self.numbers = ShownNumbers()
        self._discarded: list[CallRecord] = []
        self._trial: _Trial | None = None
        self._sandbox: str | None = None
        self._is_current = False

    @property
    def discarded_calls(self) -> list[CallRecord]:
        """The host calls of code that was thrown away. The same calls get the same results and are not repeated."""
        return self._trial.ledger.after_failure(self._trial.made) if self._trial else self._discarded

    @property
    def names(self) -> set[str]:
        return {name for cell in self.cells for name in cell.names}

    def try_code(
        self, run: Run, code: str, *, preview: bool = False, variable: str | None = "result"
    ) -> Flow[Execution]:
        self._discarded, self._trial = self.discarded_calls, None
        if not self._is_current and (lost := (yield from self._restore())):
            return Execution(error=lost)
        assert self._sandbox
        ledger, calls = Ledger(self._discarded, run.tools), []
        self._is_current = False
        self._trial = trial = _Trial(Cell(code, language_of(run).names_defined(code)), ledger, made=[])

        def serve(call: HostCall) -> Flow[CallOutcome]:
            if (outcome := ledger.claim(call)) is None:
                # A copy, since the function may change its arguments and the record must still match.
                use = ToolUse(f"host_{len(run.log.tool_uses) + 1}", call.name, *copy.deepcopy((call.args, call.kwargs)))
                outcome = _copied((yield from use_tool(run, use)))
                trial.made.append(CallRecord(call, outcome))
            calls.append(CallRecord(call, outcome))
            return outcome

        yield Emit(CodeStarted(code))
        execution = yield from _execute(RunCode(code, variable, preview, sandbox=self._sandbox), serve)
        yield Emit(CodeEnded(execution))
        self._trial = replace(
            trial, cell=replace(trial.cell, calls=tuple(calls), stdout=execution.stdout, artifacts=execution.artifacts)
        )
        return execution

    def keep(self) -> None:
        assert self._trial, "try_code comes before keep"
        self.cells.append(self._trial.cell)
        self._discarded, self._trial, self._is_current = self._trial.ledger.unclaimed(), None, True

    def rewind(self, cell_count: int) -> None:
        """Throw away all but the first cells."""
        undone = [
            record for cell in self.cells[cell_count:] for record in cell.calls if record.outcome.may_have_taken_effect
        ]
        self._discarded, self._trial = [*undone, *self.discarded_calls], None
        self._is_current = self._is_current and len(self.cells) <= cell_count
        del self.cells[cell_count:]

    def settle(self, cell_count: int) -> None:
        """End a task, keeping the first cells. The next task's calls are new ones, and are really made."""
        self.rewind(cell_count)
        self._discarded = []
        self.cells = [replace(cell, stdout="", artifacts=()) for cell in self.cells]

    def _restore(self) -> Flow[ExecutionError | None]:
        if self._sandbox:
            yield CloseSandbox(self._sandbox)
        self._sandbox = yield from OpenSandbox(self.seed)
        for number, cell in enumerate(self.cells):
            if not (yield from _rerun(cell, self._sandbox)):
                self.rewind(number)
                message = f"Earlier code ran differently a second time, so what it made is gone:\n{cell.code}"
                return ExecutionError(ErrorCode.SANDBOX_EXECUTION_FAILED, "StateLost", message)
        return None


def _execute(start: RunCode, serve: Callable[[HostCall], Flow[CallOutcome]]) -> Flow[Execution]:
    progress = yield from start
    while isinstance(progress, HostCall):
        progress = yield from ContinueCode((yield from serve(progress)), sandbox=start.sandbox)
    return progress


def _rerun(cell: Cell, sandbox: str) -> Flow[bool]:
    recording = Recording(cell.calls)
    progress = yield from RunCode(cell.code, preview=True, quiet=True, sandbox=sandbox)
    while isinstance(progress, HostCall):
        if (outcome := recording.take(progress)) is None:
            return False
        progress = yield from ContinueCode(outcome, quiet=True, sandbox=sandbox)
    return progress.error is None and not recording.left


def _copied(outcome: CallOutcome) -> CallOutcome:
    """A function may return a list of its own and change it later."""
    try:
        return copy.deepcopy(outcome) if symbol_kind(outcome.value) == "data" else outcome
    except Exception:  # What cannot be copied is not data, and the sandbox will refuse it.
        return outcome
