"""The results file: one score a line, only ever added to, under a key made of all that determined it."""

from __future__ import annotations

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

from pydantic import TypeAdapter

from codeagent.agents.base import BaseAgent
from codeagent.agents.outline import outline_of
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.jsonable import jsonable
from codeagent.core.model import Model
from codeagent.core.records import field_values, is_record
from codeagent.data.finding import DEFINITIONS
from codeagent.identity import BatchIds, fingerprint, fingerprint_or_outline
from codeagent.learning.cases import Case
from codeagent.learning.metrics import Judge, Metric
from codeagent.learning.scores import Score, Verdict
from codeagent.models.registry import model_identity
from codeagent.tools import Tool
from codeagent.typed import OutputType

FORMAT = 2
_OPENING = b'{"codeagent_results": '
_OBSERVERS = {"on_event", "tracing", "store"}
_SCORE = TypeAdapter(Score)


class ResultsFile:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self._writing = threading.Lock()

    def read(self) -> dict[str, Score]:
        """The scores by key. It also makes the file, so that a bad path shows before any case is paid for."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                return dict(entry for number, line in enumerate(file, 1) for entry in self._entry(line, number))
        except OSError as error:
            raise InputError(f"Cannot keep results in {self.path} ({error.strerror}).") from error

    def add(self, key: str, score: Score) -> None:
        line = json.dumps({"codeagent_results": FORMAT, "key": key, **jsonable(score)}).encode() + b"\n"
        with self._writing, self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" + line if is_torn else line)

    def _entry(self, line: bytes, number: int) -> Iterator[tuple[str, Score]]:
        line = line.strip(b"\0 \r\n")  # A crash may leave zeros where the end should be.
        if not _OPENING.startswith(line[: len(_OPENING)]):
            raise InputError(f"{self.path} is not a results file (see line {number}). Name another with --results.")
        try:
            record = json.loads(line)
        except ValueError:  # Torn, so its case runs again.
            return
        if (found := record["codeagent_results"]) not in (1, FORMAT):
            raise InputError(f"{self.path} has format {found}, and this codeagent reads {FORMAT}. Upgrade codeagent.")
        if found == 1:
            record["value"] = float(record.get("verdict") == Verdict.RIGHT)
        try:
            yield record["key"], _SCORE.validate_python(record)
        except (KeyError, ValueError):
            raise InputError(f"Line {number} of {self.path} is damaged. Delete it to run its case again.") from None


def agent_keys(
    cases: Sequence[Case], agent: BaseAgent[Any, Any], options: Mapping[str, Any], metric: Metric | None
) -> list[str]:
    """As for a named batch, but whatever may make a run fail or recall something counts too, and so does all code."""
    scope = options.get("scope")
    given = {name: options.get(name) for name in ("limits", "symbols", "approver")}
    setup = {"agent": agent, "scope": scope, "metric": _metric_identity(metric), **given}
    key_of = BatchIds(_deciding(setup, scope), options.get("context"))
    try:
        return [key_of((case.question, case.expect, case.tolerance)) for case in cases]
    except Exception as error:  # Pickling may raise anything.
        raise ConfigurationError(f"A case cannot be compared with earlier results ({error}). Drop results=.") from None


def _deciding(value: Any, scope: str | None, within: tuple[int, ...] = ()) -> Any:
    """Plain data for a value. Each part is read on its own, so one that cannot be, such as a lock, hides no other."""
    if isinstance(value, str | int | float | None):
        return value
    if id(value) in within:
        return within.index(id(value))
    inner = partial(_deciding, scope=scope, within=(*within, id(value)))
    match value:
        case BaseAgent():
            memory: Any = value.long_term_memory
            return inner(value.deciding_settings()) | {
                "kind": inner([type(value), type(getattr(value, "runtime", None)), value.limits]),
                "hooks": inner([value.prompt_function, value.approver]),
                "more hooks": inner([getattr(value, name, None) for name in ("validator", "approve", "function")]),
                "version": value.prompts and value.prompts.in_force(scope),
                "lessons": value.insights and [(each.text, each.retired) for each in value.insights.lessons(scope)],
                "memories": inner([memory, hasattr(memory, "recent") and memory.recent(scope)]),
            }
        case Tool():
            return inner([value.name, value.description, value.requires_approval, value.timeout, value.function])
        case FunctionType() | MethodType() | partial():
            return inner(outline_of(value, widely=True))
        case OutputType():
            return [fingerprint_or_outline(value), inner(outline_of(value.annotation, widely=True))]
        case list() | tuple():
            return list(map(inner, value))
        case Mapping():
            return {repr(key): inner(each) for key, each in value.items()}
    if is_record(value) and not isinstance(value, Model):
        return inner([type(value), field_values(value)])
    return fingerprint_or_outline(value)


def _metric_identity(metric: Metric | None) -> Any:
    return metric.agent if isinstance(metric, Judge) else outline_of(metric, widely=True)


def keys_of(cases: Sequence[Case], model: Model, settings: Mapping[str, Any], metric: Metric | None) -> Iterator[str]:
    """A case that is listed twice is two trials, told apart by their order."""
    scoring = _metric_identity(metric)
    setup = [model_identity(model), _settings_identity({**settings, "metric": scoring} if metric else settings)]
    content_of, seen = cache(_content), Counter[str]()
    for case in cases:
        expect = sorted(map(repr, case.expect)) if isinstance(case.expect, set) else jsonable(case.expect)
        tables = [content_of(table) for table in case.tables]
        text = json.dumps([setup, case.question, tables, case.type, expect, case.tolerance], sort_keys=True)
        seen[text] += 1
        yield hashlib.sha256(f"{text}{seen[text]}".encode()).hexdigest()


def _settings_identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Limits count too: a case that failed for want of time may pass with more."""
    identity = {}
    for name in settings.keys() - _OBSERVERS:
        try:
            identity[name] = fingerprint(settings[name], _function_parts).hex()
        except Exception as error:  # Pickling may raise anything.
            raise ConfigurationError(f"{name}= cannot be compared with that of earlier results ({error}).") from None
    return identity


def _function_parts(function: FunctionType | MethodType) -> list[Any]:
    """A function's code and what it holds. What it reads from globals counts as the outside world."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    held = [cell.cell_contents for cell in function.__closure__ or () if cell.cell_contents is not function]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, held]


def _content(table: Path) -> list[tuple[str, str]]:
    """The table's files, and the definitions beside it."""
    found = []
    for path in filter(
        Path.is_file, sorted(table.rglob("*")) if table.is_dir() else [table, table.parent / DEFINITIONS]
    ):
        with path.open("rb") as file:
            name = path.relative_to(table if table.is_dir() else table.parent).as_posix()
            found.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
    return found
