"""What files turn out to hold: tables, tables too large for memory, and documents."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from codeagent.core.errors import InputError
from codeagent.data.documents import excerpt, first_look
from codeagent.data.finding import DOCUMENTS, STDIN, File, as_source
from codeagent.data.formats import errors_prefixed, format_of, read_tables
from codeagent.data.joining import disputed_columns, stacked
from codeagent.data.large import Head, LargeTable, head_of, plan, size_in_memory
from codeagent.data.naming import listed, merged_lines
from codeagent.data.options import AmbiguousFile, ReadOptions, is_table_file
from codeagent.data.origins import Kind
from codeagent.databases import Database, is_database

# Where DuckDB cannot read a large file, it is read whole if it is at most this many times the limit.
_READ_ANYWAY = 3
_GROWTH_OF_SQLITE = 4
_MAY_BE_TABLES = (".txt", ".pdf")
_SETTLED_BY_OTHERS = ("date_order", "decimal")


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
    large: LargeTable | None = None
    size: int = 0


def read_named(files: list[File], options: ReadOptions, limit: float, least_joined: float) -> list[Found]:
    """Each file by itself. At least `least_joined` with the same columns are also joined, or if large, only joined."""
    large, small = _split_by_size(files, options, limit, least_joined)
    found = [each for file in small for each in _read_or_offer(file, options, limit, is_named=True)]
    if len(files) == 1 and found and found[0].kind == "path" and not found[0].size:
        raise InputError(f"{files[0].place}: It is empty.")
    joined = [_joined(group) for group in _alike(found) if len(group) >= least_joined]
    order = {file: number for number, file in enumerate(files)}
    return [*joined, *sorted([*large, *found], key=lambda each: order[each.files[0]])]


def read_gathered(files: list[File], options: ReadOptions, limit: float, earlier: Sequence[Found] = ()) -> list[Found]:
    """Files with the same columns are joined. They, or the `earlier` tables, settle what one of them leaves open."""
    large, small = _split_by_size(files, options, limit, 1)
    read: dict[File, list[Found]] = {}
    doubts: dict[File, AmbiguousFile] = {}
    for file in small:
        try:
            read[file] = _read_or_offer(file, options, limit, is_named=False)
        except AmbiguousFile as doubt:
            doubts[file] = doubt
    others = [*(each for found in read.values() for each in found), *earlier]
    for file, error in doubts.items():
        read[file] = _read_like(file, options, others, error)
    found = [each for file in small for each in read[file]]
    tables = [_joined(group) if group[1:] else group[0] for group in _alike(found)]
    everything = [*large, *tables, *(each for each in found if each.kind != "table")]
    for whole in (each for each in everything if each.files[1:]):
        if apart := [each.files[0].label for each in namesakes(whole, everything)]:
            told = f"This table lacks {listed(apart, 3)}: the name is like its files', but the layout is not."
            whole.notes.append((listed([file.place for file in whole.files], 1), [told]))
    return everything


def namesakes(table: Found, others: Iterable[Found]) -> list[Found]:
    """What comes from a file that is named like one of the table's, as sales_24.csv is like sales_23.csv."""
    own, names = set(table.files), {(file.family, file.path.suffix) for file in table.files}
    apart = (each for each in others if each.files[0] not in own and each.sheet == table.sheet)
    return [each for each in apart if (each.files[0].family, each.files[0].path.suffix) in names]


def read_file(file: File, options: ReadOptions, source: Path | bytes | None = None, **how: Any) -> list[Found]:
    """Its tables, in memory. `how` is for `read_tables`."""
    about_file: list[str] = []
    with errors_prefixed(file.place):
        tables = list(read_tables(source or as_source(file.given), options, about_file, **how))
    found = []
    for table in tables:
        place = file.place + (f" ({table.options.sheet})" if table.options.sheet else "")
        each = in_memory(table.frame, [file], table.options)
        each.sheet = table.options.sheet if tables[1:] else None
        each.notes, each.context = [(file.place, about_file), (place, table.notes)], table.context
        found.append(each)
    return found


def queried_if_large(file: File, options: ReadOptions, limit: float) -> Found | None:
    return next(iter(_split_by_size([file], options, limit, 1)[0]), None)


