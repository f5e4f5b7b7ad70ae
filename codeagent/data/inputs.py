"""Reading a file as one DataFrame, or any sources as the symbols of a sandbox."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from zoneinfo import available_timezones

from codeagent.core.errors import InputError, needs_extra
from codeagent.core.execution import READING_MARK
from codeagent.core.jsonable import is_frame, library_of
from codeagent.data.finding import Files, as_source, common_folder, find_files, partitions
from codeagent.data.naming import free_name, unused
from codeagent.data.notes import Note, merged_lines
from codeagent.data.options import ReadOptions
from codeagent.data.origins import Origin
from codeagent.databases import Database, is_database

if TYPE_CHECKING:
    import pandas as pd
    from sqlalchemy import Engine

    from codeagent.data.contents import Found

Given: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Mapping[str, pd.DataFrame] | Engine | Database"

SOURCE_FILE = "source_file"
LARGE_FILE_BYTES = 2**28
"""For the sandbox's usual 2 GB. It is in proportion for other limits."""
_LEAST_NAMED_TO_JOIN = 3
_BASE_MEMORY_MB, _COPIES_IN_MEMORY = 512, 5
_BASE_SECONDS, _MB_PER_SECOND, _QUERIED_MB_PER_SECOND = 30, 4, 10


class ReadWarning(UserWarning):
    """Rows were left out of a table, or a column that looks like numbers or dates stayed text."""


@dataclass(frozen=True)
class About:
    """What a model is told of a symbol besides its columns. All but `part_of` and `table` may quote the data."""

    files: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    """Titles, units and footnotes, or the first lines of a document."""
    doubts: tuple[str, ...] = ()
    reason: str = ""
    """Why the reader refused the file."""
    rows: int | None = None
    part_of: str = ""
    """The joined table that also holds its rows."""
    table: str = ""
    """The name of a large table in SQL."""
    sample: Mapping[str, list[str | None]] = field(default_factory=dict)
    """The first cells of a large table's columns of text."""


@dataclass
class Inputs:
    symbols: dict[str, Any] = field(default_factory=dict)
    """A DataFrame, a database, a document's `Path`, a PDF's pages, or the paths of a large table, by name."""
    origins: dict[str, Origin] = field(default_factory=dict)
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each symbol's column types; as `table.column` for a database's."""
    about: dict[str, About] = field(default_factory=dict)
    read_as: dict[str, str] = field(default_factory=dict)
    """The variable that `reading_code` makes of a symbol."""
    queries: dict[str, str] = field(default_factory=dict)
    """The SQL that reads each large table's files. It is empty for one that turned out to fit in a DataFrame."""
    reading_code: str = ""
    """It runs in the sandbox before any other."""
    file_names: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    """What was left out, left as text or not read. They quote cells."""
    pairs: list[str] = field(default_factory=list)
    """After `reload_inputs`, a line for each variable that says which file it has now."""
    definitions: str = ""
    """The text of each `codeagent.md` beside the files."""
    bytes_in_memory: int = 0
    bytes_on_disk: int = 0
    """Of the files that the sandbox reads itself."""
    bytes_queried: int = 0

    @property
    def memory_mb(self) -> int:
        """A memory limit for the sandbox that fits the data."""
        return _BASE_MEMORY_MB + _COPIES_IN_MEMORY * self.bytes_in_memory // 2**20

    @property
    def zone(self) -> str:
        """The time zone of the queries on large tables: that of their columns, if they agree."""
        kinds = [kind for name in self.queries for kind in self.columns[name].values()]
        zones = {kind.removeprefix("timestamp ") for kind in kinds if kind.startswith("timestamp ")}
        zones = zones or set(re.findall(r"timestamp\[\w+, tz=([^\]]+)\]", " ".join(kinds)))  # In lists and structs.
        zone = zones.pop() if len(zones) == 1 else "UTC"
        if re.fullmatch(r"[-+](?!00:00)\d\d:\d\d", zone):
            return f"GMT{zone}"
        return zone if zone == "UTC" or "/" in zone or zone in available_timezones() else "UTC"

    @property
    def seconds(self) -> int:
        loading, querying = self.bytes_in_memory // _MB_PER_SECOND, self.bytes_queried // _QUERIED_MB_PER_SECOND
        return _BASE_SECONDS + (loading + querying) // 2**20


