"""Many files as tables: which are read, which are too large and so queried, and which are joined."""

from __future__ import annotations

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from codeagent.core.errors import InputError
from codeagent.data.cells import MISSING_IN_TEXT
from codeagent.data.contents import Found, as_database, as_pages, as_path, in_memory, read_file
from codeagent.data.finding import DOCUMENTS, STDIN, File
from codeagent.data.formats import errors_prefixed, format_of
from codeagent.data.joining import (
    common_options,
    disputed_note,
    is_typed,
    releases_across,
    same_rows,
    stacked,
)
from codeagent.data.large import head_of, is_delimited, is_parquet, plan, sample_of, size_in_memory
from codeagent.data.large_table import Head, LargeTable
from codeagent.data.notes import about_column, column_of, listed, merged_lines
from codeagent.data.options import AmbiguousFile, ReadOptions, is_table_file
from codeagent.data.pairing import are_akin
from codeagent.data.siblings import read_like_others, refuse_bad_guesses
from codeagent.databases import is_database

# Where DuckDB cannot read a large file, it is read whole if it is at most this many times the limit.
_READ_ANYWAY = 3
_GROWTH_OF_SQLITE = 4
_MAY_BE_TABLES = (".txt", ".pdf")
_MARK_OF_A_COPY = re.compile(r"^copy of |( ?\(\d+\)|[ _-]+copy( \d+)?)+$", re.IGNORECASE)


def read_named(files: list[File], options: ReadOptions, limit: float, least_joined: float) -> list[Found]:
    """Each file by itself. At least `least_joined` with the same columns are also joined, or if large, only joined."""
    large, small = _split_by_size(files, options, limit, least_joined)
    found = [each for file in small for each in _read_or_offer(file, options, limit, small[file], is_named=True)]
    if len(files) == 1 and found and found[0].kind == "path" and not found[0].size:
        raise InputError(f"{files[0].place}: It is empty.")
    refuse_bad_guesses(found)
    joined = [replace(_joined(group), parts=group) for group in _alike(found) if len(group) >= least_joined]
    joined = [whole for whole in joined if whole.files[1:]]  # Its files may all have been copies of one.
    order = {file: number for number, file in enumerate(files)}
    return [*joined, *sorted([*large, *found], key=lambda each: order[each.files[0]])]


def read_gathered(files: list[File], options: ReadOptions, limit: float, earlier: Sequence[Found] = ()) -> list[Found]:
    """Files with the same columns are joined. They, or the `earlier` tables, settle what one of them leaves open."""
    large, small = _split_by_size(files, options, limit, 1)
    read: dict[File, list[Found]] = {}
    doubts: dict[File, AmbiguousFile] = {}
    for file in small:
        try:
            read[file] = _read_or_offer(file, options, limit, small[file], is_named=False)
        except AmbiguousFile as doubt:
            doubts[file] = doubt
    read |= read_like_others(doubts, [*(each for found in read.values() for each in found), *earlier], options)
    found = [each for file in small for each in read[file]]
    refuse_bad_guesses([*found, *earlier])
    everything = [*large, *map(_joined, _alike(found)), *(each for each in found if each.kind != "table")]
    for whole in (each for each in everything if each.files[1:] or each.large):
        if apart := list(dict.fromkeys(each.files[0].label for each in left_out_of(whole, everything))):
            told = f"This table lacks {listed(apart, 3)}, whose name or columns are like those of its files."
            whole.notes.append((_all_of(whole.files), [told]))
    return everything


def left_out_of(table: Found, others: Iterable[Found]) -> list[Found]:
    """What seems meant for the table: it has most of its columns, or is named as sales_24.csv is after sales_23.csv."""
    own, names = set(table.files), {(file.family, file.path.suffix) for file in table.files}
    return [
        each
        for each in others
        if own.isdisjoint(each.files)
        and ((each.files[0].family, each.files[0].path.suffix) in names or are_akin(each.columns, table.columns))
    ]


def queried_if_large(file: File, options: ReadOptions, limit: float) -> Found | None:
    return next(iter(_split_by_size([file], options, limit, 1)[0]), None)