def in_memory(frame: Any, files: list[File], options: ReadOptions) -> Found:
    columns = {str(name): str(kind) for name, kind in zip(frame.columns, frame.dtypes, strict=True)}
    size = frame.estimated_size() if hasattr(frame, "estimated_size") else frame.memory_usage().sum()
    return Found("table", files, frame, options, columns, row_counts=[len(frame)], size=int(size))


def as_path(file: File, reason: str = "") -> Found:
    with errors_prefixed(file.place):
        context = first_look(file.path)
    told = f"{reason or 'It is no table.'} The model gets the file as it is, to read with its own code."
    found = Found("path", [file], file.path.resolve(), ReadOptions(), reason=reason, context=context)
    return replace(found, notes=[(file.place, [told])], size=file.path.stat().st_size)


def as_database(file: File) -> Found:
    database = Database.of(file.database or file.given)
    types = database.column_types
    columns = {f"{table}.{column}": kind for table in types for column, kind in types[table].items()}
    return Found("database", [file], database, ReadOptions(), columns)


def as_pages(file: File) -> Found:
    from codeagent.data.pdf import pdf_pages

    with errors_prefixed(file.place):
        pages = pdf_pages(file.path)
        if not "".join(pages).strip():
            raise InputError("It holds no text. It may be a scan.")
    context = [f"It has {len(pages):,} page(s).", *excerpt("\n".join(pages))]
    return Found("pages", [file], pages, ReadOptions(), context=context, size=sum(map(len, pages)))


def _read_or_offer(file: File, options: ReadOptions, limit: float, *, is_named: bool) -> list[Found]:
    """A file that the reader refuses is offered as a path, unless only the user can mend the fault."""
    suffix = file.path.suffix.lower()
    if suffix in DOCUMENTS and suffix not in _MAY_BE_TABLES and not file.database:
        return [as_path(file)]
    pages = []
    try:
        if file.database or (is_database(file.given) and _is_for_queries(file, limit)):
            return [as_database(file)]
        pages = [as_pages(file)] if suffix == ".pdf" else []
        if (size := _size(file)) > _READ_ANYWAY * limit:
            raise InputError(f"It would take about {size // 2**20:,} MB in memory. {_why_not_queried(file, options)}")
        tables = read_file(file, options, any_lone_sheet=not is_named)
        is_prose = suffix == ".txt" and options == ReadOptions() and not _is_surely_a_table(tables[0].value)
        return [as_path(file)] if is_prose else [*pages, *tables]
    except AmbiguousFile:
        raise
    except InputError as error:
        is_there = file.given != STDIN and file.path.is_file()
        if is_named and (not is_there or options.sheet is not None):
            raise
        return pages or [as_path(file, error.message.removeprefix(f"{file.place}: "))]


def _is_surely_a_table(frame: Any) -> bool:
    """Sentences can be read as a table too: of one column, or split unevenly at their commas."""
    has_typed_column = any(cells.dtype != "str" and cells.count() * 2 > len(cells) for _, cells in frame.items())
    return has_typed_column or (min(frame.shape) > 1 and not frame.isna().any(axis=None))


def _is_for_queries(file: File, limit: float) -> bool:
    """A small SQLite file gives its tables as DataFrames."""
    return format_of(file.path) != "sqlite" or _size(file) * _GROWTH_OF_SQLITE > limit


def _why_not_queried(file: File, options: ReadOptions) -> str:
    try:
        plan([head_of(file.path, options)], options)
    except (InputError, UnicodeError) as error:
        return str(getattr(error, "message", "Only UTF-8 text can be queried in place."))
    return "It differs from the other files with its columns."


