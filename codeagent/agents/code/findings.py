"""The answer to an open question: words with figures that the code filled in, and tables."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from codeagent.core.jsonable import is_pandas_table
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


def _in_full(table: Any) -> str:
    """pandas would leave out the columns that do not fit a line."""
    return str(table.to_string(max_rows=60) if is_pandas_table(table) else table)
