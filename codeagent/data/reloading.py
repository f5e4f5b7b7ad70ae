"""New files under the names of earlier ones, for running a saved script again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.core.errors import InputError, needs_extra
from codeagent.core.execution import READING_MARK
from codeagent.data.finding import STDIN, File, Files, as_source, find_files, is_address
from codeagent.data.inputs import Inputs, assembled, large_above, origin_of
from codeagent.data.naming import free_name
from codeagent.data.options import ReadOptions, is_table_file
from codeagent.data.origins import Origin
from codeagent.data.pairing import Place, are_akin, pair, stated_pairs
from codeagent.databases import is_database

if TYPE_CHECKING:
    from codeagent.data.contents import Found

_Entries = dict[str, tuple["Origin | None", "Found"]]
_WAY_OUT = "Mend the file, or move it away."


def reload_inputs(
    origins: Mapping[str, Origin],
    sources: Iterable[str | Path],
    options: ReadOptions | None = None,
    *,
    columns: Mapping[str, Collection[str]] | None = None,
    used: Collection[str] | None = None,
    memory_mb: int = 2048,
) -> Inputs:
    """Read new files under the names of earlier ones, and with their options, except for those set in `options`.

    With no sources, the recorded ones are read again. A source `NAME=FILE` states a pair. `columns` are the earlier
    tables', and help to tell files apart. A symbol that is not among those `used` may be absent.
    """
    given = [str(sources)] if isinstance(sources, str | Path) else list(map(str, sources))
    origins = _without_idle_twins(origins, used)
    stated, rest = stated_pairs(given, _accepted_names(origins))
    with needs_extra("data", "Reading a table"):
        reloading = _Reloading(origins, options or ReadOptions(), columns or {}, used, large_above(memory_mb))
        files = reloading.read(stated, rest)
    entries = {name: reloading.entries[name] for name in origins if name in reloading.entries}
    inputs = assembled(entries, files)
    _add_earlier_reading(inputs, origins)
    inputs.pairs = [_pair_line(inputs.read_as.get(name, name), origins[name], entries[name][1]) for name in entries]
    return inputs


def read_origins(records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The symbols of a saved script that is run by Python itself, from its records of where they came from."""
    inputs = reload_inputs({name: Origin.from_dict(record) for name, record in records.items()}, [])
    return inputs.symbols | {name: (inputs.symbols[name], query) for name, query in inputs.queries.items()}


