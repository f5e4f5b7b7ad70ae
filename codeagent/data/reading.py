"""`read_table`: one file as one DataFrame."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.core.errors import InputError, needs_extra
from codeagent.data.options import ReadOptions, spell_option

if TYPE_CHECKING:
    import pandas as pd

STDIN = "-"


class ReadWarning(UserWarning):
    """Rows were left out of a table, or a column that looks like numbers or dates stayed text."""


def read_table(path: str | Path, **options: Any) -> pd.DataFrame:
    """Read a CSV, TSV, Excel, Parquet, JSON, JSON Lines or SQLite file. `options` are the fields of `ReadOptions`.

    Raises `InputError` where the file has more than one reading, naming the option that settles it.
    """
    chosen = ReadOptions(**options)
    with needs_extra("data", "Reading a table"):
        from codeagent.data.formats import naming, open_contents

        with naming(str(path)):
            contents = open_contents(as_source(path), chosen)
            first, *others = contents.readers
            if others:
                names = ", ".join(map(repr, contents.readers))
                raise InputError(
                    f"It holds several tables: {names}. Choose one, as in {spell_option('sheet', first or '')}."
                )
            table = contents.read(first, chosen)
    for note in contents.notes + table.notes:
        warnings.warn(f"{path}: {note}", ReadWarning, stacklevel=2)
    return table.frame


def as_source(file: str | Path) -> Path | bytes:
    """The file's path; or the bytes of standard input or a pipe, since those can be read only once."""
    if file == STDIN:
        return sys.stdin.buffer.read()
    path = Path(file).expanduser()
    return path.read_bytes() if path.is_fifo() else path
