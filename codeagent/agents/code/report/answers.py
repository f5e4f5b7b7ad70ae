"""An answer of any type and the files made with it, as bounded blocks of text, tables and pictures."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from typing import Any, Literal

from codeagent.core.errors import InputError
from codeagent.core.execution import Artifact
from codeagent.core.jsonable import library_of
from codeagent.core.records import field_values, is_record
from codeagent.core.text import clip
from codeagent.data.display import cell_texts, is_tabular, narrowed, plain_text

MOST_ROWS, MOST_COLUMNS, MOST_OF_A_CELL, MOST_PARTS = 200, 40, 300, 12
MOST_FIGURES, MOST_FIGURE_BYTES, MOST_NAMES = 20, 10_000_000, 50
_MOST_PIXELS = 25_000_000
_LONGEST_HEADLINE, _LONGEST_SIDE = 60, 2000
_MOST_OF_AN_ARRAY = 1000  # Past this, NumPy itself writes only the ends.


@dataclass(frozen=True)
class Block:
    """`text` is a picture's address. The first of a table's `rows` names the columns."""

    kind: Literal["headline", "text", "table", "picture"]
    title: str = ""
    text: str = ""
    rows: list[tuple[str, ...]] = field(default_factory=list)
    numeric: list[bool] = field(default_factory=list)
    left_out: str = ""


def blocks_of(answer: Any) -> list[Block]:
    """A record or a dict that holds tables is shown part by part."""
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
        return Block("picture", title, _picture(value))
    if is_tabular(value) and find_spec("pandas"):
        return _table(value, title)
    if isinstance(value, Mapping) and value:
        return _pairs(value, title)
    if isinstance(value, list | tuple) and len(value) > MOST_ROWS:
        return Block("text", title, _text(value[:MOST_ROWS]), left_out=_left_out(len(value), 1))
    text = _text(value)
    return Block("headline" if 0 < len(text) <= _LONGEST_HEADLINE and "\n" not in text else "text", title, text)


def _text(value: Any) -> str:
    if library_of(value) == "numpy" and getattr(value, "size", 0) > _MOST_OF_AN_ARRAY:
        return f"{value}\n\nAn array of shape {value.shape}, with its middle left out."
    try:
        return plain_text(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return f"This {type(value).__name__} is too long to write out."


def _picture(image: Any) -> str:
    from codeagent.agents.images.pixels import as_shown

    as_shown(image, _LONGEST_SIDE).save(png := io.BytesIO(), "PNG")
    return data_uri(png.getvalue())


def _table(value: Any, title: str) -> Block:
    from codeagent.data.encoders import as_frame

    frame = as_frame(value[:MOST_ROWS] if isinstance(value, list) else value.head(MOST_ROWS))
    columns = {name: narrowed(cells) for name, cells in frame.iloc[:, :MOST_COLUMNS].items()}
    rows = [tuple(columns), *zip(*map(cell_texts, columns.values()), strict=True)]
    numeric = [cells.dtype.kind in "iuf" for cells in columns.values()]
    return Block("table", title, "", _clipped(rows), numeric, _left_out(len(value), frame.shape[1]))


def _pairs(value: Mapping[Any, Any], title: str) -> Block:
    shown = dict(islice(value.items(), MOST_ROWS))
    rows = [("key", "value"), *((str(key), _text(item)) for key, item in shown.items())]
    numeric = [False, all(isinstance(item, int | float) for item in shown.values())]
    return Block("table", title, "", _clipped(rows), numeric, _left_out(len(value), 2))


def _clipped(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    return [tuple(clip(cell, MOST_OF_A_CELL) for cell in row) for row in rows]


def _left_out(rows: int, columns: int) -> str:
    sizes = {"rows": (rows, MOST_ROWS), "columns": (columns, MOST_COLUMNS)}
    return " and ".join(f"{size - most:,} of {size:,} {name}" for name, (size, most) in sizes.items() if size > most)


@dataclass
class SortedArtifacts:
    """Figures are addresses by name. `unnamed` counts the files past those that are `listed`."""

    figures: dict[str, str] = field(default_factory=dict)
    listed: list[Artifact] = field(default_factory=list)
    unnamed: int = 0


def sort_artifacts(artifacts: Sequence[Artifact]) -> SortedArtifacts:
    """Only a PNG goes into a report: any other kind may carry markup or a script."""
    found, room = SortedArtifacts(), MOST_FIGURE_BYTES
    for artifact in artifacts:
        if len(found.figures) < MOST_FIGURES and len(artifact.data) <= room and _is_png(artifact):
            found.figures[artifact.name] = data_uri(artifact.data)
            room -= len(artifact.data)
        elif len(found.listed) < MOST_NAMES:
            found.listed.append(artifact)
        else:
            found.unnamed += 1
    return found


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _is_png(artifact: Artifact) -> bool:
    if artifact.media_type != "image/png":
        return False
    from codeagent.agents.images.pixels import untrusted_png

    try:
        untrusted_png(artifact.data, _MOST_PIXELS)
    except InputError:
        return False
    return True