def _read_like(file: File, options: ReadOptions, others: list[Found], doubt: AmbiguousFile) -> list[Found]:
    """Read an ambiguous file as the other files with its columns were read, if those agree."""
    settings: dict[frozenset[str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for other in others:
        for option in _SETTLED_BY_OTHERS:
            if (value := getattr(other.options, option)) and not getattr(options, option):
                settings[frozenset(other.columns)][option].add(value)
    for columns, choices in settings.items():
        agreed: dict[str, Any] = {option: min(values) for option, values in choices.items() if len(values) == 1}
        with suppress(AmbiguousFile):
            found = read_file(file, replace(options, **agreed), any_lone_sheet=True)
            if any(each.columns.keys() == columns for each in found):
                spelled = ", ".join(f"{option}={value!r}" for option, value in agreed.items())
                found[0].notes.append((file.place, [f"It has two readings, and was read like the others: {spelled}."]))
                return found
    raise doubt


def _size(file: File) -> int:
    with suppress(InputError, OSError):  # Reading it reports this.
        return size_in_memory(file.path) if file.given != STDIN and file.path.is_file() else 0
    return 0


def _split_by_size(
    files: list[File], options: ReadOptions, limit: float, least_joined: float
) -> tuple[list[Found], list[File]]:
    """The tables that are over the limit and that DuckDB can read, and the other files."""
    sizes = {file: size for file in files if is_table_file(file.given) and not file.database and (size := _size(file))}
    alike: dict[frozenset[str], dict[File, Head]] = defaultdict(dict)
    for file in sizes if sum(sizes.values()) > limit else ():
        with suppress(InputError), errors_prefixed(file.place):
            head = head_of(file.path, options)
            alike[frozenset(head.columns)][file] = head
    large = []
    for heads in alike.values():
        for group in [heads] if len(heads) >= least_joined else [{file: head} for file, head in heads.items()]:
            size = sum(sizes[file] for file in group)
            if size > limit and (found := _queried(group, options, fits_whole=size <= _READ_ANYWAY * limit)):
                large.append(replace(found, size=size))
    taken = {file for each in large for file in each.files}
    return large, [file for file in files if file not in taken]


def _queried(heads: dict[File, Head], options: ReadOptions, *, fits_whole: bool) -> Found | None:
    files, first = list(heads), next(iter(heads.values()))
    place = listed([file.place for file in files], 1)
    try:
        with errors_prefixed(place):
            table = plan(list(heads.values()), options)
    except AmbiguousFile:
        raise
    except InputError:
        return None
    if table.ends_in_totals and fits_whole:  # The reader can tell whether the figures add up.
        return None
    context = merged_lines(((file.label, head.context) for file, head in heads.items()), of=len(heads))
    context += ["Its first rows, as the file has them:", *(repr([cell[:60] for cell in row]) for row in first.rows)]
    paths = {file.label: file.path.resolve() for file in files}
    counts = [head.row_count for head in heads.values() if head.row_count is not None]
    found = Found("large", files, paths, table.options, table.columns, row_counts=counts, large=table)
    return replace(found, notes=[(place, table.notes)], context=context)


def _alike(found: Iterable[Found]) -> list[list[Found]]:
    groups: dict[object, list[Found]] = defaultdict(list)
    for each in found:
        if each.kind == "table":
            # The members of two archives, and the tables of two PDFs, are matched by name as sheets are.
            groups[frozenset(each.columns), each.sheet].append(each)
    return list(groups.values())


def _joined(parts: list[Found]) -> Found:
    files = [part.files[0] for part in parts]
    frames = [part.value for part in parts]
    notes = [note for part in parts for note in part.notes]
    if disputed := disputed_columns(frames):
        frames = [_with_text(part, disputed) for part in parts]
        told = [f"Column {name!r} stays text: its type differs from file to file." for name in disputed]
        notes.append((listed([file.place for file in files], 1), told))
    found = in_memory(stacked(frames), files, common_options([part.options for part in parts]))
    found.sheet, found.row_counts, found.notes = parts[0].sheet, list(map(len, frames)), notes
    found.context = merged_lines(((part.files[0].label, part.context) for part in parts), of=len(parts))
    return found


def _with_text(part: Found, columns: list[str]) -> Any:
    """The table with these columns as its file spells them, since the number 3.1 may have been the code 3.10."""
    [file] = part.files
    if all(part.columns[str(name)] == "str" for name in columns) or not file.path.is_file():
        return part.value
    return read_file(file, part.options, as_text=columns)[0].value


def common_options(options: Sequence[ReadOptions]) -> ReadOptions:
    """Those on which all agree. A file with no dates agrees with any order of dates."""
    stated = [each.to_dict() for each in options]
    values = {
        name: {each.get(name) for each in stated if name in each or name not in _SETTLED_BY_OTHERS}
        for name in {name for each in stated for name in each}
    }
    return ReadOptions(**{name: each.pop() for name, each in values.items() if len(each) == 1})
