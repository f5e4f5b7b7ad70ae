"""What one file turns out to hold: tables, pages, a database, or something for the model to read itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from codeagent.core.errors import InputError
from codeagent.data.documents import excerpt, first_look
from codeagent.data.finding import File, as_source
from codeagent.data.formats import errors_prefixed, read_tables
from codeagent.data.large_table import LargeTable
from codeagent.data.options import AmbiguousFile, ReadOptions
from codeagent.data.origins import Kind
from codeagent.data.pdf import pdf_pages
from codeagent.databases import Database

_name_of_type = lru_cache(32, typed=True)(str)  # NumPy is slow to spell a type.


@dataclass
class Found:
    """One symbol to be."""

    kind: Kind
    files: list[File]
    value: Any
    options: ReadOptions
    columns: dict[str, str] = field(default_factory=dict)
    sheet: str | None = None
    """Only if the file holds several tables."""
    row_counts: list[int] = field(default_factory=list)
    """Of each file, where they are known."""
    reason: str = ""
    """Why the reader refused it."""
    notes: list[tuple[str, list[str]]] = field(default_factory=list)
    """For the user and the model, by place."""
    context: list[str] = field(default_factory=list)
    """For the model. Like the notes and the reason, it quotes the files."""
    releases: dict[str, Any] = field(default_factory=dict)
    guess: AmbiguousFile | None = None
    has_unproven_mark: bool = False
    needs_proven_mark: bool = False
    totals: Any = None
    large: LargeTable | None = None
    sample: dict[str, list[str | None]] = field(default_factory=dict)
    size: int = 0
    """Not of a table in memory, which is measured only once it is joined."""
    parts: list[Found] = field(default_factory=list)
    """Of files that were named one by one, the tables that were joined."""


def read_file(file: File, options: ReadOptions, source: Path | bytes | None = None, **how: Any) -> list[Found]:
    """Its tables, in memory. `how` is for `read_tables`."""
    about_file: list[str] = []
    with errors_prefixed(file.place):
        tables = list(read_tables(source or as_source(file.given), options, about_file, **how))
    found = []
    for table in tables:
        place = file.label + (f" ({table.options.sheet})" if table.options.sheet else "")
        each = in_memory(table.frame, [file], table.options)
        each.sheet = table.options.sheet if tables[1:] else None
        each.notes, each.context = [(file.label, about_file), (place, table.notes)], table.context
        each.releases, each.guess, each.totals = table.releases, table.guess, table.totals
        each.has_unproven_mark, each.needs_proven_mark = table.has_unproven_mark, table.needs_proven_mark
        found.append(each)
    return found


def in_memory(frame: Any, files: list[File], options: ReadOptions) -> Found:
    columns = {str(name): _name_of_type(kind) for name, kind in zip(frame.columns, frame.dtypes, strict=True)}
    return Found("table", files, frame, options, columns, row_counts=[len(frame)])


def as_path(file: File, reason: str = "") -> Found:
    with errors_prefixed(file.place):
        context = first_look(file.path)
    told = f"{reason or 'It is no table.'} The model gets the file as it is, to read with its own code."
    found = Found("path", [file], file.path.resolve(), ReadOptions(), reason=reason, context=context)
    return replace(found, notes=[(file.label, [told])], size=file.path.stat().st_size)


def as_database(file: File) -> Found:
    database = Database.of(file.database or file.given)
    types = database.column_types
    columns = {f"{table}.{column}": kind for table in types for column, kind in types[table].items()}
    return Found("database", [file], database, ReadOptions(), columns)


def as_pages(file: File) -> Found:
    with errors_prefixed(file.place):
        pages = pdf_pages(file.path)
        if not "".join(pages).strip():
            raise InputError("It holds no text. It may be a scan.")
    context = [f"It has {len(pages):,} page(s).", *excerpt("\n".join(pages))]
    return Found("pages", [file], pages, ReadOptions(), context=context, size=sum(map(len, pages)))
