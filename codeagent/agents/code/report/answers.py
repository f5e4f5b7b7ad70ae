"""An answer of any type and the files made with it, as bounded blocks of text, tables and pictures."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, Literal

from codeagent.agents.code.findings import Findings
from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.jsonable import jsonable, library_of
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip
from codeagent.data.display import TextColumn, is_tabular, plain_text, text_column

MOST_ROWS, MOST_COLUMNS, MOST_PARTS = 200, 40, 12
MOST_CHARACTERS, MOST_OF_A_CELL, MOST_TABLES = 20_000, 300, 30
MOST_FIGURES, MOST_FIGURE_BYTES = 20, 10_000_000
_MOST_PIXELS = 25_000_000
_LONGEST_HEADLINE, _LONGEST_SIDE = 60, 2000
_MOST_OF_AN_ARRAY = 1000  # Past this, NumPy itself writes only the ends.


@dataclass(frozen=True)
class Block:
    """`text` is a picture's PNG file in Base64. `left_out` says how many rows and columns are not shown."""

    kind: Literal["headline", "text", "markdown", "table", "picture"]
    title: str = ""
    text: str = ""
    columns: tuple[TextColumn, ...] = ()
    left_out: str = ""


def blocks_of(answer: Any) -> list[Block]:
    """A record or a dict that holds tables is shown part by part."""
    if isinstance(answer, Findings):
        more = f"{len(answer.tables) - MOST_TABLES:,} more tables" if len(answer.tables) > MOST_TABLES else ""
        tables = (_block(table, title) for title, table in islice(answer.tables.items(), MOST_TABLES))
        return [Block("markdown", text=clip(answer.text, MOST_CHARACTERS), left_out=more), *tables]
    answer = _fields_of(answer)
    parts = dict(enumerate(answer, 1)) if isinstance(answer, list | tuple) and len(answer) <= MOST_PARTS else answer
    is_divisible = isinstance(parts, Mapping) and len(parts) <= MOST_PARTS and not is_tabular(answer)
    if is_divisible and any(is_tabular(part) or library_of(part) == "PIL" for part in parts.values()):
        return [_block(_fields_of(part), str(name)) for name, part in parts.items()]
    return [_block(answer)]


def _fields_of(value: Any) -> Any:
    return field_values(value) if is_record(value) else value


def _block(value: Any, title: str = "") -> Block:
    if library_of(value) == "PIL":
        from codeagent.core.pixels import as_shown

        return Block("picture", title, jsonable(as_shown(value, _LONGEST_SIDE)))
    if is_tabular(value) and find_spec("pandas"):
        with suppress(ValueError, TypeError):  # Records that make no table are shown as text.
            return _table(value, title)
    if isinstance(value, Mapping) and value:
        return _pairs(value, title)
    if isinstance(value, list | tuple) and len(value) > MOST_ROWS:
        return Block("text", title, _text(value[:MOST_ROWS]), left_out=_left_out(len(value), 1))
    text = _grouped([_text(value)])[0] if isinstance(value, float) else _text(value)
    return Block("headline" if 0 < len(text) <= _LONGEST_HEADLINE and "\n" not in text else "text", title, text)


def _text(value: Any) -> str:
    if library_of(value) == "numpy" and getattr(value, "size", 0) > _MOST_OF_AN_ARRAY:
        return f"{value}\n\nAn array of shape {value.shape}, with its middle left out."
    try:
        return clip(plain_text(value), MOST_CHARACTERS)
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return f"This {type(value).__name__} is too long to write out."


def _table(value: Any, title: str) -> Block:
    from codeagent.data.encoders import as_frame

    frame = as_frame(value[:MOST_ROWS] if isinstance(value, list) else value.head(MOST_ROWS))
    columns = [text_column(name, cells) for name, cells in frame.iloc[:, :MOST_COLUMNS].items()]
    columns = [each._replace(texts=_grouped(each.texts)) if each.is_numeric else each for each in columns]
    return Block("table", title, columns=_clipped(columns), left_out=_left_out(len(value), frame.shape[1]))


def _pairs(value: Mapping[Any, Any], title: str) -> Block:
    shown = dict(islice(value.items(), MOST_ROWS))
    is_numeric = all(isinstance(item, int | float) for item in shown.values())
    keys = ["key", *(_text(key) if isinstance(key, int) else str(key) for key in shown)]
    values = ["value", *map(_text, shown.values())]
    columns = [TextColumn(keys, False), TextColumn(values, is_numeric)]
    return Block("table", title, columns=_clipped(columns), left_out=_left_out(len(value), 2))


def _grouped(numbers: list[str]) -> list[str]:
    """Commas between thousands, from 10,000. A whole number gets none, since it may be a year or an id."""
    found = [re.fullmatch(r"(-?)(\d{4,})(\.\d+)", text) for text in numbers]
    if not any(each and len(each[2]) > 4 for each in found):
        return numbers
    return [f"{each[1]}{int(each[2]):,}{each[3]}" if each else text for each, text in zip(found, numbers, strict=True)]


def _clipped(columns: list[TextColumn]) -> tuple[TextColumn, ...]:
    return tuple(each._replace(texts=[clip(str(text), MOST_OF_A_CELL) for text in each.texts]) for each in columns)


def _left_out(rows: int, columns: int) -> str:
    sizes = {"rows": (rows, MOST_ROWS), "columns": (columns, MOST_COLUMNS)}
    return " and ".join(f"{size - most:,} of {size:,} {name}" for name, (size, most) in sizes.items() if size > most)


def figures_and_files(artifacts: Sequence[Artifact]) -> tuple[list[Block], list[Artifact]]:
    """Only a PNG is a figure: other kinds may carry a script."""
    figures: list[Block] = []
    files, room = [], MOST_FIGURE_BYTES
    for artifact in artifacts:
        if len(figures) < MOST_FIGURES and len(artifact.data) <= room and _is_png(artifact):
            figures.append(Block("picture", _caption(artifact.name, len(figures) + 1), jsonable(artifact.data)))
            room -= len(artifact.data)
        else:
            files.append(artifact)
    return figures, files


def _caption(file: str, number: int) -> str:
    """`revenue_by_month.png` gives "Figure 1. Revenue by month". A chart that was never saved has only its number."""
    words = re.sub(r"^figure-\d+$", "", PurePosixPath(file).stem).replace("_", " ").strip()
    return f"Figure {number}" + (f". {words[0].upper()}{words[1:]}" if words else "")


def _is_png(artifact: Artifact) -> bool:
    if artifact.media_type != "image/png":
        return False
    from codeagent.core.pixels import untrusted_png

    try:
        untrusted_png(artifact.data, _MOST_PIXELS)
    except InputError:
        return False
    return True