class _Reloading:
    def __init__(
        self,
        origins: Mapping[str, Origin],
        options: ReadOptions,
        columns: Mapping[str, Collection[str]],
        used: Collection[str] | None,
        limit: float,
    ) -> None:
        self._origins, self._options, self._columns, self._limit = origins, options, columns, limit
        self._used = origins.keys() if used is None else used
        self._piped: Path | bytes | None = None
        self.entries: _Entries = {}

    def read(self, stated: Mapping[str, str], sources: list[str]) -> Files:
        """What has a stated pair is read first. With no other sources, the rest is read from where it was."""
        settled: set[str] = set()
        notes = []
        for name, source in stated.items():
            files = find_files([source])
            notes += files.notes
            origin = self._origins[name]
            if files.gathered and not origin.within and (origin.as_path or origin.kind not in ("table", "large")):
                raise InputError(f"{name} takes one file, and {source} is a folder or pattern.")
            if origin.within or files.gathered:
                columns = origin.columns or tuple(self._columns.get(name, ()))
                within = {name: replace(origin, within=files.within or (files.named[0].given,), columns=columns)}
                self._read_pool(within, [*files.named, *files.gathered], within[name].within, notes)
                settled.add(name)
            else:
                settled |= self._read_in_place_of(origin.file, files.named[0])
        rest = {name: origin for name, origin in self._origins.items() if name not in settled}
        recorded = [each for origin in rest.values() for each in origin.within or [origin.file]]
        # Where only files are given, a server stays where it is. So do the files where only a server is given.
        if not any(map(is_address, sources)) and 0 < len(sources) < len(set(recorded)):
            sources = [*sources, *filter(is_address, dict.fromkeys(recorded))]
        elif sources and all(map(is_address, sources)) and any(map(is_address, recorded)):
            sources = [*sources, *filterfalse(is_address, dict.fromkeys(recorded))]
        files = find_files(sources or dict.fromkeys(recorded))
        files.notes += notes
        self._read_rest(rest, files)
        return files

    def _read_rest(self, origins: Mapping[str, Origin], files: Files) -> None:
        pooled = {name: origin for name, origin in origins.items() if origin.within}
        places = self._places({name: origin for name, origin in origins.items() if name not in pooled})
        takes_documents = pooled or any(not is_table_file(place.file.given) for place in places)
        new = [*files.named, *(file for file in files.gathered if takes_documents or is_table_file(file.given))]
        on_top = [file for file in new if "/" not in file.label or file in files.named]
        if not pooled and len(on_top) == len(places):  # A script of format 1 saw no further into its folder.
            new = on_top
        pairs = pair(places, new, self._columns_in, has_spares=bool(pooled))
        for place, file in pairs.items():
            self._read_in_place_of(place.file.given, file)
        if pooled:
            joined = {each for origin in pooled.values() for each in origin.within}
            taken = {file for place, file in pairs.items() if place.file.given not in joined}
            spare = [file for file in new if file not in taken]
            within = (*files.within, *(file.given for file in files.named if file not in taken))
            self._read_pool(pooled, spare, within, files.notes)

    def _places(self, origins: Mapping[str, Origin]) -> list[Place]:
        places = []
        for file in dict.fromkeys(origin.file for origin in origins.values()):
            names = [name for name, origin in origins.items() if origin.file == file]
            columns = frozenset(column for name in names for column in self._columns.get(name, ()))
            if origins[names[0]].kind in ("path", "pages"):
                columns = frozenset([Path(file).suffix])
            places.append(Place(_short_name(names[0], origins[names[0]]), File(file, Path(file).name), columns or None))
        return places

    def _columns_in(self, file: File) -> frozenset[str]:
        from codeagent.data.loading import read_named

        if is_table_file(file.given) or is_database(file.given):
            with suppress(InputError):
                found = read_named([file], self._options, self._limit, inf)
                return frozenset(column for each in found for column in each.columns or [file.path.suffix])
        return frozenset([file.path.suffix])

    def _read_in_place_of(self, old: str, file: File) -> set[str]:
        """Gives the names of the symbols that came from the old file."""
        origins = {name: each for name, each in self._origins.items() if each.file == old and not each.within}
        if self._piped is None and file.given == STDIN:
            self._piped = as_source(STDIN)
        is_alone = sum(origin.kind in ("table", "large") for origin in origins.values()) == 1
        for name, origin in origins.items():
            try:
                found = self._successor(origin, file, is_alone)
                self.entries[name] = replace(origin, file=file.given, options=found.options), found
            except InputError:
                if name in self._used:
                    raise
        return set(origins)

    def _successor(self, origin: Origin, file: File, is_alone: bool) -> Found:
        from codeagent.data.contents import as_database, as_pages, as_path, read_file
        from codeagent.data.loading import queried_if_large

        if origin.kind == "database":
            return as_database(file)
        if file.database:
            raise InputError(f"The script reads a file, {origin.file}, and {file.given} is a database.")
        if origin.kind == "pages":
            return as_pages(file)
        if origin.kind == "path":
            return replace(as_path(file), notes=[])
        if _was_large_database(origin, file):
            return replace(as_path(file), notes=[], context=[], columns=as_database(file).columns)
        options = _overridden(origin.options, self._options)
        if not is_alone:
            options = replace(options, sheet=origin.options.sheet)
        if origin.kind == "large" and (large := queried_if_large(file, options, self._limit)):
            return large
        found, *others = read_file(file, options, self._piped if file.given == STDIN else None, any_lone_sheet=is_alone)
        if others or (not is_alone and found.options.sheet is None):
            raise InputError(f"{file.place} does not hold the same tables as {origin.file} did.")
        return found

    def _read_pool(
        self, origins: Mapping[str, Origin], files: list[File], within: tuple[str, ...], notes: list[str]
    ) -> None:
        """The files are read as if for a new question, and each symbol then finds its like among what they hold."""
        from codeagent.data.contents import as_path

        # The script reads these itself, even if the reader now could. Their rows must not be in a table as well.
        own = {Path(each.file).name for name, each in origins.items() if each.kind == "path" and name in self._used}
        tables = [origin for origin in origins.values() if origin.columns]
        free = self._read_like(tables, [file for file in files if file.path.name not in own])
        free += [replace(as_path(file), notes=[]) for file in files if file.path.name in own]
        matched: dict[str, Found] = {}
        for is_exact in (True, False):
            for name, origin in origins.items():
                if name not in matched and (found := _like(origin, free, is_exact, origins.values())):
                    matched[name] = found
                    free = [each for each in free if each is not found]
        for name, origin in origins.items():
            if found := matched.get(name):
                if name in self._used:
                    _check_whole(_short_name(name, origin), origin, found, free)
                new = origin_of(found, within)
                self.entries[name] = replace(new, kind=origin.kind, joined=origin.joined or new.joined), found
            elif name in self._used:
                wanted = f"the columns {', '.join(origin.columns)}" if origin.columns else f"a file like {origin.file}"
                reasons = "".join(f" {each.files[0].place}: {each.reason}" for each in free[:3] if each.reason)
                raise InputError(f"{name} needs {wanted}, and no one match is in {', '.join(within[:5])}.{reasons}")
        claimed = {file for found in matched.values() for file in found.files}
        if left := list(dict.fromkeys(each.files[0].place for each in free if each.files[0] not in claimed)):
            notes.append(f"The script does not use {', '.join(left[:5])}{' and more' if left[5:] else ''}.")

    def _read_like(self, tables: list[Origin], files: list[File]) -> list[Found]:
        """With the recorded options, unless more files have the recorded columns without them."""
        from codeagent.data.contents import Found
        from codeagent.data.joining import common_options
        from codeagent.data.loading import read_gathered

        # These two were worked out from cells, so they settle only what a new file leaves open.
        shared = replace(common_options([origin.options for origin in tables]), date_order=None, decimal=None)
        earlier = [Found("table", [], None, origin.options, dict.fromkeys(origin.columns, "")) for origin in tables]
        limit = self._limit if any(origin.kind == "large" for origin in tables) else inf

        def strays(found: list[Found]) -> int:
            unknown = (each for each in found if all(each.columns.keys() != old.columns.keys() for old in earlier))
            return sum(is_table_file(file.given) for each in unknown for file in each.files)

        readings = [read_gathered(files, _overridden(shared, self._options), limit, earlier)]
        if strays(readings[0]):
            unsettled = replace(shared, separator=None, header_row=None)
            with suppress(InputError):
                readings.append(read_gathered(files, _overridden(unsettled, self._options), limit, earlier))
        return min(readings, key=strays)


