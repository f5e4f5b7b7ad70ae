"""A sandbox whose state is always that of the code that was kept."""

from __future__ import annotations

import copy
import hashlib
import re
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from codeagent.agents.code.host_calls import CallServer, NewCalls, RanDifferently
from codeagent.agents.code.language import language_of
from codeagent.agents.code.ledger import CallRecord, Ledger, Recording
from codeagent.agents.code.provenance import ShownNumbers
from codeagent.core.effects import (
    CloseSandbox,
    Emit,
    FingerprintSandbox,
    Flow,
    ForkSandbox,
    OpenSandbox,
    RunCode,
)
from codeagent.core.errors import ConfigurationError, ErrorCode, SandboxLost
from codeagent.core.events import CodeEnded, CodeStarted
from codeagent.core.execution import Artifact, Execution, ExecutionError, SandboxSource, Suspicion
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.sandbox.symbols import host_functions
from codeagent_guest.wire.types import Handle

STATE_LOST = "StateLost"
MOST_LOST_CODE = 1200

_NOT_RECORDED: dict[str, str] = {}
_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}\b")


@dataclass(slots=True)
class Cell:
    """A piece of code that ran. `names` are all that are defined after it, and `calls` the host calls that it made.

    `output_hash` and `fingerprint` tell whether a rerun did the same.
    """

    code: str
    names: frozenset[str]
    calls: list[CallRecord] = field(default_factory=list)
    stdout: str = ""
    artifacts: tuple[Artifact, ...] = ()
    output_hash: int = 0
    has_preview: bool = False
    fingerprint: dict[str, str] | None = None
    is_checkpointed: bool = False
    checks: bool = False
    suspicions: tuple[Suspicion, ...] = ()


@dataclass(slots=True)
class Mark:
    """A state to come back to. Its `count` of cells goes down if some of them are lost."""

    count: int


@dataclass(frozen=True, slots=True)
class _Trial:
    """Code that is neither kept nor discarded yet."""

    cell: Cell
    calls: NewCalls


