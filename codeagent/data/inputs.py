"""Reading a file as one DataFrame, or files, folders and standard input as the symbols of a sandbox."""

from __future__ import annotations

import builtins
import keyword
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from codeagent.core.errors import InputError, needs_extra
from codeagent.core.text import clip
from codeagent.data.options import FORMATS, ReadOptions

if TYPE_CHECKING:
    import pandas as pd

Given: TypeAlias = str | Path

STDIN = "-"
DEFINITIONS = "codeagent.md"
READING_MARK = "  # Worked out anew for each file."
LARGE_FILE_BYTES = 64_000_000
MAX_FILES = 200
_BASE_MEMORY_MB, _COPIES_IN_MEMORY = 512, 5
_BASE_SECONDS, _MB_PER_SECOND = 30, 4
_MOST_DESCRIBED = 9000
_USUAL = "df dt matplotlib mpl np numpy pa pandas pd plt px pyarrow result scipy seaborn sklearn sm smf sns sp stats"
_RESERVED = frozenset((*_USUAL.split(), *keyword.kwlist, *dir(builtins), *sys.stdlib_module_names, "exit", "quit"))


class ReadWarning(UserWarning):
    """Rows were left out of a table, or a column that looks like numbers or dates stayed text."""


@dataclass(frozen=True)
class Origin:
    """Where a symbol came from, and how it was read."""

    file: str
    options: ReadOptions
    """With those that were worked out from the file. `options.sheet` is the sheet or table."""
    as_path: bool = False
    """The symbol is the file's path, not a DataFrame."""

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file, "options": self.options.to_dict(), "as_path": self.as_path}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Origin:
        try:
            return cls(**{**data, "options": ReadOptions(**data["options"])})
        except (KeyError, TypeError) as error:
            raise InputError(f"{data!r} is not the record of an input ({error}).") from None


@dataclass
class Inputs:
    symbols: dict[str, Any] = field(default_factory=dict)
    """A DataFrame, or the `Path` of a large file, by name."""
    origins: dict[str, Origin] = field(default_factory=dict)
    columns: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each symbol's column types; from a sample for a `Path`, and as `table.column` for a database's."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """What the model needs to know of each `Path`. No cell values."""
    read_code: dict[str, str] = field(default_factory=dict)
    """The expression that reads each `Path`."""
    read_as: dict[str, str] = field(default_factory=dict)
    """The variable that `reading_code` reads each `Path` into, and that its description names."""
    notes: list[str] = field(default_factory=list)
    """What was left out or left as text. For the user only: they quote cells."""
    definitions: str = ""
    """The text of each `codeagent.md` beside the files."""
    bytes_in_memory: int = 0

    @property
    def file_names(self) -> tuple[str, ...]:
        files = dict.fromkeys(origin.file for origin in self.origins.values())
        return tuple("standard input" if file == STDIN else Path(file).name for file in files)

    @property
    def reading_code(self) -> str:
        """The code that reads every `Path`. It runs in the sandbox before any other."""
        lines = [f"{self.read_as[name]} = {code}{READING_MARK}" for name, code in self.read_code.items()]
        imports = ["import pandas as pd", *["import sqlite3"] * any("= sqlite3." in line for line in lines)]
        return "\n".join([*imports, *lines]) if lines else ""

    @property
    def memory_mb(self) -> int:
        """A memory limit for the sandbox that fits the data."""
        return _BASE_MEMORY_MB + _COPIES_IN_MEMORY * self.bytes_in_memory // 2**20

    @property
    def seconds(self) -> int:
        return _BASE_SECONDS + self.bytes_in_memory // (_MB_PER_SECOND * 2**20)


@dataclass(frozen=True)
class _Found:
    origin: Origin
    value: Any
    notes: list[str]


def read_table(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, Parquet, JSON, JSON Lines or SQLite file. `options` are the fields of `ReadOptions`.

    Raises `InputError` where the file has more than one reading, naming the option that settles it.
    """
    chosen = ReadOptions(**options)
    notes: list[str] = []
    with needs_extra("data", "Reading a table"):
        from codeagent.data.formats import errors_prefixed, read_tables

        with errors_prefixed(str(path)):
            [table] = read_tables(_as_source(path), chosen, notes, only_one=True)
    for note in notes + table.notes:
        warnings.warn(f"{path}: {note}", ReadWarning, stacklevel=2)
    return table.frame


