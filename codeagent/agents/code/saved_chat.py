"""A conversation as a JSON file: its history, the code that makes its variables again, and what has changed since.

The file is data. Its code runs only in a sandbox, and its values are read as a sandbox's are.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from codeagent.agents.code.ledger import CallRecord
from codeagent.agents.code.program import data_among
from codeagent.agents.code.report.entries import Entry
from codeagent.agents.code.workspace import Cell, Workspace
from codeagent.core.effects import Flow
from codeagent.core.errors import InputError
from codeagent.core.execution import CallOutcome, HostCall, Suspicion
from codeagent.core.history import History
from codeagent.core.response import ToolUse
from codeagent.core.run import Run
from codeagent.core.text import clip
from codeagent.data import Origin
from codeagent.identity import fingerprint
from codeagent.sandbox.values import Malformed, NotData, dumps, dumps_for_guest, loads, loads_for_guest
from codeagent.tools.calls import vetted_use
from codeagent.typed.equality import same_value
from codeagent_guest.wire.types import Handle

FORMAT = 1

MOST_QUERIES = 20


@dataclass(frozen=True)
class Exchange:
    """A question and what came of it. Its code is the workspace's cells from `start` up to `end`, unless since lost."""

    entry: Entry
    start: int
    end: int


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: bytes
    ticket: int
    value: bytes
    error_type: str | None
    error_message: str


@dataclass(frozen=True)
class _Cell:
    code: str
    names: list[str]
    calls: list[_Call]
    output_hash: int
    has_preview: bool
    fingerprint: dict[str, str] | None
    checks: bool
    suspicions: tuple[Suspicion, ...]


@dataclass(frozen=True)
class SavedChat:
    """`data` has a hash of each data symbol, and `script` is the program of the latest answer."""

    __pydantic_config__ = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    format: int = FORMAT
    private: bool = False
    origins: dict[str, dict[str, Any]] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=History)
    exchanges: tuple[Exchange, ...] = ()
    script: str = ""
    seed: int = 0
    cells: tuple[_Cell, ...] = ()
    numbers: dict[str, list[float]] = field(default_factory=dict)
    lost_code: str = ""

    @classmethod
    def read(cls, path: str | Path) -> SavedChat:
        try:
            data = json.loads(Path(path).expanduser().read_bytes())
            if not isinstance(data, dict) or not {"format", "exchanges"} <= data.keys():
                raise ValueError("it has no questions")
            if (version := data["format"]) != FORMAT:
                raise InputError(f"{path} has format {version!r}, and this codeagent reads {FORMAT}. Upgrade it.")
            return TypeAdapter(cls).validate_python(data)
        except OSError as error:
            raise InputError(f"Cannot read {path} ({error.strerror}).") from error
        except (ValueError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is no saved conversation, or is damaged ({cause}).") from None

    def to_bytes(self) -> bytes:
        return json.dumps(TypeAdapter(SavedChat).dump_python(self), default=_as_json, indent=1).encode()

    @property
    def sources(self) -> dict[str, Origin]:
        return {name: Origin.from_dict(origin) for name, origin in self.origins.items()}

    def holding(self, workspace: Workspace) -> SavedChat:
        numbers = {name.lstrip("_"): sorted(each) for name, each in vars(workspace.numbers).items()}
        cells = tuple(map(_saved_cell, workspace.cells))
        return replace(self, seed=workspace.seed, cells=cells, numbers=numbers, lost_code=workspace.lost_code)

    def workspace(self) -> Workspace:
        """It has no sandbox yet. Its first use runs the cells again, and answers their host calls from the record."""
        workspace = Workspace(self.seed)
        for name, numbers in vars(workspace.numbers).items():
            numbers.update(self.numbers.get(name.lstrip("_"), ()))
        try:
            workspace.cells += map(_restored_cell, self.cells)
        except (Malformed, TypeError, ValueError) as error:
            raise InputError(f"A host call in the saved conversation is damaged ({error}).") from None
        workspace.lost_code = self.lost_code
        workspace.settle(len(workspace.cells))
        return workspace


def _as_json(value: bytes) -> str:
    """pydantic's own JSON refuses half of a surrogate pair, which a file's name or a terminal's input may hold."""
    return base64.urlsafe_b64encode(value).decode()


def _saved_cell(cell: Cell) -> _Cell:
    noted = (cell.output_hash, cell.has_preview, cell.fingerprint, cell.checks, cell.suspicions)
    return _Cell(cell.code, sorted(cell.names), list(_saved_calls(cell.calls)), *noted)


def _saved_calls(records: Sequence[CallRecord]) -> Iterator[_Call]:
    """An iterator ends with its process. Code that lacks the record of a call counts as having run differently."""
    for record in records:
        call, outcome = record.call, record.outcome
        try:
            arguments, value = dumps([call.args, call.kwargs]), dumps_for_guest(outcome.value)
        except NotData:
            continue
        if not isinstance(outcome.value, Handle):
            yield _Call(call.name, arguments, call.ticket, value, outcome.error_type, outcome.error_message)


def _restored_cell(saved: _Cell) -> Cell:
    calls = []
    for each in saved.calls:
        args, kwargs = loads(each.arguments)
        outcome = CallOutcome(loads_for_guest(each.value), each.error_type, each.error_message)
        calls.append(CallRecord(HostCall(each.name, tuple(args), dict(kwargs), each.ticket), outcome))
    fields: dict[str, Any] = {**vars(saved), "names": frozenset(saved.names), "calls": calls}
    return Cell(**fields)


def data_hashes(symbols: Mapping[str, Any]) -> dict[str, str]:
    hashes = {}
    for name, value in data_among(symbols).items():
        with suppress(Exception):  # Replaying the code still compares what cannot be hashed here.
            hashes[name] = fingerprint(value).hex()
    return hashes


def changed_data(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = [name for name in before if before[name] != now.get(name)]
    return [f"The data in {clip(', '.join(names), 300)} has changed since the conversation was saved."] if names else []


def changed_queries(workspace: Workspace, run: Run) -> Flow[list[str]]:
    """The variables were made from recorded rows, so the databases are asked whether they still give those."""
    records = (record for cell in workspace.cells for record in cell.calls if not record.outcome.error_type)
    queries = [each for each in records if each.call.name.endswith(".sql") and not run.has_side_effects(each.call.name)]
    changed: list[str] = []
    for number, record in enumerate(queries[-MOST_QUERIES:], 1):
        call = record.call
        if (database := call.name.removesuffix(".sql")) not in changed:
            outcome = yield from (
                yield from vetted_use(run, ToolUse(f"again_{number}", call.name, call.args, call.kwargs))
            )
            changed += [] if same_value(outcome.value, record.outcome.value) else [database]
    return [
        f"{name} now gives other rows for an earlier query. The variables hold the earlier rows." for name in changed
    ]