class _CellsLost(Exception):
    """Cells have been thrown away, since they ran differently. The message is for the model."""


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

    To undo code, the sandbox is replaced by a fork of a snapshot. Cells that no snapshot holds, because forking was
    unsafe or the run was resumed, are run again and must do exactly what they did before.
    """

    def __init__(self, seed: int, journal_format: int | None = None) -> None:
        self.seed = seed
        self.cells: list[Cell] = []
        self.numbers = ShownNumbers()
        self.lost_code = ""  # Of earlier tasks, the latest first.
        self.judged: dict[Hashable, Any] = {}  # What a row model has said, so that it is asked each thing once.
        self._may_be_resumed = journal_format is not None
        # A journal of format 1 has no snapshots and its reruns were not verified. Its steps must come out the same.
        self._follows_format_1 = journal_format == 1
        self._discarded: list[CallRecord] = []
        self._failed_iterators: set[str] = set()
        self._trial: _Trial | None = None
        self._live: str | None = None
        self._is_current = False  # Whether the live sandbox holds exactly what the cells made.
        self._snapshots: dict[int, str] = {}  # By the number of cells that each holds.
        self._borrowed: frozenset[str] = frozenset()  # The snapshots that a branch shares, and must not close.
        self._marks: list[Mark] = []
        self._to_close: list[str] = []
        self._settled = 0

    @property
    def discarded_calls(self) -> list[CallRecord]:
        """The host calls of code that was thrown away. The same calls get the same results and are not repeated."""
        calls = self._trial.calls.ledger.after_failure(self._trial.calls.made) if self._trial else self._discarded
        return [record for record in calls if not self._has_failed(record.outcome.value)]

    @property
    def names(self) -> frozenset[str]:
        return self.cells[-1].names if self.cells else frozenset()

    @property
    def new_cells(self) -> list[Cell]:
        """Those of the present task."""
        return self.cells[self._settled :]

    def try_code(
        self,
        run: Run,
        code: str,
        *,
        preview: bool = False,
        variable: str | None = "result",
        checks: bool = False,
        shown: str | None = None,
    ) -> Flow[Execution]:
        """Events hold `shown` in place of the code. If that is empty, there are none."""
        self._discarded, self._trial = self.discarded_calls, None
        cell = Cell(code, self.names | language_of(run).names_defined(code), has_preview=preview, checks=checks)
        ledger = Ledger(self._discarded, run.tools, lenient=self._follows_format_1, context=run.session.context)
        trial = _Trial(cell, NewCalls(ledger, cell.calls))

        has_started = False
        while True:
            try:
                sandbox = yield from self._ready(run)
                if not has_started:
                    self._trial, has_started = trial, True
                    if shown != "":
                        yield Emit(CodeStarted(shown or code, language_of(run).name))
                self._is_current = False
                # The cell has calls already if its sandbox was lost halfway, as in a pause for approval.
                start = RunCode(code, variable, preview, checks=checks, sandbox=sandbox)
                execution = yield from CallServer(
                    run, start, Recording(cell.calls), self._failed_iterators, trial.calls
                ).execute()
            except SandboxLost:
                self._note_loss()
                continue
            except _CellsLost as loss:
                execution = _state_lost(f"Your code was not run. {loss}")
            except RanDifferently as difference:
                execution = _state_lost(f"Your code was interrupted and had to run again, and {difference}.")
            break
        if has_started and shown != "":
            yield Emit(CodeEnded(execution))
        cell.stdout, cell.artifacts, cell.suspicions = execution.stdout, execution.artifacts, execution.suspicions
        cell.output_hash = _output_hash(cell, execution)
        return execution

    def keep(self) -> None:
        assert self._trial, "try_code comes before keep"
        self.cells.append(self._trial.cell)
        self._discarded, self._trial, self._is_current = self._trial.calls.ledger.unclaimed(), None, True

    def checkpoint(self) -> Flow[None]:
        """Prepare for coming back to this state. `try_code` does so too, but a crash may come before it."""
        if not (self._is_current and self._live and self.cells) or (cell := self.cells[-1]).is_checkpointed:
            return
        if self._follows_format_1:
            cell.fingerprint, cell.is_checkpointed = _NOT_RECORDED, True
            return
        try:
            if snapshot := (yield from ForkSandbox(self._live)):
                self._drop_snapshots(lambda count: Mark(count) not in self._marks)
                self._snapshots[len(self.cells)] = snapshot
            if self._may_be_resumed or not snapshot:
                yield from self._note_variables(self._live)
            cell.is_checkpointed = True
        except SandboxLost:
            self._note_loss()

    def verify(self, run: Run) -> Flow[str]:
        """Make sure that the cells still give their variables, and note those for another process. Gives any loss."""
        try:
            sandbox = yield from self._ready(run)
            if self.cells and self.cells[-1].fingerprint is None:
                yield from self._note_variables(sandbox)
        except SandboxLost:
            self._note_loss()
            return (yield from self.verify(run))
        except _CellsLost as loss:
            return str(loss)
        return ""

    def branch(self) -> Workspace:
        """An independent workspace that starts from this one's snapshot. `merge` takes it back."""
        branch = copy.copy(self)
        branch.cells, branch.numbers = list(map(replace, self.cells)), copy.deepcopy(self.numbers)
        branch.judged, branch._failed_iterators = dict(self.judged), set(self._failed_iterators)
        branch._snapshots, branch._borrowed = dict(self._snapshots), frozenset(self._snapshots.values())
        branch._discarded, branch._trial, branch._live, branch._is_current = self.discarded_calls, None, None, False
        branch._marks, branch._to_close = [Mark(len(self.cells))], []
        return branch

    def merge(self, branches: Sequence[Workspace], chosen: Workspace | None) -> None:
        """Go on as the `chosen` branch, or else as before. The sandboxes that only the others hold become unused."""
        held = {handle for each in (self, *branches) for handle in (*each._sandboxes, *each._to_close)}
        if chosen:
            for mark in self._marks:
                mark.count = min(mark.count, chosen._marks[0].count)
            vars(self).update(vars(chosen), _marks=self._marks, _borrowed=self._borrowed)
        self._to_close = list(held - self._sandboxes)

    def close_unused(self) -> Flow[None]:
        while self._to_close:
            yield CloseSandbox(self._to_close.pop())

    def mark(self) -> Mark:
        """The snapshot of this state is kept until the task ends."""
        self._marks.append(mark := Mark(len(self.cells)))
        return mark

    def advance_marks(self) -> None:
        """Keep the present cells through any restart or failed task."""
        for mark in self._marks:
            mark.count = len(self.cells)

    def rewind(self, cell_count: int) -> None:
        """Throw away all but the first cells."""
        calls = (record for cell in self.cells[cell_count:] for record in cell.calls)
        undone = [record for record in calls if record.outcome.may_have_taken_effect]
        self._discarded, self._trial = [*undone, *self.discarded_calls], None
        self._is_current = self._is_current and len(self.cells) <= cell_count
        self._settled = min(self._settled, cell_count)
        for mark in self._marks:
            mark.count = min(mark.count, cell_count)
        self._drop_snapshots(lambda count: count > cell_count)
        del self.cells[cell_count:]

    def settle(self, cell_count: int) -> None:
        """End a task, keeping the first cells. The next task's calls are new ones, and are really made."""
        self.rewind(cell_count)
        for cell in self.new_cells:
            cell.stdout, cell.artifacts = "", ()
        latest = max(self._snapshots, default=0)
        self._drop_snapshots(lambda count: count < latest)
        self._discarded, self._marks, self._settled = [], [], len(self.cells)

    @property
    def _sandboxes(self) -> set[str]:
        return {*self._snapshots.values(), *filter(None, [self._live])}

    def _note_variables(self, sandbox: str) -> Flow[None]:
        self._is_current = False  # Until it is done, since cancelling the run now would close the sandbox.
        self.cells[-1].fingerprint = yield from FingerprintSandbox(sandbox)
        self._is_current = True

    def _ready(self, run: Run) -> Flow[str]:
        """A sandbox that holds what the cells made, and that can be given up."""
        while True:
            yield from self.checkpoint()
            if not self._is_current and self._live:
                self._to_close.append(self._live)
                self._live = None
            yield from self.close_unused()
            if self._is_current and self._live:
                return self._live
            yield from self._restore(run)

    def _restore(self, run: Run) -> Flow[None]:
        held = max(self._snapshots, default=0)
        with suppress(SandboxLost):
            self._live = yield from ForkSandbox(self._snapshots[held]) if held else OpenSandbox(self.seed)
        if self._live is None:
            self._drop_snapshots(lambda count: count == held)
            return
        trusted = held  # How many cells are known to be as they were.
        try:
            for number, cell in enumerate(self.cells[held:], held + 1):
                yield from self._rerun(run, cell, self._live)
                trusted = trusted if cell.fingerprint is None else number
            if trusted < len(self.cells):
                raise RanDifferently("its sandbox ended before its variables were noted")
        except RanDifferently as difference:
            lost = clip("\n".join(cell.code for cell in self.cells[trusted:]), MOST_LOST_CODE)
            settled = [cell.code for cell in reversed(self.cells[trusted : self._settled])]
            self.lost_code = "\n".join([*settled, self.lost_code]).strip()
            self.rewind(trusted)
            raise _CellsLost(
                f"Earlier code had to run again, and {difference}, so what it made is gone "
                f"and what it printed no longer holds:\n{lost}"
            ) from None
        self._is_current = True

    def _rerun(self, run: Run, cell: Cell, sandbox: str) -> Flow[None]:
        start = RunCode(cell.code, preview=True, quiet=True, checks=cell.checks, sandbox=sandbox)
        recording = Recording(cell.calls, lenient=self._follows_format_1)
        execution = yield from CallServer(run, start, recording, self._failed_iterators).execute()
        if execution.error:
            raise RanDifferently("it failed")
        if _output_hash(cell, execution) != cell.output_hash and not self._follows_format_1:
            raise RanDifferently("it printed something else")
        if cell.fingerprint is not None and cell.fingerprint is not _NOT_RECORDED:
            now = yield from FingerprintSandbox(sandbox)
            if changed := sorted({name for name, _ in now.items() ^ cell.fingerprint.items()}):
                raise RanDifferently(f"{clip(', '.join(changed), 300)} came out differently")

    def _has_failed(self, result: object) -> bool:
        """A call whose iterator failed is made again, like any call that failed."""
        return isinstance(result, Handle) and result.key in self._failed_iterators

    def _note_loss(self) -> None:
        """The live sandbox is gone. If that is because the run was resumed, its further steps are new ones."""
        self._is_current = self._follows_format_1 = False

    def _drop_snapshots(self, is_unwanted: Callable[[int], bool]) -> None:
        dropped = [self._snapshots.pop(count) for count in list(self._snapshots) if is_unwanted(count)]
        self._to_close += [handle for handle in dropped if handle not in self._borrowed]


def _state_lost(message: str) -> Execution:
    return Execution(error=ExecutionError(ErrorCode.SANDBOX_EXECUTION_FAILED, STATE_LOST, message))


def _output_hash(cell: Cell, execution: Execution) -> int:
    """Memory addresses are left out, since they differ between runs of the same code."""
    text = _ADDRESS.sub("", execution.stdout + (execution.preview if cell.has_preview else ""))
    return zlib.crc32(text.encode(errors="replace"))