def load_inputs(sources: Iterable[str | Path], options: ReadOptions | None = None) -> Inputs:
    """Every table of every source (a file, a folder, or "-" for standard input), each under a name of its own."""
    inputs = Inputs()
    files = _files(sources, inputs.notes)
    beside = dict.fromkeys(Path(file).expanduser().resolve().with_name(DEFINITIONS) for file in files if file != STDIN)
    inputs.definitions = "\n\n".join(path.read_text("utf-8-sig").strip() for path in beside if path.is_file())
    found = [each for file in files for each in _load(file, options or ReadOptions())]
    for each in found:
        _add(inputs, _name(each.origin, [other.origin for other in found], inputs), each)
    return inputs


def reload_inputs(
    origins: Mapping[str, Origin], sources: Iterable[str | Path], options: ReadOptions | None = None
) -> Inputs:
    """Read new files under the names of earlier ones, and with their options, except for those set in `options`."""
    inputs = Inputs()
    files = _pair(list(dict.fromkeys(origin.file for origin in origins.values())), _files(sources, inputs.notes))
    piped = _as_source(STDIN) if STDIN in files.values() else None
    for name, origin in origins.items():
        alone = sum(other.file == origin.file for other in origins.values()) == 1
        chosen = ReadOptions(**origin.options.to_dict() | (options.to_dict() if options else {}))
        if not alone:
            chosen = replace(chosen, sheet=origin.options.sheet)
        found, *others = _load(files[origin.file], chosen, piped=piped, any_lone_sheet=alone)
        if others or (not alone and found.origin.options.sheet is None):
            raise InputError(f"{files[origin.file]} does not hold the same tables as {origin.file} did.")
        _add(inputs, name, found, was_path=origin.as_path)
    return inputs


def _files(sources: Iterable[str | Path], notes: list[str]) -> list[str]:
    files: dict[object, str] = {}
    for source in [sources] if isinstance(sources, str | Path) else sources:
        path = Path(source).expanduser()
        for file in _in_folder(path, notes) if source != STDIN and path.is_dir() else [str(source)]:
            files.setdefault(Path(file).resolve(), file)
    if len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} files are more than the limit of {MAX_FILES}. Name the ones you need.")
    return list(files.values())


def _in_folder(folder: Path, notes: list[str]) -> list[str]:
    try:
        entries = sorted(
            path for path in folder.iterdir() if not path.name.startswith((".", "~$", "Thumbs.db", DEFINITIONS))
        )
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be read ({error.strerror}).") from error
    tables = [path for path in entries if path.suffix.lower() in FORMATS and path.is_file()]
    if not tables:
        raise InputError(f"The folder {folder} holds no file that ends in {', '.join(FORMATS)}.")
    if others := sorted(path.name for path in set(entries) - set(tables)):
        notes.append(f"{folder}: Left out {', '.join(others[:5])}{' and more' if others[5:] else ''}.")
    return list(map(str, tables))


def _pair(old: list[str], new: list[str]) -> dict[str, str]:
    """Match old files to new by name, then by name without digits (sales_03.csv, sales_04.csv), then in order."""
    if len(old) != len(new):
        raise InputError(f"Give {len(old)} file(s), in place of {', '.join(old)}; got {len(new)}.")
    pairs: dict[str, str] = {}
    for key in (lambda file: Path(file).name, lambda file: list(filter(str.isalpha, Path(file).stem)), lambda _: ""):
        for file in old:
            match = next((other for other in new if other not in pairs.values() and key(other) == key(file)), None)
            if match is not None:
                pairs.setdefault(file, match)
    return pairs


