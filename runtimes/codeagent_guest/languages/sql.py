"""SQL, run by DuckDB on a database in memory. It has one thread, so that it can fork and keeps the order of rows."""

from __future__ import annotations

import csv
import json
import random
import re
import sys
import warnings
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from numbers import Integral
from pathlib import Path
from string import Template
from typing import Any
from uuid import UUID

import duckdb
import pyarrow as pa

from codeagent_guest.advice import CATEGORY_AS_TEXT, LARGE_CAST, LARGE_POWER, LARGE_REMAINDER
from codeagent_guest.descriptions import CodeError, ResultTooLarge, step_filename
from codeagent_guest.languages.engine import Engine, is_table, loose_times, ordered_labels, simplified, tidied
from codeagent_guest.languages.plans import casts_a_float, orders_a_category_as_text, remainders, traced
from codeagent_guest.queries import rows_of, sql_text
from codeagent_guest.symbols import CallHost, HostIterator
from codeagent_guest.wire.types import Handle

_TYPES = {int: "HUGEINT", float: "DOUBLE", str: "VARCHAR", bool: "BOOLEAN", date: "DATE", datetime: "TIMESTAMP"}
_MOST_ARGUMENTS = 12
_LOOK = re.compile(r"(?im)^[ \t]*--[ \t]*look[ \t]*$")
_ABOUT_THE_DATA = re.compile(r"(?i)(--.*\s+)*+(describe|show|summarize|explain)\b")
_LINE = re.compile(r"\n\nLINE (\d+):.*\n *\^+\s*\Z")
_VARIABLE = re.compile(r"(?i)\bgetvariable\(\s*'(\w+)'")
_FAILED_COLUMN = re.compile(r"Conversion failed for column (.*) with type \w+")
_COMPARED = r"""(?i)\b{0}"?\s*([<>]=?|(not\s+)?between)\s*'|'\s*[<>]=?\s*(\w+\.)?"?{0}\b"""
# DuckDB ignores the minutes of an offset. These zones keep theirs all year.
_ZONES = {"UTC+05:30": "Asia/Kolkata", "UTC+05:45": "Asia/Kathmandu", "UTC+09:30": "Australia/Darwin"}

duckdb.execute("SET threads = 1; SET async_threads = 0")  # The default database's threads would rule out a fork.
warnings.filterwarnings("ignore", "Arrow output on a DB-API")  # The relations that it advises lose an error's line.


