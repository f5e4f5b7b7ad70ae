"""Inputs with known answers, the file that holds them, and whether an answer is the expected one."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, JsonValue, ValidationError
from pydantic_core import from_json

from codeagent.agents.chat import ChatAgent
from codeagent.core.annotations import alternatives
from codeagent.core.errors import AgentError, InputError, ParseError, needs_extra
from codeagent.core.jsonable import is_array, jsonable
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip
from codeagent.data import ReadOptions, ReadWarning
from codeagent.data.options import FORMATS
from codeagent.typed.convert import code_output_type, convert
from codeagent.typed.equality import same_value
from codeagent.typed.output import OutputType, output_type
from codeagent.typed.problems import describe_problems
from codeagent.typed.type_names import type_named

# A float must be within both. So two decimals will do for a mean, but a large total may not lose a row.
_RELATIVE, _ABSOLUTE = Fraction(1, 10_000), Fraction(5, 1000)
_NOISE = Fraction(1, 10**12)

_Text = Annotated[str, Field(pattern=r"\S")]


class _Row(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    question: _Text
    expect: JsonValue
    table: _Text | list[_Text] = []
    type: str | None = None
    tolerance: Annotated[float, Field(ge=0)] | None = None
    id: str | int | None = None
    note: JsonValue = None


class _AgentRow(_Row):
    """An agent's input may be any data."""

    question: JsonValue = Field(validation_alias=AliasChoices("input", "question"))  # type: ignore[assignment]


class _RowForAMetric(_AgentRow):
    expect: JsonValue = None


@dataclass(frozen=True)
class Case:
    """`question` is the input. `type`, if any, is written as for `--type`. `id` only labels the case."""

    id: str
    question: Any
    tables: tuple[Path, ...]
    type: str
    expect: Any
    tolerance: float | None = None

    def accepts(self, value: Any) -> bool:
        return matches(value, self.expect, self.tolerance)


Cases = str | Path | Iterable[Case | tuple[Any, Any]] | Mapping[Any, Any]


def cases_for(agent: Any, given: Cases, metric: object) -> list[Case]:
    """Without a metric, each expected value is made one of the agent's type, so that a mistyped label shows now."""
    if isinstance(given, str | Path):
        answers = output_type(str) if isinstance(agent, ChatAgent) else output_of(agent)
        given = read_cases(given, form=_AgentRow if metric is None else _RowForAMetric, output=answers)
    if not isinstance(given, Iterable) or hasattr(given, "columns"):
        raise InputError(
            f'A {type(given).__name__} is no list of cases. Give pairs, such as zip(df["text"], df["label"]).'
        )
    method = getattr(agent, "method", None)
    output, names = output_of(agent), list(method.signature.parameters) if method else []
    cases = []
    for number, each in enumerate(given.items() if isinstance(given, Mapping) else given, 1):
        match each:
            case Case() as case:
                pass
            case (input, expected):
                case = Case(str(number), input, (), "", expected)
            case _:
                raise InputError(f"Case {number} is {clip(repr(each), 100)}, not a pair of input and expected value.")
        if case.tables:
            raise InputError(f"Case {case.id} names a table, but {agent.name} has its own data. Leave `table` out.")
        if names and not isinstance(case.question, Mapping):
            case = replace(case, question={names[0]: case.question})
        if metric is None and isinstance(agent, ChatAgent) and not isinstance(case.expect, str):
            raise InputError(
                f"Case {case.id} expects {clip(repr(case.expect), 100)}, but {agent.name} gives text, so no answer "
                "could be right. Expect text, give a metric, or use a ParsedAgent."
            )
        if metric is None and output:
            try:
                case = replace(case, expect=_expected(case.expect, output.name, output))
            except InputError as error:
                raise InputError(f"Case {case.id}: {error.message}") from None
        cases.append(case)
    if not cases:
        raise InputError("There is no case. Give pairs of an input and its expected value.")
    return cases


def output_of(agent: Any) -> OutputType[Any] | None:
    output = getattr(getattr(agent, "method", agent), "output", None)
    return output if isinstance(output, OutputType) else None


def read_cases(
    path: str | Path,
    tables: str | Path | None = None,
    *,
    form: type[_Row] = _Row,
    output: OutputType[Any] | None = None,
) -> list[Case]:
    """Every case is checked now, before any is paid for. `tables` is their folder, if not that of `path`."""
    path = Path(path).expanduser()
    is_table = FORMATS.get(path.suffix.lower()) in ("delimited", "workbook")
    folder = path.parent if tables is None else Path(tables).expanduser()
    cases = []
    for number, row in enumerate(_rows(path) if is_table else _lines(path), 1):
        try:
            line = row if isinstance(row, str) else _as_line(row, output)
            cases += [_case(line, number, folder, form)] if line.strip() else []
        except AgentError as error:
            raise InputError(f"{path}, {'case' if is_table else 'line'} {number}: {error.message}") from None
    if not cases:
        keys = "table, question" if form is _Row else "input"
        raise InputError(f"{path} holds no case. Write one a line, with {keys} and expect.")
    return cases


def _lines(path: Path) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}.") from None
    if not (start := "".join(lines).lstrip()).startswith("{") and start:
        raise InputError(
            f"{path} is not JSON Lines: it starts with {start[:30]!r}. Write one JSON object a line, with no list "
            "around them, or give a .csv or .xlsx file."
        )
    return lines


