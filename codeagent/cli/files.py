"""The options that say how files are read, and where results go."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from codeagent.cli.groups import OptionGroup

if TYPE_CHECKING:
    from io import BufferedReader

    from codeagent.data import ReadOptions

DEFAULT_FOLDER = Path("codeagent-output")

Files = Annotated[
    list[str] | None,
    Argument(metavar="FILES", help="CSV, Excel, Parquet, JSON or SQLite files, a folder, or - for stdin."),
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of a text file that is not UTF-8, such as cp1252.")]
AsJson = Annotated[bool, Option("--json", help="Print the answer alone on stdout, as JSON; the rest goes to stderr.")]
Out = Annotated[
    Path | None, Option(metavar="FILE", help="Write the answer to a new .csv, .xlsx, .parquet or .json file.")
]
Folder = Annotated[Path, Option(metavar="DIR", help="Where the figures and files that the code makes are saved.")]
Private = Annotated[bool, Option("--private", help="Send the model column names and types only, and no value.")]


@dataclass
class ReaderOptions(OptionGroup):
    encoding: Encoding = None
    separator: Annotated[str | None, Option(metavar="CHAR", help="Between fields: one character, or tab.")] = None
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark.")] = None
    date_order: Annotated[str | None, Option(metavar="dmy|mdy|ymd", help="How to read a date such as 03/04/2025.")] = (
        None
    )
    header_row: Annotated[
        int | None, Option(metavar="N", help="The row with the column names, from 1; 0 for none.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="Only this sheet or database table.")] = None

    def chosen(self) -> ReadOptions:
        from codeagent.data import ReadOptions

        return ReadOptions(**asdict(self))


def given_or_piped(files: list[str] | None) -> list[str]:
    """With no file named, data that is piped or redirected in."""
    with suppress(OSError, AttributeError):  # Standard input may be closed.
        mode = 0 if files else os.fstat(sys.stdin.fileno()).st_mode
        if (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)) and cast("BufferedReader", sys.stdin.buffer).peek(1):
            return ["-"]
    return files or []
