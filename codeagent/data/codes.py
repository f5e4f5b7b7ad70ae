"""Columns that can be read as numbers, but that numbers would spoil."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from codeagent.data.cells import all_match, anywhere, first_values
from codeagent.data.notes import quoted

# A column in which every cell has one of these shapes is as likely to hold codes as numbers.
_CODE_SHAPES = (
    r"\d+(?:[eE]\d+)?",  # 12E3. A program would write the number as 1.2E+04.
    r"\d+(?:[. ]\d{3}){2}|\d{3}(?:,\d{3}){2,}",  # Telephone and tax numbers, and lists.
    r"\d+(?:[. ]\d{3}){3}",  # Network addresses.
    r"\+\d+|\(\d+\)|\d+-",  # Dialling codes, references and grades.
)
_RELEASE, _FEW = r"\d{1,4}(?:[.,](?:0|[1-9]\d{0,2}))?", 30
# A list, a release, or a number such as 1.050 that has two readings itself.
_PROVES_NO_MARK = r"\d+(?:,(?:0|[1-9]\d*))*|\d+(?:\.(?:0|[1-9]\d{0,2}))*|-?[1-9]\d?\d?[.,]\d{3}"


def usual_mark(separator: str | None) -> str:
    """Semicolons are what a spreadsheet writes where the comma is the decimal mark."""
    return "," if separator == ";" else "."


def is_unproven(mark: str, separator: str | None, witnesses: Iterable[pa.ChunkedArray]) -> bool:
    """Whether a decimal mark is unusual, and the cells that show it may be lists or releases, as 101,20 and 3.1 may."""
    return mark != usual_mark(separator) and all(all_match(cells, _PROVES_NO_MARK) for cells in witnesses)


@dataclass
class Codes:
    """What all of a column's cells have in common with codes. They may come file by file, or block by block."""

    shapes: tuple[str, ...] = (*_CODE_SHAPES, _RELEASE)
    releases: pa.ChunkedArray | None = None
    """The distinct cells, as long as each could be a release."""
    first: str = ""

    def add(self, cells: pa.ChunkedArray) -> Codes:
        self.first = self.first or "".join(first_values(cells, 1))
        self.shapes = tuple(shape for shape in self.shapes if all_match(cells, shape))
        earlier, self.releases = self.releases.chunks if self.releases else [], None
        if _RELEASE in self.shapes:
            self.releases = pa.chunked_array([pa.chunked_array([*earlier, *cells.chunks], cells.type).unique()])
        return self

    def doubt(self) -> str:
        """Why the column stays text, if it may hold codes, or releases such as 3.1 and 3.10 that would not differ."""
        if not (self.first and self.shapes) or (self.shapes == (_RELEASE,) and not self._would_merge()):
            return ""
        return f"its values, such as {quoted(self.first)}, may be codes that numbers would spoil"

    def _would_merge(self) -> bool:
        distinct = pc.replace_substring(self.releases, ",", ".").unique()
        # One 9.50 among many measurements is no release, since those count up by way of .10.
        may_count = len(distinct) <= _FEW or anywhere(pc.ends_with(distinct, ".10"))
        dotted = distinct.filter(pc.match_substring(distinct, "."))
        return may_count and len(pc.cast(dotted, pa.float64()).unique()) < len(dotted)