def _rows(path: Path) -> list[Any]:
    """Each cell as text: only the answer's type can say whether 1.10 is a number."""
    with needs_extra("data", "Reading cases from a table"):
        from codeagent.data.formats import read_tables
    notes: list[str] = []
    try:
        keys = ["input", *_Row.model_fields]
        [table] = read_tables(path, ReadOptions(header_row=1), notes, only_one=True, as_text=keys)
    except InputError as error:
        advice = "Cases take no such options: save them as one UTF-8 table, with its names in the first row."
        raise InputError(f"{path}: {error.message} {advice if '--' in error.message else ''}".strip()) from None
    for note in notes + table.notes:
        warnings.warn(f"{path}: {note}", ReadWarning, stacklevel=1)
    return list(jsonable(table.frame))


def _as_line(row: dict[str, Any], output: OutputType[Any] | None) -> str:
    """`expect` is read as JSON if an answer could be that value. `null` is text if it may be."""
    cells = {key: cell for key, cell in row.items() if cell is not None}
    output = code_output_type(type_named(cells["type"])) if "type" in cells else output
    with suppress(KeyError, ValueError):
        cells["tolerance"] = float(cells["tolerance"])
    if "expect" in cells:
        with suppress(ValueError):
            text = cells["expect"]
            value = from_json(text.lower() if text.lower() in ("true", "false") else text, allow_inf_nan=False)
            is_label = isinstance(value, str) or (value is None and _allows(output, text))
            cells["expect"] = value if _allows(output, value) and not is_label else text
    elif "expect" in row:
        if not (output and _allows(output, None)):
            raise InputError("`expect` is empty. For such answers, write the cases as JSON Lines.")
        cells["expect"] = None
    return json.dumps(cells)


def _allows(output: OutputType[Any] | None, value: Any) -> bool:
    with suppress(InputError):
        if output:
            _expected(value, output.name, output)
        return True
    return False


def _case(line: str, number: int, folder: Path, form: type[_Row]) -> Case:
    try:
        row = form.model_validate_json(line)
    except ValidationError as error:
        keys = ", ".join(_Row.model_fields) if form is _Row else "input, expect, type, tolerance, id, note"
        hint = " A case with `input` is for an agent (--agent)." if form is _Row and '"input"' in line else ""
        raise InputError(
            f"{describe_problems(error, whole='The line')}. A case is one JSON object or row, with keys {keys}.{hint}"
        ) from None
    tables = tuple(folder / name for name in ([row.table] if isinstance(row.table, str) else row.table))
    for table in tables:
        if not table.exists():
            raise InputError(
                f"There is no table {table}. If the tables are elsewhere, name their folder with --tables."
            )
    if row.expect is None and not row.type and form is _Row:
        raise InputError('`expect` is null, so give its `type`, such as "float | None".')
    if not matches(row.expect, row.expect):
        raise InputError("`expect` holds a number that is not finite, so no answer could be right.")
    kind = row.type or (type(row.expect).__name__ if form is _Row else "")
    expect = _expected(row.expect, kind, code_output_type(type_named(kind))) if kind else row.expect
    return Case(str(number if row.id is None else row.id), row.question, tables, kind, expect, row.tolerance)


def _expected(expect: Any, kind: str, output: OutputType[Any]) -> Any:
    if all(getattr(each, "__module__", "").startswith("pandas") for each in alternatives(output.annotation)):
        if not (isinstance(expect, list | dict) or is_array(expect)):
            raise InputError(f'`expect` is no {kind}. Write a list of rows, such as [{{"city": "Porto"}}].')
        return expect
    try:
        return convert(expect, output)
    except ParseError as error:
        raise InputError(f"`expect` is no {kind}, so no answer could be right. {error.message}") from None


def matches(value: Any, expected: Any, tolerance: float | None = None) -> bool:
    """`tolerance` is how far any number in it may be off."""
    return same_value(value, expected, partial(_leaves_match, tolerance=tolerance), as_json=True)


def _leaves_match(value: Any, expected: Any, tolerance: float | None) -> bool:
    if isinstance(value, bool) or isinstance(expected, bool):
        return value is expected
    if is_record(value) and isinstance(expected, Mapping):
        return matches(field_values(value), expected, tolerance)
    match value, expected:
        case int() | float() | Decimal(), int() | float() | Decimal():
            return _is_close(value, expected, tolerance)
        case str(), str():
            return bool(value.strip() == expected.strip())
        case set() | frozenset(), set() | frozenset():
            return value == expected or matches(_in_order(value), _in_order(expected), tolerance)
    return bool(value == expected or (isinstance(expected, str) and _as_json(value) == expected))


def _in_order(members: Iterable[Any]) -> list[Any]:
    try:
        return sorted(members)
    except TypeError:
        return sorted(members, key=repr)


def _is_close(value: float | Decimal, expected: float | Decimal, tolerance: float | None) -> bool:
    try:
        gap, size = abs(Fraction(value) - Fraction(expected)), abs(Fraction(expected))
    except (ValueError, OverflowError):  # Not a number, or infinite.
        return False
    noise = 0 if isinstance(value, int) and isinstance(expected, int) else _NOISE * (size or 1)
    if tolerance is not None:
        return gap <= Fraction(tolerance) + noise
    return gap <= noise + (0 if isinstance(expected, int) else min(_RELATIVE * size, _ABSOLUTE))


def _as_json(value: Any) -> Any:
    """A date inside an untyped list or dict can only be expected as text."""
    try:
        return jsonable(value)
    except ValueError:
        return None
