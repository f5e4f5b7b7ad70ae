"""The files and databases that paths, folders, patterns and addresses stand for."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from codeagent.core.errors import InputError
from codeagent.data.options import FORMATS, is_table_file, plain_name
from codeagent.databases import Database, is_database

STDIN = "-"
DEFINITIONS = "codeagent.md"
MAX_FILES = 10_000
DOCUMENTS = (".txt", ".md", ".rst", ".html", ".htm", ".xml", ".pdf", ".docx", ".geojson")
_MOST_ENTRIES = 200_000
_MOST_DEFINITIONS = 100_000
_NO_DATA = ("__pycache__", "__MACOSX", "_SUCCESS", "_temporary", "codeagent-output", "node_modules", "Thumbs.db")
# These keep replaced and deleted rows in their files, and a log that says which files count.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/version-hint.text": "Iceberg"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    given: str
    label: str
    """Its path below the folder that it was found in, or else its name, with its folders where names repeat."""
    database: Database | None = field(default=None, compare=False)
    """If it was given by its address. `given` then holds no credentials."""

    @cached_property
    def path(self) -> Path:
        return Path(self.given).expanduser()

    @property
    def place(self) -> str:
        return "standard input" if self.given == STDIN else self.given

    @cached_property
    def stem(self) -> str:
        return "stdin" if self.given == STDIN else plain_name(self.given).stem

    @property
    def family(self) -> str:
        """What sales_03.csv and sales_04.csv have in common."""
        return "".join(filter(str.isalpha, self.stem)).casefold()


@dataclass
class Files:
    named: list[File] = field(default_factory=list)
    gathered: list[File] = field(default_factory=list)
    """From the folders and patterns in `within`."""
    within: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    definitions: str = ""


def find_files(sources: Iterable[Any]) -> Files:
    found = Files()
    named: dict[Path, str] = {}
    gathered: dict[Path, Path] = {}
    roots: list[Path] = []
    databases: list[File] = []
    for given in sources:
        if is_address(given):
            database = Database.of(given)
            databases.append(File(database.origin, database.name, database))
            continue
        source = os.fspath(given)
        path = Path(source).expanduser()
        if re.match(r"\w\w+://", source):
            raise InputError(f"{source.partition('?')[0]} is not on this machine. Download it, and give the file.")
        if source != STDIN and (os.path.isdir(path) or (glob.has_magic(source) and not os.path.lexists(path))):
            root, paths = _gather(path, found.notes)
            gathered |= {each.resolve(): each for each in paths}
            found.within += (source,) * (source not in found.within)
            roots.append(root)
        elif path.name != DEFINITIONS:
            named.setdefault(path.resolve(), source)
    if len(named) + len(gathered) > MAX_FILES:
        raise InputError(f"There are more files than the limit of {MAX_FILES:,}. Name the ones you need.")
    found.notes = list(dict.fromkeys(found.notes))
    found.named = _named(list(named.values()))
    if roots:
        top = common_folder(roots)
        found.gathered = [File(str(path), _below(top, path)) for real, path in gathered.items() if real not in named]
    beside = [file.path.parent for file in (*found.named, *found.gathered) if file.given != STDIN]
    found.definitions = _definitions([*roots, *beside])
    found.named += databases
    return found


def _named(sources: list[str]) -> list[File]:
    paths = [Path(source).expanduser().absolute() for source in sources]
    labels = ["standard input" if source == STDIN else Path(source).name for source in sources]
    if len(set(labels)) < len(labels):  # As when the shell expands year=*/part.csv.
        top = common_folder(paths)
        labels = [_below(top, path) for path in paths]
    return list(map(File, sources, labels))


def common_folder(paths: Iterable[Path]) -> str:
    """Empty for paths on different drives of Windows."""
    try:
        return os.path.commonpath([os.path.abspath(path) for path in paths])
    except ValueError:
        return ""


def _below(folder: str, path: Path) -> str:
    return Path(os.path.relpath(path, folder) if folder else os.path.abspath(path)).as_posix()


def is_address(source: object) -> bool:
    """Whether it names a database in another way than by its file."""
    is_file = isinstance(source, str | os.PathLike) and os.path.exists(os.path.expanduser(source))
    return not is_file and is_database(source)


def from_folder(folder: Path, source: str) -> str | Path:
    """A source that a file in `folder` names."""
    if is_address(source):
        return source
    path = folder / Path(source).expanduser()
    is_pattern = glob.has_magic(source) and not os.path.lexists(path)
    return os.path.join(glob.escape(str(folder)), os.path.expanduser(source)) if is_pattern else path


def as_source(file: str | Path) -> Path | bytes:
    """The file's path; or the bytes of standard input or a pipe, since those can be read only once."""
    if file == STDIN:
        return sys.stdin.buffer.read()
    path = Path(file).expanduser()
    return path.read_bytes() if path.is_fifo() else path