class Interpreter(Engine):
    def __init__(self, call_host: CallHost) -> None:
        super().__init__(call_host)
        settings = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
        self._database = duckdb.connect(config=settings | {"threads": 1, "async_threads": 0})
        duckdb.set_default_connection(self._database)
        self._database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        for name in ("pow", "power", "**", "^"):
            self._database.execute(_checked(name, "typeof($a + $b) LIKE '%INT%' AND abs($value)", LARGE_POWER))
        self._steps = 0
        self._has_cast_a_float = False
        self._categories: set[str] = set()
        self._origins: dict[Any, Any] = {}
        self._names: dict[str, str] = {}
        self._failure: Exception | None = None
        for name, kind in (("no_answer", "NoAnswer"), ("needs_clarification", "NeedsClarification")):
            self._create_function(name, partial(self._decline, kind), "VARCHAR")

    def define(self, name: str, value: Any) -> None:
        if self._names.setdefault(name.lower(), name) != name:
            raise ValueError("its name differs from another only in letter case")
        self._origins.pop(name, None)
        try:
            making = f'CREATE OR REPLACE TABLE "{name}" AS FROM "(given)"'
            if type(value).__name__ in ("DataFrame", "Series"):
                rows = pa.table(value := tidied(value))
                for times in loose_times(value):
                    _array(times)  # Raises if Arrow changed one of them.
            elif type(value).__module__.startswith("numpy") and value.dtype == "float32" and value.ndim == 1:
                rows = pa.table({"value": pa.array(value, from_pandas=True)})  # As a table has them, to compare equal.
            elif isinstance(value := _plain(value), list):
                items = _array(value)
                rows = pa.table(items if pa.types.is_struct(items.type) else {"value": items})
            elif isinstance(value, dict | Decimal):  # Arrow refuses to round their numbers, and DuckDB would not.
                rows, making = pa.table({"value": _array([value])}), f'SET VARIABLE "{name}" = (FROM "(given)")'
            else:
                self._database.execute(f'SET VARIABLE "{name}" = ?', [value])
                return
            if len({column.lower() for column in rows.column_names}) < rows.num_columns:
                raise ValueError("the names of two of its columns differ only in letter case")
            self._database.register("(given)", rows).execute(making).unregister("(given)")
            for column, labels in ordered_labels(value).items() if is_table(value) else ():
                quoted, texts = column.replace('"', '""'), ", ".join(map(sql_text, labels or [""]))
                self._database.execute(f'ALTER TABLE "{name}" ALTER "{quoted}" TYPE ENUM({texts})')
                self._categories.add(re.escape(quoted))
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except (duckdb.Error, pa.ArrowException, OverflowError) as error:  # Their messages quote the data.
            named = _FAILED_COLUMN.fullmatch(str(error.args[-1])) if error.args else None
            part = f"its column {named[1]!r}" if named else "it"
            message = f"{part} mixes types, holds an integer past 64 bits, or has a type that SQL lacks"
            raise ValueError(message) from None

    def offer(self, function: str, result_type: str) -> None:
        kind = next((each for each in _TYPES if each.__name__ == result_type), None)
        self._create_function(
            own := f"host {function} {self._steps}",
            partial(self._call, function, kind),
            _TYPES[kind] if kind else "JSON",
        )
        # A function of DuckDB's own would win over one from Python, and that must have an argument. A macro need not.
        lists = ([f"p{number}" for number in range(count)] for count in range(_MOST_ARGUMENTS + 1))
        forms = (f'({", ".join(each)}) AS "{own}"({", ".join(["0", *each])})' for each in lists)
        self._database.execute(f'CREATE OR REPLACE MACRO "{function.replace(".", "_")}"{", ".join(forms)}')

    def use_zone(self, zone: str) -> None:
        if re.search(r":(?!00$)", zone := _ZONES.get(zone, zone)):
            raise ValueError("SQL needs the name of its time zone, such as Asia/Tehran, in place of an offset")
        try:
            self._database.execute("SET TimeZone = ?", [zone])
        except duckdb.Error:
            raise ValueError("SQL does not know its time zone") from None

    def seed(self) -> None:
        self._database.execute("SELECT setseed(?)", [random.random()]).fetchall()

    def step(self, code: str, variable: str | None, wants_preview: bool) -> tuple[Any, bool, str]:
        self._steps, self._failure = self._steps + 1, None
        rows, query, start, end = None, "", 0, 0
        try:
            for statement in self._database.extract_statements(code):
                _print(rows)
                start = max(code.find(query := statement.query.strip(), end), end)
                end = start + len(query)
                rows = self._rows(query)
                if statement.type.name != "SELECT" and list(rows.columns) in (["Count"], ["Success"]):
                    rows = None
        except (duckdb.Error, OSError, ValueError) as error:
            raise self._error(error, code, start) from None
        if is_look := bool(_LOOK.search(code) or _ABOUT_THE_DATA.match(query)):
            _print(rows)
        is_answer = variable is not None and rows is not None and not is_look
        return None if wants_preview and not is_answer else rows, is_answer, ""

    def _rows(self, query: str) -> Any:
        """Refuses what DuckDB would let pass: a misspelt variable, a rounded float, a category compared as a text."""
        for name in _VARIABLE.findall(query):
            if not self._database.execute("FROM duckdb_variables() WHERE lower(name) = ?", [name.lower()]).fetchall():
                raise ValueError(f"There is no variable {name!r}.")
        may_cast = re.search(r"(?i)int|dec|numeric|long|insert|update", query)
        may_matter = may_cast or self._categories or self._has_cast_a_float or re.search(r"(?i)%|mod", query)
        plan = self._plan(query) if may_matter else [{}]
        # A PIVOT has no plan until it has run, so only its text can tell.
        compared = plan[-1].get("error") and any(re.search(_COMPARED.format(each), query) for each in self._categories)
        if compared or any(map(orders_a_category_as_text, plan)):
            raise ValueError(CATEGORY_AS_TEXT)
        rows = self._with_exact_remainders(query, remainders(plan))
        self._has_cast_a_float |= bool(may_cast and (plan[-1].get("error") or any(map(casts_a_float, plan))))
        cells = rows.select_dtypes(exclude="float").astype(object).values.flat if self._has_cast_a_float else ()
        if any(map(_may_be_rounded, cells)):
            raise ValueError(LARGE_CAST)
        return rows

    def _with_exact_remainders(self, query: str, operators: dict[str, bool]) -> Any:
        """That of a float past 2**53 is only rounding error. A query with none keeps DuckDB's faster operators."""
        for name, is_cast in operators.items():
            test = f"({is_cast} OR typeof($value) IN ('FLOAT', 'DOUBLE')) AND isfinite($a::DOUBLE) AND abs($a::DOUBLE)"
            self._database.execute(_checked(name, test, LARGE_REMAINDER))
        try:
            return rows_of(self._database.execute(query))
        finally:
            for name in operators:
                with suppress(duckdb.Error):  # A transaction has failed, and takes the macro with it.
                    self._database.execute(f'DROP MACRO "{name}"')

    def _plan(self, query: str) -> list[dict[str, Any]]:
        """All its nodes, with the root last. Planning works out a table function's arguments, but calls no host."""
        nodes: list[dict[str, Any]] = []
        call_host, self.call_host = self.call_host, lambda *_: None
        try:
            [(plan,)] = self._database.execute("SELECT json_serialize_plan(?)", [query]).fetchall()
        except duckdb.TransactionException:  # It has failed, and only a ROLLBACK can run.
            return [{}]
        finally:
            self.call_host = call_host

        def noted(node: dict[str, Any]) -> dict[str, Any]:
            nodes.append({} if "class" in node else node)  # Constraints and views are only parsed, and have no types.
            return nodes[-1]

        json.loads(plan, object_hook=noted)
        for root in nodes[-1].get("plans", ()):
            traced(root, self._origins)
        return nodes

    def _error(self, error: Exception, code: str, start: int) -> Exception:
        if isinstance(error, duckdb.OutOfMemoryException):
            return MemoryError()
        if isinstance(self._failure, ResultTooLarge | CodeError):
            return self._failure
        message, lines, cause = _LINE.sub("", str(error)), code.split("\n"), self._failure or error
        message = next((each for each in (LARGE_POWER, LARGE_REMAINDER) if each in message), message)
        place = _LINE.search(str(error))
        line = min(code.count("\n", 0, start) + (int(place[1]) if place else 1), len(lines))
        frames = [(step_filename(self._steps), line, lines[line - 1])]
        return CodeError(type(cause).__name__, str(cause) if self._failure else message, frames, line)

    def _create_function(self, name: str, function: Any, sql_type: str) -> None:
        def noting_failure(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:  # DuckDB keeps only its text.
                self._failure = error
                raise

        options: dict[str, Any] = {"null_handling": "special", "side_effects": True}
        self._database.create_function(name, noting_failure, None, duckdb.sqltype(sql_type), **options)

    def _decline(self, kind: str, words: Any) -> None:
        raise CodeError(kind, str(words))

    def _call(self, function: str, kind: type | None, _: int, *arguments: Any) -> Any:
        value = self.call_host(function, arguments, {})
        value = _plain(list(HostIterator(function, value.key, self.call_host)) if type(value) is Handle else value)
        if value is None or kind is None:
            return None if value is None else json.dumps(value, ensure_ascii=False, default=str)
        if (
            (kind is float and type(value) is int and float(value) == value)
            or type(value) is kind
            or (kind is datetime and isinstance(value, kind))
        ):
            if getattr(value, "tzinfo", None):
                raise TypeError(f"{function} gave a time with a zone, which a TIMESTAMP would lose. Let it give a str.")
            return str(value) if kind is int else value  # DuckDB would take a large integer by way of a float.
        raise TypeError(f"{function} gave a {type(value).__name__}, and its annotation says {kind.__name__}.")


def _checked(name: str, size: str, advice: str) -> str:
    """A macro in place of an operator, which fails if `size` is past 2**53.

    Its operands go by way of a list, or each mention would call a host function again. It fails by a cast, since
    DuckDB does not let a query use the alias of an expression that calls `error`.
    """
    body = Template(f"CASE WHEN {size} >= 9007199254740992 THEN '{advice}'::TINYINT ELSE $value END")
    a, b = (f"\"(pair)\"['{each}']" for each in "ab")
    check = body.substitute(a=a, b=b, value=f'system.main."{name}"({a}, {b})')
    pairs = '[struct_pack(a := "(a)", b := "(b)")]'
    return f'CREATE MACRO "{name}"("(a)", "(b)") AS list_transform({pairs}, lambda "(pair)": {check})[1]'


def _plain(value: Any) -> Any:
    match value := simplified(value):
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case list() | set() | frozenset():
            return [_plain(each) for each in value]
        case int() if not -(2**127) <= value < 2**127:
            raise ValueError("SQL has no integer of that size")
    return str(value) if isinstance(value, Path | UUID) else value


def _array(items: list[Any]) -> Any:
    array = pa.array(items, from_pandas=True)  # NaN becomes NULL. DuckDB would take it for the largest number.
    if not _is_kept(items, array.to_pylist()):  # Among dates, a datetime loses its time.
        raise pa.ArrowInvalid
    return array


def _is_kept(given: Any, kept: Any) -> bool:
    if isinstance(given, dict):
        return all(_is_kept(each, kept[key]) for key, each in given.items())
    return all(map(_is_kept, given, kept)) if isinstance(given, list) else given == kept or given != given


def _may_be_rounded(cell: Any) -> bool:
    return isinstance(cell, Integral | Decimal) and abs(whole := int(cell)) >= 2**53 and float(whole) == whole


def _print(rows: Any) -> None:
    if rows is not None:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(rows.columns)
        writer.writerows(rows.astype(object).where(rows.notna(), None).itertuples(index=False, name=None))