def read_table(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read the table in a file of any known format. `options` are the fields of `ReadOptions`.

    Raises `InputError` where the file has more than one reading, naming the option that settles it.
    """
    chosen = ReadOptions(**options)
    notes: list[str] = []
    with needs_extra("data", "Reading a table"):
        from codeagent.data.formats import errors_prefixed, read_tables

        with errors_prefixed(str(path)):
            [table] = read_tables(as_source(path), chosen, notes, only_one=True)
    for note in notes + table.notes:
        warnings.warn(f"{path}: {note}", ReadWarning, stacklevel=2)
    return table.frame


def load_inputs(sources: Iterable[Given], options: ReadOptions | None = None, *, memory_mb: int = 2048) -> Inputs:
    """Every table and document of every source, each under a name of its own.

    `memory_mb` is the sandbox's limit, and decides which tables are too large to load.
    """
    given = [sources] if _is_place(sources) or isinstance(sources, Mapping) or is_frame(sources) else list(sources)
    frames = [pair for each in given if not _is_place(each) for pair in _frames_in(each)]
    files = find_files(filter(_is_place, given))
    if not (files.named or files.gathered or frames):
        return Inputs(definitions=files.definitions)
    with needs_extra("data", "Reading a table"):
        from codeagent.data.contents import in_memory
        from codeagent.data.loading import read_gathered, read_named

        options, limit = options or ReadOptions(), large_above(memory_mb)
        named = read_named(files.named, options, limit, inf if files.gathered else _LEAST_NAMED_TO_JOIN)
        gathered = read_gathered(files.gathered, options, limit)
    entries: dict[str, tuple[Origin | None, Found]] = {}
    for key, frame in sorted(frames, key=lambda pair: pair[0] is None):
        entries[_frame_name(key, entries)] = None, in_memory(frame, [], options)
    placed = [(origin_of(each, tuple(file.given for file in each.files if each.files[1:])), each) for each in named]
    placed += [(origin_of(each, files.within), each) for each in gathered]
    _name_all(placed, entries)
    return assembled(entries, files)


def large_above(memory_mb: int) -> float:
    return LARGE_FILE_BYTES * memory_mb / 2048


def _is_place(source: object) -> bool:
    return isinstance(source, str | os.PathLike) or is_database(source)


def origin_of(found: Found, within: tuple[str, ...]) -> Origin:
    is_joined = len(found.files) > 1
    file = found.files[0].given
    if is_joined:
        file = within[0] if len(within) == 1 else f"{file} and others"
    columns = tuple(found.columns) if within and found.kind != "database" else ()
    return Origin(file, found.options, kind=found.kind, joined=is_joined, within=within, columns=columns)


def assembled(entries: Mapping[str, tuple[Origin | None, Found]], files: Files) -> Inputs:
    from codeagent.data.joining import with_constants

    inputs = Inputs(definitions=files.definitions)
    wholes = {id(part): name for name, (_, found) in entries.items() for part in found.parts}
    for name, (origin, found) in entries.items():
        value, columns = found.value, dict(found.columns)
        if constants := _constants(found, origin):
            columns |= {key: "int64" if int in map(type, values) else "str" for key, values in constants.items()}
            value = value if found.large else with_constants(value, constants, found.row_counts)
        inputs.symbols[name] = value
        if origin:
            inputs.origins[name] = origin
        if columns:
            inputs.columns[name] = columns
        table = name.removesuffix("_files") if origin and origin.kind == "large" else ""
        if table:
            inputs.queries[name] = found.large.query(table, constants) if found.large else ""
        inputs.about[name] = About(
            files=tuple(file.label + (f" ({found.sheet})" if found.sheet else "") for file in found.files),
            context=tuple(map(str, found.context)),
            doubts=() if found.kind == "path" else tuple(_doubts(found)),
            reason=found.reason,
            rows=sum(found.row_counts) if found.row_counts else None,
            part_of=wholes.get(id(found), ""),
            table=table,
            sample=found.sample,
        )
        if found.kind in ("large", "path"):
            inputs.bytes_on_disk += sum(file.path.stat().st_size for file in found.files)
            inputs.bytes_queried += found.size
        else:
            inputs.bytes_in_memory += _size_of(found.value) if is_frame(found.value) else found.size
    found_files = dict.fromkeys(file for _, found in entries.values() for file in found.files)
    inputs.file_names = tuple(file.label for file in found_files)
    notes = dict.fromkeys((place, *lines) for _, found in entries.values() for place, lines in found.notes)
    inputs.notes = [*files.notes, *merged_lines((place, lines) for place, *lines in notes)]
    _add_queries(inputs)
    return inputs


def _size_of(frame: Any) -> int:
    return int(frame.memory_usage().sum() if library_of(frame) == "pandas" else frame.estimated_size())


def _doubts(found: Found) -> list[str]:
    """The notes. One that only says that a title was left out is needless beside the title."""
    context = "\n".join(found.context)

    def adds_something(note: str) -> bool:
        return not (isinstance(note, Note) and note.left_out and note.left_out in context)

    notes = ((place, filter(adds_something, lines)) for place, lines in found.notes)
    return merged_lines(notes, of=len(found.files))


def _constants(found: Found, origin: Origin | None) -> dict[str, list[Any]]:
    """The columns that have one value for each file."""
    if origin is None or not origin.within or found.kind not in ("table", "large"):
        return {}
    taken = {name.casefold() for name in found.columns}
    constants: dict[str, list[Any]] = {
        name: values for name, values in partitions(found.files).items() if name.casefold() not in taken
    }
    if origin.joined:
        constants[unused(SOURCE_FILE, {*taken, *constants})] = [file.label for file in found.files]
    return constants


def _add_queries(inputs: Inputs) -> None:
    """Every large table can be queried through the variable of any, so that they can be joined."""
    queries = {inputs.about[name].table: (name, query) for name, query in inputs.queries.items()}
    if not queries:
        return
    is_alone = len(queries) == 1 and not any(origin.kind == "database" for origin in inputs.origins.values())
    for table, (name, _) in queries.items():
        inputs.read_as[name] = "db" if is_alone and "db" not in inputs.symbols else table
    tables = ", ".join(f"{table!r}: ({name}, {query!r})" for table, (name, query) in queries.items())
    zone = "" if inputs.zone == "UTC" else f", zone={inputs.zone!r}"
    binding = f"{' = '.join(inputs.read_as.values())} = LargeTables({{{tables}}}{zone})"
    inputs.reading_code = f"from codeagent_guest.queries import LargeTables{READING_MARK}\n{binding}{READING_MARK}"


def _frames_in(source: Any) -> list[tuple[str | None, Any]]:
    """A pandas frame is copied lazily, so that what its owner does to it later changes no answer."""
    pairs = [(str(key), value) for key, value in source.items()] if isinstance(source, Mapping) else [(None, source)]
    for key, value in pairs:
        if not is_frame(value):
            what = f"A {type(value).__name__}" + (f", under the key {key!r}," if key else "")
            raise InputError(
                f"{what} is no source. Give a path, folder, glob, DataFrame, dict of DataFrames, database URL or "
                "SQLAlchemy engine, each as an argument of its own. Other values go in symbols=."
            )
    return [(key, value.copy(deep=False) if library_of(value) == "pandas" else value.clone()) for key, value in pairs]


def _frame_name(key: str | None, taken: Mapping[str, object]) -> str:
    if key is None:
        return unused("df", taken)
    is_usable = key in ("df", "db") or (key.isascii() and free_name(key, ()) == key.lower())
    return key if is_usable and key not in taken else free_name(key, taken)


def _name_all(placed: list[tuple[Origin, Found]], entries: dict[str, tuple[Origin | None, Found]]) -> None:
    parts = {id(part) for _, found in placed for part in found.parts}
    tables = [found for _, found in placed if found.kind == "table"]
    wholes = [found for found in tables if id(found) not in parts]
    lone = wholes[0] if len(wholes) == 1 and not entries else None
    has_one_file = len({file for found in tables for file in found.files}) == 1
    stems = Counter(found.files[0].stem for found in tables if not found.files[1:])
    queried = sum(found.kind in ("large", "database") for _, found in placed)
    taken = set(entries)
    for origin, found in placed:
        label = _label(found)
        if found.sheet:
            label = found.sheet if has_one_file else f"{label} {found.sheet}"
        elif stems[label] > 1 and origin.within:
            label = str(Path(found.files[0].label).with_name(label))
        if found.kind == "table":
            name = "df" if found is lone else free_name(label, taken)
        elif found.kind == "database":
            name = "db" if queried == 1 and "db" not in taken else free_name(found.value.name, taken)
        elif found.kind == "large":
            taken.add(table := free_name(label, {*taken, *(each.removesuffix("_files") for each in taken)}))
            name = f"{table}_files"
        else:
            name = free_name(f"{label[:40]} {found.kind}", taken)
        taken.add(name)
        entries[name] = origin, found


def _label(found: Found) -> str:
    """For joined files, the words that their names share, or else their folder's name."""
    if not found.files[1:]:
        return found.files[0].stem
    words = [re.findall(r"[^\W\d_]+", file.stem) for file in found.files]
    shared = [word for word in dict.fromkeys(words[0]) if all(word in others for others in words)]
    folder = Path(common_folder(file.path for file in found.files))
    is_generic = not shared or shared[0].lower() in ("part", "data") or "=" in found.files[0].label
    return next((part for part in reversed(folder.parts) if "=" not in part), "") if is_generic else " ".join(shared)