def _like(origin: Origin, candidates: list[Found], is_exact: bool, origins: Collection[Origin]) -> Found | None:
    old = File(origin.file, "")
    if not origin.columns:
        fitting = [each for each in candidates if each.kind == origin.kind]
        key = attrgetter("path.name" if is_exact else "family")
        fitting = [each for each in fitting if key(each.files[0]) == key(old)]
        # Two folders may each have a README.md.
        place = Path(origin.file).as_posix()
        fitting = [each for each in fitting if not fitting[1:] or place.endswith(f"/{each.files[0].label}")]
    elif is_exact:
        fitting = [each for each in candidates if each.columns.keys() == set(origin.columns)]
    else:
        tables = [each for each in candidates if each.kind in ("table", "large")]
        is_only = len(origins) == len(tables) == 1
        fitting = [each for each in tables if is_only or are_akin(each.columns, origin.columns)]
    has_twin = sum(set(each.columns) == set(origin.columns) for each in origins) > 1
    if origin.columns and (fitting[1:] or has_twin):
        fitting = [each for each in fitting if each.options.sheet == origin.options.sheet]
    return fitting[0] if len(fitting) == 1 else None


def _check_whole(name: str, origin: Origin, found: Found, unclaimed: list[Found]) -> None:
    """A file that was meant for the table must not be left out of it."""
    from codeagent.data.loading import left_out_of

    if found.kind == "large" and origin.kind != "large":
        raise InputError(f"{name} was a DataFrame, and is now too large for one. Raise --memory, or ask again.")
    for other in unclaimed if origin.columns else ():
        file = other.files[0]
        if left_out_of(found, [other]):
            lacks, adds = sorted(found.columns.keys() - other.columns), sorted(other.columns.keys() - found.columns)
            why = " ".join(f"It {verb} {names}." for verb, names in (("lacks", lacks), ("adds", adds)) if names)
            why = other.reason or why or "Its rows are laid out in another way."
            raise InputError(f"{file.place} cannot be a part of {name}. {why} {_WAY_OUT}")
        if other.reason and is_table_file(file.given):
            raise InputError(f"{file.place} may be a part of {name}, but was refused. {other.reason} {_WAY_OUT}")


