"""A sandbox whose state is always that of the steps that succeeded."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from codeagent.agents.code.ledger import CallRecord, Ledger, Recording
from codeagent.agents.code.syntax import as_one_script, names_bound, parse_quietly
from codeagent.agents.code.typed_in import ShownNumbers
from codeagent.core.effects import ContinueCode, Emit, Flow, OpenSandbox, RunCode
from codeagent.core.errors import ConfigurationError, ErrorCode
from codeagent.core.events import CodeEnded, CodeStarted
from codeagent.core.execution import Artifact, CallOutcome, Execution, ExecutionError, HostCall
from codeagent.core.response import ToolUse
from codeagent.core.run import Run
from codeagent.sandbox.symbols import host_functions, symbol_kind
from codeagent.tools.calls import use_tool


@dataclass(frozen=True, slots=True)
class Step:
    code: str
    calls: tuple[CallRecord, ...]
    stdout: str
    artifacts: tuple[Artifact, ...]


@dataclass(frozen=True, slots=True)
class _Trial:
    step: Step
    ledger: Ledger
    made: list[CallRecord]


def offer_symbols(run: Run, symbols: Mapping[str, Any]) -> None:
    """Put the symbols and the run's tools into its sandbox, and make each function among them a tool of the run."""
    tools = {name.replace("-", "_"): tool for name, tool in run.tools.items()}
    if clash := tools.keys() & symbols.keys():
        raise ConfigurationError(f"{min(clash)!r} is the name of both a tool and a symbol. Rename one.")
    run.symbols = {**symbols, **tools}
    run.tools = dict(host_functions(run.symbols))


def seed_of(run: Run) -> int:
    """Taken from the run's id, so that a resumed run draws the same random numbers."""
    if run.session.seed is not None:
        return run.session.seed
    return int.from_bytes(hashlib.sha256(run.session.run_id.encode()).digest()[:4])


class Workspace:
    """After `try_code`, `keep` makes that code one of the `steps`. Otherwise the next code starts without it.

    To undo code, a fresh sandbox reruns the steps, with the same seed and with host calls answered from the record.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.steps: list[Step] = []
        self.numbers = ShownNumbers()
        self._owed: list[CallRecord] = []
        self._trial: _Trial | None = None
        self._is_current = False

    @property
    def owed(self) -> list[CallRecord]:
        """The host calls of code that was thrown away. The same calls get the same results and are not repeated."""
        return self._trial.ledger.after_failure(self._trial.made) if self._trial else self._owed

    def script(self, *more: str) -> str:
        return as_one_script([*(step.code for step in self.steps), *more])

    def defined_names(self) -> set[str]:
        return {name for step in self.steps if (tree := parse_quietly(step.code)) for name in names_bound(tree)}

    def try_code(
        self, run: Run, code: str, *, preview: bool = False, variable: str | None = "result"
    ) -> Flow[Execution]:
        self._owed, self._trial = self.owed, None
        if not self._is_current and (lost := (yield from self._restore(run))):
            return Execution(error=lost)
        ledger, calls = Ledger(self._owed, run.tools), []
        self._is_current = False
        self._trial = trial = _Trial(Step(code, (), "", ()), ledger, made=[])

        def serve(call: HostCall) -> Flow[CallOutcome]:
            if (outcome := ledger.claim(call)) is None:
                # A copy, since the function may change its arguments and the record must still match.
                use = ToolUse(f"host_{len(run.tool_uses) + 1}", call.name, *copy.deepcopy((call.args, call.kwargs)))
                run.tool_uses.append(use)
                outcome = _snapshot((yield from use_tool(run, use)))
                trial.made.append(CallRecord(call, outcome))
            calls.append(CallRecord(call, outcome))
            return outcome

        yield Emit(CodeStarted(code))
        execution = yield from _execute(RunCode(code, variable, preview), serve)
        yield Emit(CodeEnded(execution))
        self._trial = replace(trial, step=Step(code, tuple(calls), execution.stdout, execution.artifacts))
        return execution

    def keep(self) -> None:
        assert self._trial, "try_code comes before keep"
        self.steps.append(self._trial.step)
        self._owed, self._trial, self._is_current = self._trial.ledger.unclaimed(), None, True

    def rewind(self, step_count: int) -> None:
        """Throw away all but the first steps."""
        undone = [record for step in self.steps[step_count:] for record in step.calls if record.may_have_taken_effect]
        self._owed, self._trial = [*undone, *self.owed], None
        self._is_current = self._is_current and len(self.steps) <= step_count
        del self.steps[step_count:]

    def settle(self, step_count: int) -> None:
        """End a task, keeping the first steps. The next task's calls are new ones, so none is owed to it."""
        self.rewind(step_count)
        self._owed = []
        self.steps = [replace(step, stdout="", artifacts=()) for step in self.steps]

    def _restore(self, run: Run) -> Flow[ExecutionError | None]:
        yield from OpenSandbox(self.seed)
        for number, step in enumerate(self.steps):
            if not (yield from _rerun(step)):
                self.rewind(number)
                message = f"Earlier code ran differently a second time, so what it made is gone:\n{step.code}"
                return ExecutionError(ErrorCode.SANDBOX_EXECUTION_FAILED, "StateLost", message)
        return None


def _execute(start: RunCode, serve: Callable[[HostCall], Flow[CallOutcome]]) -> Flow[Execution]:
    progress = yield from start
    while isinstance(progress, HostCall):
        progress = yield from ContinueCode((yield from serve(progress)), start.quiet)
    return progress


def _rerun(step: Step) -> Flow[bool]:
    recording = Recording(step.calls)
    progress = yield from RunCode(step.code, preview=True, quiet=True)
    while isinstance(progress, HostCall):
        if (outcome := recording.take(progress)) is None:
            return False
        progress = yield from ContinueCode(outcome, quiet=True)
    return progress.error is None and not recording.left


def _snapshot(outcome: CallOutcome) -> CallOutcome:
    """A function may return a list of its own and change it later."""
    try:
        return copy.deepcopy(outcome) if symbol_kind(outcome.value) == "data" else outcome
    except Exception:  # What cannot be copied is not data, and the sandbox will refuse it.
        return outcome