def _load(
    file: str,
    options: ReadOptions,
    *,
    piped: Path | bytes | None = None,
    any_lone_sheet: bool = False,
) -> Iterator[_Found]:
    with needs_extra("data", "Reading a table"):
        from codeagent.data.formats import errors_prefixed, read_tables

        place = "standard input" if file == STDIN else file
        with errors_prefixed(place):
            source = piped if piped and file == STDIN else _as_source(file)
            left_out: list[str] = []
            for table in read_tables(source, options, left_out, any_lone_sheet=any_lone_sheet):
                sheet = f" ({table.options.sheet})" if table.options.sheet else ""
                notes = [f"{place}: {note}" for note in left_out] + [f"{place}{sheet}: {note}" for note in table.notes]
                yield _Found(Origin(file, table.options), table.frame, notes)


def _as_source(file: str | Path) -> Path | bytes:
    """The file's path; or the bytes of standard input or a pipe, since those can be read only once."""
    if file == STDIN:
        return sys.stdin.buffer.read()
    path = Path(file).expanduser()
    return path.read_bytes() if path.is_fifo() else path


def _name(origin: Origin, origins: list[Origin], inputs: Inputs) -> str:
    if len(origins) == 1:
        return "data_path" if origin.as_path else "df"
    stem, sheet = "stdin" if origin.file == STDIN else Path(origin.file).stem, origin.options.sheet
    files = [other.file for other in origins]
    label = stem if files.count(origin.file) == 1 else str(sheet) if len(set(files)) == 1 else f"{stem} {sheet}"
    return _free_name(f"{label} path" if origin.as_path else label, inputs)


def _free_name(label: str, inputs: Inputs) -> str:
    """A variable name that is not in use: `Q1 Sales (final)` becomes `q1_sales_final`."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", label).casefold())
    letters = unicodedata.normalize("NFKC", letters)  # As Python does to the identifiers in code.
    words = "".join(letter if f"a{letter}".isidentifier() else " " for letter in letters.replace("_", " ")).split()
    name = "_".join(words)[:48].rstrip("_") or "table"
    if not name.isidentifier():
        name = f"table_{name}"
    if name in _RESERVED:
        name += "_table"
    taken = {*inputs.symbols, *inputs.read_as.values()}
    return next(free for number in count(1) if (free := f"{name}_{number}" if number > 1 else name) not in taken)


def _add(inputs: Inputs, name: str, found: _Found, *, was_path: bool = False) -> None:
    inputs.symbols[name], inputs.origins[name] = found.value, found.origin
    inputs.notes += [note for note in found.notes if note not in inputs.notes]
    frames: dict[str | None, Any] = {None: found.value}
    inputs.columns[name] = {
        f"{table}.{column}" if table else str(column): str(kind)
        for table, frame in frames.items()
        for column, kind in frame.dtypes.items()
    }
    if was_path:
        # If pandas would misread the file that replaces a large one, the symbol holds the table instead of a path.
        inputs.read_code[name] = name
        lone_name = "df" if None in frames else "database"
        inputs.read_as[name] = lone_name if name == "data_path" else _free_name(name.removesuffix("_path"), inputs)
        inputs.descriptions[name] = _description(inputs.read_as[name], frames)
    inputs.bytes_in_memory += int(found.value.memory_usage().sum())


def _description(name: str, frames: dict[str | None, pd.DataFrame]) -> str:
    """For a prompt: names and types, and no cell values."""
    kind = "pandas DataFrame" if None in frames else f"SQLite database: use pd.read_sql(query, {name})"
    lines = [f"`{name}` is already loaded. It is a large {kind}."]
    for table, frame in frames.items():
        columns = ", ".join(f"{column!r}: {kind}" for column, kind in frame.dtypes.items())
        lines.append(f"Columns{f' of table {table!r}' if table else ''}: {clip(columns, _MOST_DESCRIBED // 2)}")
    return clip("\n".join(lines), _MOST_DESCRIBED)
