"""A file whose dates or numbers have two readings, settled by the other files with its columns."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from codeagent.data.contents import Found, read_file
from codeagent.data.finding import File
from codeagent.data.joining import SETTLED_BY_CELLS
from codeagent.data.options import AmbiguousFile, ReadOptions


def read_like_others(
    doubts: dict[File, AmbiguousFile], others: list[Found], options: ReadOptions
) -> dict[File, list[Found]]:
    """The files in doubt, and those of the others that were guessed badly, read as the rest were. Raises if unclear."""
    doubts = doubts | _bad_guesses(others)
    clear = [each for each in others if doubts.keys().isdisjoint(each.files)]
    settings = _settings(clear, options)
    proven = {frozenset(each.columns) for each in clear if each.options.decimal and not each.has_unproven_mark}
    return {file: _read_like(file, options, settings, proven, doubt) for file, doubt in doubts.items()}


def refuse_bad_guesses(tables: list[Found]) -> None:
    if doubt := next(iter(_bad_guesses(tables).values()), None):
        raise doubt


def _bad_guesses(tables: list[Found]) -> dict[File, AmbiguousFile]:
    """Where 1.250 was read as is usual between commas, though such a file with its columns has decimal commas."""
    unusual = {frozenset(each.columns) for each in tables if each.options.separator == each.options.decimal == ","}
    return {
        each.files[0]: AmbiguousFile(f"{each.files[0].place}: {each.guess.message}")
        for each in tables
        if each.guess and frozenset(each.columns) in unusual
    }


def _settings(tables: list[Found], given: ReadOptions) -> dict[frozenset[str], dict[str, Any]]:
    """By their columns, the options that the tables worked out from their cells, and on which they agree."""
    seen: dict[frozenset[str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for table, option in product(tables, SETTLED_BY_CELLS):
        if (value := getattr(table.options, option)) and not getattr(given, option):
            seen[frozenset(table.columns)][option].add(value)
    return {key: {option: min(each) for option, each in seen[key].items() if len(each) == 1} for key in seen}


def _read_like(
    file: File,
    options: ReadOptions,
    settings: dict[frozenset[str], dict[str, Any]],
    proven: set[frozenset[str]],
    doubt: AmbiguousFile,
) -> list[Found]:
    """Read an ambiguous file as the other files with its columns were read. `proven` columns have a sure mark."""
    for columns, agreed in settings.items():
        with suppress(AmbiguousFile):
            found = read_file(file, replace(options, **agreed), any_lone_sheet=True)
            is_guess = "decimal" in agreed and columns not in proven and any(each.needs_proven_mark for each in found)
            if not is_guess and any(each.columns.keys() == columns for each in found):
                spelled = ", ".join(f"{option}={value!r}" for option, value in agreed.items())
                found[0].notes.append((file.label, [f"It has two readings, and was read like the others: {spelled}."]))
                return found
    raise doubt