def _read_or_offer(
    file: File, options: ReadOptions, limit: float, why_not_queried: str, *, is_named: bool
) -> list[Found]:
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
            raise InputError(f"It would take about {size // 2**20:,} MB in memory. {why_not_queried}")
        tables = read_file(file, options, any_lone_sheet=not is_named)
        is_said_to_be_one = is_named and (options.separator or options.header_row is not None)
        is_prose = not (is_said_to_be_one or _is_surely_a_table(file, tables[0]))
        return [as_path(file)] if is_prose else [*pages, *tables]
    except AmbiguousFile:
        raise
    except InputError as error:
        is_there = file.given != STDIN and file.path.is_file()
        if is_named and (not is_there or options.sheet is not None):
            raise
        return pages or [as_path(file, error.message.removeprefix(f"{file.place}: "))]


def _is_surely_a_table(file: File, found: Found) -> bool:
    """Sentences, logs and programs can be read as a table too: of one column, or split at their commas."""
    frame, separator = found.value, found.options.separator
    if is_table_file(file.given) or separator is None or file.given == STDIN or not file.path.is_file():
        return True
    if any(cells.dtype != "str" and cells.count() * 2 > len(cells) for _, cells in frame.items()):
        return True
    with file.path.open("rb") as text:
        is_punctuation = separator in ",;" and f"{separator} ".encode() in text.readline(2**16)
    return min(frame.shape) > 1 and not is_punctuation and (separator == "\t" or frame.notna().mean(axis=None) > 0.9)


def _is_for_queries(file: File, limit: float) -> bool:
    """A small SQLite file gives its tables as DataFrames."""
    return format_of(file.path) != "sqlite" or _size(file) * _GROWTH_OF_SQLITE > limit


def _all_of(files: list[File]) -> str:
    return listed([file.label for file in files], 1)


def _size(file: File) -> int:
    with suppress(InputError, OSError):  # Reading it reports this.
        return size_in_memory(file.path) if file.given != STDIN and file.path.is_file() else 0
    return 0


def _split_by_size(
    files: list[File], options: ReadOptions, limit: float, least_joined: float
) -> tuple[list[Found], dict[File, str]]:
    """The tables that are over the limit and that DuckDB can read. Also the other files, with why it cannot."""
    sizes = {file: size for file in files if _may_be_queried(file) and (size := _size(file))}
    others = dict.fromkeys(files, "Only CSV, TSV and Parquet files can be queried in place.")
    alike: dict[object, dict[File, Head]] = defaultdict(dict)
    for file in sizes if sum(sizes.values()) > limit else ():
        try:
            with errors_prefixed(None):
                head = head_of(file.path, options)
            alike[frozenset(head.columns), is_parquet(file.path)][file] = head
        except InputError as error:
            others[file] = error.message
    large = []
    for heads in alike.values():
        for group in [list(heads)] if len(heads) >= least_joined else [[file] for file in heads]:
            if (size := sum(sizes[file] for file in group)) <= limit:
                continue
            kept, notes = _without_copies(group, lambda one, other: filecmp.cmp(one.path, other.path, shallow=False))
            with errors_prefixed(listed([file.place for file in kept], 1)):
                table = plan([heads[file] for file in kept], options)
            others |= {file: table.refusals[file.path] for file in kept if file.path in table.refusals}
            # The reader copes with more than DuckDB does, and also finds subtotals.
            is_untidy = table.refusals or table.last_rows or table.may_hold_subtotals
            is_better_read = size <= _READ_ANYWAY * limit and is_untidy
            if table.readings and not is_better_read:
                table.leave_out_totals()
                found = _queried(table, {file: heads[file] for file in kept if file.path in table.readings})
                large.append(replace(found, size=size, notes=[*found.notes, *notes]))
                for file in (file for file in group if file.path not in table.refusals):
                    del others[file]
    return large, others


def _may_be_queried(file: File) -> bool:
    return not file.database and (is_parquet(file.path) or is_delimited(file.path))


def _queried(table: LargeTable, heads: dict[File, Head]) -> Found:
    files, first = list(heads), next(iter(heads.values()))
    context = merged_lines(((file.label, head.context) for file, head in heads.items()), of=len(heads))
    context += ["Its first rows, as the file has them:", *(repr([cell[:60] for cell in row]) for row in first.rows)]
    paths = {file.given: file.path.resolve() for file in files}
    counts = [head.row_count for head in heads.values() if head.row_count is not None]
    found = Found("large", files, paths, table.options, table.columns, row_counts=counts, large=table)
    return replace(found, notes=[(_all_of(files), table.notes)], context=context, sample=sample_of(first))