def partitions(files: list[File]) -> dict[str, list[str | int | None]]:
    """The columns that folders such as year=2025 stand for, with each file's value."""
    keys = [dict(re.findall(r"([^/=]+)=([^/]*)/", file.label)) for file in files]
    columns: dict[str, list[str | int | None]] = {}
    for key in dict.fromkeys(key for each in keys for key in each):
        texts = [None if (text := each.get(key, _NO_PARTITION)) == _NO_PARTITION else unquote(text) for each in keys]
        is_whole = all(re.fullmatch(r"0|-?[1-9]\d{0,14}", text, re.ASCII) for text in texts if text is not None)
        columns[unquote(key)] = [int(text) if text and is_whole else text for text in texts]
    return columns


def _gather(path: Path, notes: list[str]) -> tuple[Path, list[Path]]:
    """The folder that the files lie below, and the files. Whatever a pattern matches is wanted, whatever its kind."""
    if path.is_dir():
        return path, _in_folder(path, notes)
    matches = [Path(each) for each in sorted(islice(glob.iglob(str(path), recursive=True), _MOST_ENTRIES))]
    files = [each for each in matches if each.is_file() and not _is_clutter(each.name)]
    if "**" not in str(path):
        files += [file for each in matches if each.is_dir() for file in _in_folder(each, notes)]
    if not files:
        raise InputError(f"No file matches {path}.")
    return Path(*takewhile(lambda part: not glob.has_magic(part), path.parts)), files


def _in_folder(folder: Path, notes: list[str]) -> list[Path]:
    """Only tables and documents, since a folder may also hold programs and keys."""
    try:
        entries = list(islice(_walk(folder), _MOST_ENTRIES))
    except OSError as error:
        raise InputError(f"The folder {error.filename or folder} cannot be read ({error.strerror}).") from error
    if len(entries) == _MOST_ENTRIES:
        raise InputError(f"The folder {folder} holds over {_MOST_ENTRIES:,} files. Name the ones you need.")
    wanted = {
        path: (is_table_file(path) or path.suffix.lower() in (*DOCUMENTS, ".duckdb")) and path.is_file()
        for path in entries
    }
    if not any(wanted.values()):
        raise InputError(f"The folder {folder} holds no file that ends in {', '.join([*FORMATS, *DOCUMENTS])}.")
    if others := [path.relative_to(folder).as_posix() for path in entries if not wanted[path]]:
        notes.append(f"{folder}: Left out {', '.join(others[:5])}{' and more' if others[5:] else ''}.")
    return [path for path in entries if wanted[path]]


def _walk(folder: Path) -> Iterator[Path]:
    """A link to a folder is not followed."""
    for log, kind in _TABLE_LOGS.items():
        if (folder / log).exists():
            raise InputError(f"{folder} is a {kind} table, whose files also hold deleted rows. Export it to Parquet.")
    for path in sorted(folder.iterdir(), key=str):  # Paths themselves have another order on Windows.
        if _is_clutter(path.name):
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _walk(path)
        else:
            yield path


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in (*_NO_DATA, DEFINITIONS)


def _definitions(folders: list[Path]) -> str:
    texts = []
    for path in dict.fromkeys(folder.resolve() / DEFINITIONS for folder in dict.fromkeys(folders)):
        if os.path.isfile(path):
            if path.stat().st_size > _MOST_DEFINITIONS:
                raise InputError(f"{path} goes into every prompt, so it may have {_MOST_DEFINITIONS:,} bytes at most.")
            try:
                texts.append(path.read_text("utf-8-sig").strip())
            except (OSError, UnicodeError) as error:
                raise InputError(f"{path} cannot be read as UTF-8 text ({error}).") from None
    return "\n\n".join(texts)
