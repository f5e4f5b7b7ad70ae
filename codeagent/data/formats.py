"""The tables in a file of any format. A file's first bytes tell its format, and failing that its name."""

from __future__ import annotations

import codecs
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import webencodings

from codeagent.core.errors import AgentError, InputError
from codeagent.data.columns import Readers, Table
from codeagent.data.delimited import read_delimited
from codeagent.data.json_tables import json_readers
from codeagent.data.options import COMPRESSIONS, FORMATS, ReadOptions, plain_name, spell_option
from codeagent.data.packing import unpacked, zip_members
from codeagent.data.pdf import pdf_readers
from codeagent.data.typed_files import read_columnar, read_statistical, sqlite_readers
from codeagent.data.workbooks import sheet_readers, workbook_suffix

_SIGNATURES = {
    "parquet": rb"PAR1\x15",
    "sqlite": rb"SQLite format 3\0",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "arrow": rb"ARROW1\0|FEA1\0|\xff{4}",
    "dta": rb"<stata_dta>",
    "sav": rb"\$FL[23]@",
    "pdf": rb"%PDF-",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ",
}
_NAMES = {
    "parquet": "Parquet",
    "arrow": "Arrow or Feather",
    "dta": "Stata data",
    "sav": "SPSS data",
    "sas7bdat": "SAS data",
    "xport": "a SAS transport file",
    "zip": "a zip archive or workbook",
    "pdf": "a PDF",
    **{name: f"{name} data" for name in COMPRESSIONS.values()},
}
_MARKUP = re.compile(r"\s*<(!doctype|\?xml|!--|(html|head|meta|body|div|table|style)[\s>])", re.IGNORECASE)


def read_tables(
    source: Path | bytes,
    options: ReadOptions,
    notes: list[str],
    *,
    only_one: bool = False,
    any_lone_sheet: bool = False,
    as_text: Collection[str] = (),
) -> Iterator[Table]:
    """The tables of a file, or the one that `options.sheet` names. Sheets that are left out are added to `notes`.

    A file with one nameless table ignores `sheet`. With `any_lone_sheet`, so does a file with one sheet: a sheet named
    March may be named April in the next file. The columns named in `as_text` get no type that the file does not store,
    and keep words such as N/A.
    """
    with errors_prefixed(None):
        readers = _readers(source, source.name if isinstance(source, Path) else "", options, notes)
    names = list(readers)
    if not names:
        raise InputError(" ".join(["It holds no table.", *notes]))
    if options.sheet is not None and None not in names and not (any_lone_sheet and len(names) == 1):
        names = [_pick_sheet(list(filter(None, names)), options.sheet)]
    if only_one and len(names) > 1:
        listed, example = ", ".join(map(repr, names)), spell_option("sheet", names[0] or "")
        raise InputError(f"It holds several tables: {listed}. Choose one, as in {example}.")
    for sheet in names:
        with errors_prefixed(sheet and f"sheet {sheet!r}"):
            table = readers[sheet](replace(options, sheet=sheet), as_text)
        yield table


@contextmanager
def errors_prefixed(place: str | None) -> Iterator[None]:
    """Turn a failure to read into an `InputError` that starts with `place`, the file or sheet."""
    prefix = f"{place}: " if place else ""
    try:
        yield
    except InputError as error:
        raise type(error)(prefix + error.message) from None
    except OSError as error:
        raise InputError(f"{prefix}It cannot be read ({error.strerror or error}).") from error
    except RecursionError:
        raise InputError(f"{prefix}It is nested too deeply to be a table.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        advice = f"Give its encoding, such as {spell_option('encoding', 'cp1252')}."
        raise InputError(
            f"{prefix}It is not {error.encoding} text (byte {error.object[error.start]:#04x} on line {line}). "
            + (advice if error.encoding == "utf-8" else "It is damaged, or has another encoding.")
        ) from None
    except UnicodeError as error:
        raise InputError(f"{prefix}It holds text that is not valid Unicode ({error}).") from None


@contextmanager
def _library_errors(kind: str) -> Iterator[None]:
    """On a damaged file, the formats' libraries raise errors of every type."""
    try:
        yield
    except (AgentError, ImportError, RecursionError):
        raise
    except MemoryError:
        raise InputError("It does not fit in memory.") from None
    except Exception as error:
        if isinstance(error, UnicodeError) and kind not in _NAMES:
            raise
        cause = str(error) or type(error).__name__
        raise InputError(f"It cannot be read as {_NAMES.get(kind, 'a table')} ({cause}).") from error


def format_of(source: Path | bytes, name: str = "") -> str:
    """A value of `FORMATS` or `COMPRESSIONS`, or "pdf"."""
    if isinstance(source, bytes):
        head = source[:64]
    else:
        with source.open("rb") as file:
            name, head = source.name, file.read(64)
    if not head:
        raise InputError("It is empty.")
    named = FORMATS.get(plain_name(name).suffix.lower())
    signed = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)
    if signed or named not in (None, "workbook", "zip"):  # Many an export named .xls is text.
        return signed or str(named)
    return "json" if webencodings.decode(head, "utf-8")[0].lstrip().startswith(("[", "{")) else "delimited"


