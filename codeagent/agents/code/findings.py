"""The answer to an open question: words with figures that the code filled in, and tables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from codeagent.core.jsonable import is_pandas_table
from codeagent.core.records import field_values, is_record
from codeagent.core.text import paragraphs


@dataclass(frozen=True, slots=True)
class Findings:
    """`text` is Markdown, and `tables` are by title. The charts are the result's `artifacts`."""

    text: str
    tables: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: object) -> Findings | None:
        """Code gives findings as `{"findings": text, "tables": {title: table}}`."""
        if not isinstance(value, dict) or not value.keys() <= {"findings", "tables"}:
            return None
        text, tables = value.get("findings"), value.get("tables", {})
        if not isinstance(text, str) or not isinstance(tables, dict):
            return None
        return cls(text.strip(), {str(title): table for title, table in tables.items()})

    def __str__(self) -> str:
        return paragraphs(self.text, *(f"{title}\n{_in_full(table)}" for title, table in self.tables.items()))


def texts_in(answer: Any) -> Iterator[str]:
    """Each text of an answer, however deep it lies. Keys and the cells of a table are labels, and are left out."""
    waiting = [answer]
    while waiting:
        if isinstance(part := waiting.pop(), str):
            yield part
        elif isinstance(part, dict | list | tuple | set):
            waiting += part.values() if isinstance(part, dict) else part
        elif not isinstance(part, int | float) and is_record(part):
            waiting += field_values(part).values()


def _in_full(table: Any) -> str:
    """pandas would leave out the columns that do not fit a line."""
    return str(table.to_string(max_rows=60) if is_pandas_table(table) else table)
