"""Which new file takes the place of which old one. Where that would be a guess, the user is asked."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from codeagent.core.errors import InputError
from codeagent.data.finding import STDIN, File

_KEYS: tuple[Callable[[File], object], ...] = (
    lambda file: file.given if file.given == STDIN else file.path.resolve(),
    lambda file: file.path.name,
    lambda file: (file.family, file.path.suffix),
    lambda file: file.family,
)


@dataclass(frozen=True)
class Place:
    """An old file, with the variable that it gave. `columns` is None where they were not recorded."""

    name: str
    file: File
    columns: frozenset[str] | None

    def could_swap_with(self, other: Place) -> bool:
        if self.columns is None or other.columns is None:
            return True
        return self.columns == other.columns or are_akin(self.columns, other.columns)


def are_akin(columns: Collection[str], others: Collection[str]) -> bool:
    return len({*columns} & {*others}) * 2 > max(len(columns), len(others))


def pair(
    places: list[Place], files: list[File], columns_of: Callable[[File], frozenset[str]], *, has_spares: bool
) -> dict[Place, File]:
    """By path, by name, by name without digits (sales_03.csv, sales_04.csv), and then by columns.

    Files with the same columns must all pair by one of those. When February and March give way to March and April,
    the name that stays belongs to the other variable.
    """
    if len(files) < len(places) or (len(files) > len(places) and not has_spares):
        old = ", ".join(place.file.place for place in places)
        raise InputError(f"Give {len(places)} file(s), in place of {old}; got {len(files)}.")
    pairs: dict[Place, File] = {}
    for key in _KEYS:
        open_places, free = _left(places, files, pairs)
        olds, news = [key(place.file) for place in open_places], [key(file) for file in free]
        found = {
            place: free[news.index(value)]
            for place, value in zip(open_places, olds, strict=True)
            if olds.count(value) == news.count(value) == 1
        }
        unpaired = [place for place in open_places if place not in found]
        pairs |= {place: file for place, file in found.items() if not any(map(place.could_swap_with, unpaired))}
    open_places, free = _left(places, files, pairs)
    for place in open_places:
        if any(other is not place and place.could_swap_with(other) for other in places):
            raise _undecided(open_places, free)
        fitting = free if len(free) == 1 else [file for file in free if are_akin(columns_of(file), place.columns or ())]
        if len(fitting) != 1 or fitting[0] in pairs.values():
            raise _undecided(open_places, free)
        pairs[place] = fitting[0]
    return pairs


def stated_pairs(sources: list[str], names: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Split off each NAME=FILE. `names` gives the symbol that each accepted name stands for."""
    stated: dict[str, str] = {}
    rest = []
    for source in sources:
        name, equals, file = source.partition("=")
        if not (equals and name.isidentifier()) or os.path.exists(source):
            rest.append(source)
        elif name not in names:
            raise InputError(f"The script has no variable {name}. It has: {', '.join(names)}.")
        elif stated.setdefault(names[name], file) != file:
            raise InputError(f"{name} is given twice.")
    return stated, rest


def _left(places: list[Place], files: list[File], pairs: Mapping[Place, File]) -> tuple[list[Place], list[File]]:
    taken = set(pairs.values())
    return [place for place in places if place not in pairs], [file for file in files if file not in taken]


def _undecided(places: list[Place], files: list[File]) -> InputError:
    old = ", ".join(f"{place.name} was {place.file.place}" for place in places)
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    example = join([f"{place.name}={file.given}" for place, file in zip(places, files, strict=False)])
    return InputError(f"It is not clear which file takes which place: {old}. Say so with NAME=FILE, as in: {example}")