def _pick_sheet(names: list[str], wanted: str) -> str:
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if not alike:
        raise InputError(f"It has no sheet or table {wanted!r}. It has: {', '.join(map(repr, names))}.")
    return wanted if wanted in alike else alike[0]


def _readers(
    source: Path | bytes, name: str, options: ReadOptions, notes: list[str], *, is_packed: bool = False
) -> Readers:
    kind = format_of(source, name)
    with _library_errors(kind):
        if kind in ("parquet", "arrow"):
            readers: Readers = {None: partial(read_columnar, kind, source)}
        elif kind == "sqlite":
            readers = sqlite_readers(source)
        elif kind == "delimited":
            # NumPy asks for large pages, which are several times quicker to fill and to free than those of bytes.
            content = source if isinstance(source, bytes) else np.fromfile(source, np.uint8).data
            readers = {None: partial(read_delimited, _as_utf8(memoryview(content), options))}
        else:
            data = source if isinstance(source, bytes) else source.read_bytes()
            if kind == "zip" and workbook_suffix(data):
                kind = "workbook"
            if is_packed and kind in ("zip", *COMPRESSIONS.values()):
                raise InputError("It is packed twice. Unpack it first.")
            readers = _readers_of_bytes(kind, data, name, options, notes)
    return {sheet: _library_errors(kind)(read) for sheet, read in readers.items()}


def _readers_of_bytes(kind: str, data: bytes, name: str, options: ReadOptions, notes: list[str]) -> Readers:
    if kind in COMPRESSIONS.values():
        return _readers(unpacked(data, kind), name, options, notes, is_packed=True)
    if kind == "zip":
        readers: Readers = {}
        for member, content in zip_members(data, notes):
            try:
                with errors_prefixed(None):
                    found = _readers(content, member, replace(options, sheet=None), notes, is_packed=True)
            except InputError as error:
                found = {None: partial(_refuse, error)}  # Only once it is chosen, so that the others can be read.
            readers |= {f"{member}/{sheet}" if sheet else member: read for sheet, read in found.items()}
        return readers
    if kind == "workbook":
        return sheet_readers(data, options, notes)
    if kind == "pdf":
        return pdf_readers(data)
    if kind in ("dta", "sav", "sas7bdat", "xport"):
        return {None: partial(read_statistical, kind, data)}
    return json_readers(str(_as_utf8(memoryview(data), options), "utf-8"), notes, lines=kind == "jsonl")


def _refuse(error: InputError, options: ReadOptions, as_text: Collection[str]) -> Table:
    raise error


def _as_utf8(data: memoryview, options: ReadOptions) -> memoryview:
    codec = codecs.lookup(options.encoding or "utf-8")
    head = webencodings.decode(bytes(data[:1024]), "utf-8")[0]
    if head.count("\0") > 2 and not options.encoding:
        raise InputError(
            "It is not text, nor a table in a known format. If it is UTF-32 text, or UTF-16 without a byte-order mark, "
            f"give its encoding, such as {spell_option('encoding', 'utf-16-le')}."
        )
    if _MARKUP.match(head):
        raise InputError("It is HTML or XML, whatever its name. To read a table from it, save that as CSV or .xlsx.")
    if options.encoding is None and np.asarray(data).max(initial=0) < 0x80:
        return data
    if codec.name == "utf-32":  # Its mark begins like that of UTF-16.
        return memoryview(str(data, codec.name).encode())
    text, used = webencodings.decode(raw := bytes(data), webencodings.Encoding(codec.name, codec), errors="strict")
    return memoryview(raw.removeprefix(codecs.BOM_UTF8) if used.name == "utf-8" else text.encode())
