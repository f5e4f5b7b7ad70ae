"""The options for reading a file, and the formats that are known by their suffix."""

from __future__ import annotations

import codecs
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal

from codeagent.core.errors import InputError

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy", "ymd"]

FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".sqlite", ".sqlite3", ".db"), "sqlite"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), "arrow"),
    **dict.fromkeys((".sav", ".zsav"), "sav"),
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
    ".zip": "zip",
    ".json": "json",
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}


class AmbiguousFile(InputError):
    """The file has two readings with different values, such as day or month first, and only its user can choose."""


def plain_name(name: str | PurePath) -> PurePath:
    """A file's name without the suffix of its compression: sales.csv for sales.csv.gz."""
    path = PurePath(name)
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def is_table_file(name: str | PurePath) -> bool:
    """Whether the reader takes a file of this name for one that holds tables."""
    return plain_name(name).suffix.lower() in FORMATS


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """A field left at `None` is worked out from the file. If the file is ambiguous, reading raises `InputError`."""

    encoding: str | None = None
    """Of a text file. A byte-order mark decides; without one it is UTF-8, unless named."""
    separator: str | None = None
    """One character, or "tab"."""
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    header_row: int | None = None
    """The row with the column names, counted from 1 as a spreadsheet does; 0 if there is none."""
    sheet: str | None = None
    """A sheet of a workbook, or a table of a database or JSON document."""

    def __post_init__(self) -> None:
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        separator, row = self.separator or ",", self.header_row or 0
        self._check("encoding", _is_text_encoding(self.encoding or "utf-8"), "a name such as cp1252 or utf-16")
        self._check(
            "separator",
            len(separator) == 1 and separator.isascii() and separator not in '"\r\n',
            'one ASCII character, or "tab"',
        )
        self._check("decimal", self.decimal in (None, ".", ","), '"." or ","')
        self._check("date_order", self.date_order in (None, "dmy", "mdy", "ymd"), "dmy, mdy or ymd")
        self._check("header_row", isinstance(row, int) and row >= 0, "a row number from 1, or 0 for no header")

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as JSON data that `ReadOptions(**data)` takes back."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def _check(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise InputError(f"The option {name} cannot be {getattr(self, name)!r}. Give {expected}.")


def spell_option(name: str, value: str | int) -> str:
    """An option as both the command line and Python take it, for messages."""
    flag = value if str(value).isalnum() else repr(value)
    return f"--{name.replace('_', '-')} {flag} ({name}={value!r})"


def _is_text_encoding(name: str) -> bool:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        return False
    return True
