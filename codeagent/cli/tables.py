"""Values as text for people: a table as a table."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Mapping
from typing import Any

from codeagent.core.jsonable import jsonable, library_of
from codeagent.core.text import printable

MOST_ROWS, WIDEST_CELL = 40, 60  # In a terminal. A pipe gets everything.
_DIGITS_OF_A_FLOAT, _DIGITS_IN_A_TABLE = 15, 6


def as_text(value: Any, *, for_terminal: bool) -> str:
    if _is_tabular(value):
        return _table(value, for_terminal)
    if isinstance(value, float):
        return str(float(f"{value:.{_DIGITS_OF_A_FLOAT}g}"))  # Without the noise of 0.30000000000000004.
    if isinstance(value, Mapping | list | tuple | set) or hasattr(value, "model_dump") or library_of(value) == "numpy":
        try:
            data = jsonable(value)
        except ValueError:
            return str(value)
        if isinstance(data, dict | list):
            line = json.dumps(data, ensure_ascii=False)
            return line if len(line) <= 80 else json.dumps(data, ensure_ascii=False, indent=2)
    return str(value)


def _is_tabular(value: Any) -> bool:
    if isinstance(value, list) and value:
        return all(isinstance(row, Mapping) or hasattr(row, "model_dump") for row in value)
    return library_of(value) == "pandas" and hasattr(value, "iloc")


def _table(value: Any, for_terminal: bool) -> str:
    from codeagent.data.encoders import as_frame

    frame = as_frame(value)
    shown = frame.head(MOST_ROWS) if for_terminal else frame
    columns = [_column(name, cells, WIDEST_CELL if for_terminal else None) for name, cells in shown.items()]
    blocks = _side_by_side(columns, shutil.get_terminal_size().columns if for_terminal else math.inf)
    text = "\n\n".join("\n".join("  ".join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks)
    if len(shown) < len(frame):
        return f"{text}\n... {len(frame) - len(shown):,} more rows. --out writes them all."
    return text if len(frame) else f"{text}\n(no rows)".lstrip()


def _column(name: str, cells: Any, widest: int | None) -> list[str]:
    """The name, a rule and the cells, all of one width. Numbers go to the right."""
    from rich.cells import cell_len

    cells = cells.infer_objects()
    texts = [printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in [name, *_cell_texts(cells)]]
    texts = [text if widest is None or len(text) <= widest else f"{text[: widest - 3]}..." for text in texts]
    width = max(map(cell_len, texts))
    padded = [
        gap + text if cells.dtype.kind in "iuf" else text + gap
        for text in texts
        for gap in [" " * (width - cell_len(text))]
    ]
    return [padded[0], "-" * width, *padded[1:]]


def _cell_texts(cells: Any) -> list[str]:
    texts = cells.astype(str) if cells.dtype.kind == "M" else cells
    spec = _float_format(cells.dropna().tolist()) if cells.dtype.kind == "f" else None
    pairs = zip(texts, cells.isna(), strict=True)
    return ["" if missing else format(cell, spec) if spec else str(cell) for cell, missing in pairs]


def _float_format(numbers: list[float]) -> str:
    """The fewest decimals that show every number in full, or else to six digits."""
    smallest = min((abs(number) for number in numbers if number and math.isfinite(number)), default=1.0)
    most = max(2, _DIGITS_IN_A_TABLE - 1 - math.floor(math.log10(smallest)))
    if most > 10:
        return f".{_DIGITS_IN_A_TABLE}g"
    exact = (places for places in range(most) if all(math.isclose(round(n, places), n, rel_tol=1e-14) for n in numbers))
    return f".{next(exact, most)}f"


def _side_by_side(columns: list[list[str]], room: float) -> list[list[list[str]]]:
    """Columns in blocks that fit the width. Each block starts with the first column, which names the rows."""
    blocks = [columns[:1]]
    for column in columns[1:]:
        if len(blocks[-1]) > 1 and sum(len(each[1]) + 2 for each in blocks[-1]) + len(column[1]) > room:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    return blocks