def _alike(found: Iterable[Found]) -> list[list[Found]]:
    """The tables of one workbook, archive or PDF are never joined. Where several have the same columns, names count."""
    tables = [each for each in found if each.kind == "table"]
    counts = Counter((each.files[0], frozenset(each.columns)) for each in tables)
    repeated = {columns for (_, columns), count in counts.items() if count > 1}
    groups: dict[object, list[Found]] = defaultdict(list)
    for each in tables:
        columns = frozenset(each.columns)
        groups[columns, each.options.sheet if columns in repeated else None].append(each)
    return list(groups.values())


def _without_copies(
    files: list[File], have_same_rows: Callable[[File, File], bool]
) -> tuple[list[File], list[tuple[str, list[str]]]]:
    """Beside sales.csv, the files sales.xlsx and "sales (1).csv" would count each row again. Also gives the notes."""
    namesakes: dict[Path, list[File]] = defaultdict(list)
    copies, notes = set(), []
    for file in sorted(files, key=lambda file: len(file.stem)):
        earlier = namesakes[file.path.parent / _MARK_OF_A_COPY.sub("", file.stem)]
        if original := next((each for each in earlier if have_same_rows(each, file)), None):
            copies.add(file)
            notes.append((file.label, [f"Its rows are left out, since they are those of {original.label}."]))
            continue
        if twin := next((each for each in earlier if each.stem == file.stem), None):
            notes.append((file.label, [f"It was joined with {twin.label}, but may hold the same data."]))
        earlier.append(file)
    return [file for file in files if file not in copies], notes


def _joined(group: list[Found]) -> Found:
    by_file = {part.files[0]: part for part in group}
    files, notes = _without_copies(
        list(by_file), lambda one, other: same_rows(by_file[one].value, by_file[other].value)
    )
    parts = [by_file[file] for file in files]
    notes += [note for part in parts for note in part.notes]
    if len(parts) == 1:
        return replace(parts[0], notes=notes)
    frames = [part.value for part in parts]
    frame, mixed = stacked(frames)
    disputed = releases_across(frames, [part.releases for part in parts])
    disputed |= {name: disputed_note(name) for name in [*mixed, *_in_several_currencies(parts)] if name in frames[0]}
    if disputed:
        frames = [_with_text(part, list(disputed)) for part in parts]
        frame, _ = stacked(frames)
        notes.append((_all_of(files), list(disputed.values())))
    found = in_memory(frame, files, common_options([part.options for part in parts]))
    typed = [name for name, cells in found.value.items() if is_typed(cells)]
    for part in parts:
        marked = [name for name in typed if part.columns.get(name) == "str" and part.value[name].count()]
        told = "holds only marks such as NA or a dash, which were read as missing."
        notes.append((part.files[0].label, [about_column(name, told) for name in marked]))
    found.row_counts, found.notes = list(map(len, frames)), notes
    found.sheet = found.options.sheet if any(part.sheet for part in parts) else None
    found.context = merged_lines(((part.files[0].label, part.context) for part in parts), of=len(parts))
    return found


def _in_several_currencies(parts: list[Found]) -> list[str]:
    """The reader takes a column's currency sign off its cells, and names it in the context."""
    counts = Counter(map(column_of, {line for part in parts for line in part.context}))
    return [name for name in parts[0].columns if counts[name] > 1]


def _with_text(part: Found, columns: list[str]) -> Any:
    """The table with these columns as its file spells them, since the number 3.1 may have been the code 3.10."""
    [file] = part.files
    if all(part.columns[str(name)] == "str" for name in columns) or not file.path.is_file():
        return part.value
    # Without numbers no row is taken for a total, so the rows to leave out are those of the first reading.
    texts = read_file(file, part.options, as_text=part.columns)[0].value
    texts = texts if part.totals is None else texts[~part.totals].reset_index(drop=True)
    spelt = part.value.copy(deep=False)
    for name in columns:
        spelt[name] = texts[name].mask(texts[name].isin(MISSING_IN_TEXT) & part.value[name].isna())
    return spelt
