"""Values as text for people: a table as a table."""

from __future__ import annotations

import math
import shutil
from typing import Any

from codeagent.cli.console import shortened
from codeagent.core.text import printable
from codeagent.data.display import cell_texts, is_tabular, narrowed, plain_text

MOST_ROWS, WIDEST_CELL = 40, 60  # In a terminal. A pipe gets everything.


def as_text(value: Any, *, for_terminal: bool) -> str:
    return _table(value, for_terminal) if is_tabular(value) else plain_text(value)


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

    cells = narrowed(cells)
    texts = [printable(text).replace("\n", "\\n").replace("\t", "\\t") for text in [name, *cell_texts(cells)]]
    texts = texts if widest is None else [shortened(text, widest) for text in texts]
    width = max(map(cell_len, texts))
    padded = [
        gap + text if cells.dtype.kind in "iuf" else text + gap
        for text in texts
        for gap in [" " * (width - cell_len(text))]
    ]
    return [padded[0], "-" * width, *padded[1:]]


def _side_by_side(columns: list[list[str]], room: float) -> list[list[list[str]]]:
    """Columns in blocks that fit the width. Each block starts with the first column, which names the rows."""
    blocks = [columns[:1]]
    for column in columns[1:]:
        if len(blocks[-1]) > 1 and sum(len(each[1]) + 2 for each in blocks[-1]) + len(column[1]) > room:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    return blocks
