"""From a file to the tables in it, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from codeagent.core.errors import InputError
from codeagent.data import stored
from codeagent.data.columns import Table
from codeagent.data.delimited import read_delimited
from codeagent.data.grid import read_grid
from codeagent.data.options import FORMATS, ReadOptions, spell_option
from codeagent.data.records import find_records, read_records

_SIGNATURES = {
    b"PAR1": "parquet",
    b"SQLite format 3\0": "sqlite",
    b"PK\3\4": "workbook",
    b"\xd0\xcf\x11\xe0": "workbook",
}


@dataclass(frozen=True)
class Contents:
    """A reader for each table of a file, by its name in the file (None where it has none)."""

    readers: dict[str | None, Callable[[ReadOptions], Table]]
    notes: list[str] = field(default_factory=list)

    def read(self, sheet: str | None, options: ReadOptions) -> Table:
        with naming(sheet and f"sheet {sheet!r}"):
            return self.readers[sheet](replace(options, sheet=sheet))


@contextmanager
def naming(place: str | None) -> Iterator[None]:
    """Say in each error which file or sheet it is about."""
    prefix = f"{place}: " if place else ""
    try:
        yield
    except InputError as error:
        raise InputError(prefix + error.message) from None
    except OSError as error:
        raise InputError(f"{prefix}It cannot be read ({error.strerror or error}).") from error
    except RecursionError:
        raise InputError(f"{prefix}It is nested too deeply to be a table.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{prefix}It is not {error.encoding} text (byte {error.object[error.start]:#04x} on line {line}). Give its "
            f"encoding, such as {spell_option('encoding', 'cp1252')} or {spell_option('encoding', 'utf-16')}."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{prefix}It holds text that is not valid Unicode ({error}).") from None


def format_of(source: Path | bytes) -> str:
    if isinstance(source, bytes):
        suffix, head = "", source[:64]
    else:
        with source.open("rb") as file:
            suffix, head = source.suffix.lower(), file.read(64)
    if not head:
        raise InputError("It is empty.")
    signed = next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None)
    braced = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"[", b"{"))
    return signed or FORMATS.get(suffix) or ("json" if braced else "delimited")


def decode(data: bytes, options: ReadOptions) -> str:
    return data.decode(options.encoding or "utf-8").removeprefix("\ufeff")


def as_utf8(data: bytes, options: ReadOptions) -> bytes:
    return data if options.encoding is None and data.isascii() else decode(data, options).encode()


def open_contents(source: Path | bytes, options: ReadOptions, *, any_lone_sheet: bool = False) -> Contents:
    """The tables of a file, or the one that `options.sheet` names. A file with one nameless table ignores `sheet`.

    With `any_lone_sheet` so does one with a single sheet, since March's sheet is named April in the next file.
    """
    contents = _contents(source, options)
    if not contents.readers:
        raise InputError("It holds no table.")
    if options.sheet is None or None in contents.readers or (any_lone_sheet and len(contents.readers) == 1):
        return contents
    sheet = pick_sheet(list(filter(None, contents.readers)), options.sheet)
    return Contents({sheet: contents.readers[sheet]})


def pick_sheet(names: list[str], wanted: str) -> str:
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if not alike:
        raise InputError(f"It has no sheet or table {wanted!r}. It has: {', '.join(map(repr, names))}.")
    return wanted if wanted in alike else alike[0]


def _contents(source: Path | bytes, options: ReadOptions) -> Contents:
    kind = format_of(source)
    if kind == "parquet":
        return Contents({None: lambda chosen: Table(stored.read_parquet(source), chosen)})
    if kind == "sqlite":
        return Contents({name: partial(_database_table, source, name) for name in stored.table_names(source)})
    if kind == "workbook":
        return _workbook(_bytes(source), options)
    if kind == "delimited":
        return Contents({None: partial(read_delimited, as_utf8(_bytes(source), options))})
    found = find_records(decode(_bytes(source), options), lines=kind == "jsonl")
    return Contents({key: partial(read_records, records) for key, records in found.items()})


def _bytes(source: Path | bytes) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


def _database_table(source: Path | bytes, name: str, options: ReadOptions) -> Table:
    return Table(stored.read_database_table(source, name), options)


def _workbook(data: bytes, options: ReadOptions) -> Contents:
    from codeagent.data.workbook import is_prose, read_sheets, sheet_grid

    sheets = read_sheets(data)
    prose = [name for name, sheet in sheets.items() if is_prose(sheet)]
    if options.sheet is not None or len(prose) == len(sheets):
        prose = []

    def read(name: str, chosen: ReadOptions) -> Table:
        return read_grid(sheet_grid(sheets[name]), chosen)

    return Contents(
        {name: partial(read, name) for name in sheets if name not in prose},
        [f"Left out the sheet {name!r}, which holds notes." for name in prose],
    )