def _overridden(recorded: ReadOptions, given: ReadOptions) -> ReadOptions:
    return ReadOptions(**recorded.to_dict() | given.to_dict())


def _without_idle_twins(origins: Mapping[str, Origin], used: Collection[str] | None) -> Mapping[str, Origin]:
    """Named files with the same columns are there both singly and joined. Only the form that is used needs files."""
    if used is None:
        return origins
    idle: set[str] = set()
    for name, whole in origins.items():
        parts = {part for part, origin in origins.items() if not origin.within and origin.file in whole.within}
        if parts:
            idle |= {name} if name not in used and not parts.isdisjoint(used) else set()
            idle |= parts if parts.isdisjoint(used) else set()
    return {name: origin for name, origin in origins.items() if name not in idle}


def _short_name(name: str, origin: Origin) -> str:
    return name.removesuffix("_files") if origin.kind == "large" else name


def _accepted_names(origins: Mapping[str, Origin]) -> dict[str, str]:
    large = [name for name, origin in origins.items() if origin.kind == "large"]
    alias = {"db": large[0]} if len(large) == 1 else {}
    return alias | {_short_name(*each): each[0] for each in origins.items()}


def _pair_line(variable: str, old: Origin, found: Found) -> str:
    first, last = found.files[0], found.files[-1]
    if old.within and (old.joined or found.files[1:]):
        return f"{variable}: {len(found.files):,} file(s), from {first.place} to {last.place}"
    return f"{variable}: {first.place}" + (f", in place of {old.file}" if first.given != old.file else "")


def _was_large_database(origin: Origin, file: File) -> bool:
    from codeagent.data.formats import errors_prefixed, format_of

    if not origin.as_path or not file.path.is_file():
        return False
    with errors_prefixed(file.place):
        if format_of(file.path) != "sqlite":
            return False
        if (log := Path(f"{file.path.resolve()}-wal")).exists() and log.stat().st_size:
            raise InputError("It must be a file with no pending log, like the large database that it replaces.")
    return True


def _add_earlier_reading(inputs: Inputs, origins: Mapping[str, Origin]) -> None:
    """A script of format 1 has a line that makes a table, or a connection, of each large file's symbol."""
    lines = []
    for name in (name for name in inputs.symbols if origins[name].as_path):
        is_database = isinstance(inputs.symbols[name], Path)
        lone = "database" if is_database else "df"
        taken = {*inputs.symbols, *inputs.read_as.values()}
        variable = inputs.read_as[name] = lone if name == "data_path" else free_name(name.removesuffix("_path"), taken)
        connection = f'sqlite3.connect({name}.as_uri() + "?mode=ro&immutable=1", uri=True)'
        lines.append(f"{variable} = {connection if is_database else name}{READING_MARK}")
    if lines:
        imports = ["import pandas as pd", *["import sqlite3"] * any("= sqlite3." in line for line in lines)]
        inputs.reading_code = "\n".join([*imports, *lines])
