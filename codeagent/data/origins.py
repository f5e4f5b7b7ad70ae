"""The record of where a symbol came from, by which a saved script finds its successor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from codeagent.core.errors import InputError
from codeagent.data.options import ReadOptions

Kind = Literal["table", "large", "path", "pages", "database"]


@dataclass(frozen=True)
class Origin:
    """Where a symbol came from, and how it was read."""

    file: str
    """A file; the folder or pattern of a joined table; or a database's address, with no credentials."""
    options: ReadOptions
    """With those that were worked out from the file. `options.sheet` is the sheet or table."""
    as_path: bool = False
    """Only in scripts of format 1: the symbol was a large file's path, which a line of the script read."""
    kind: Kind = "table"
    joined: bool = False
    """The table has a column that names each row's file."""
    within: tuple[str, ...] = ()
    """The folders, patterns or files among which it was found, if it is more than one named file."""
    columns: tuple[str, ...] = ()
    """The columns by which its files are known among those."""

    @property
    def is_plain(self) -> bool:
        """Whether `read_table(file, **options)` gives the symbol."""
        return self.kind == "table" and not self.within and not self.as_path

    def to_dict(self) -> dict[str, Any]:
        further = {"joined": self.joined, "within": list(self.within), "columns": list(self.columns)}
        further["kind"] = self.kind != "table" and self.kind
        stated = {name: value for name, value in further.items() if value}
        return {"file": self.file, "options": self.options.to_dict(), "as_path": self.as_path, **stated}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Origin:
        try:
            lists = {name: tuple(map(str, data.get(name, ()))) for name in ("within", "columns")}
            origin = cls(**{**data, **lists, "options": ReadOptions(**data["options"])})
            if origin.kind not in get_args(Kind) or not isinstance(origin.file, str):
                raise TypeError("its kind or its file is unknown")
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{data!r} is not the record of an input ({error}).") from None
        return origin
