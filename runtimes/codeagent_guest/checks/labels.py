"""A column compared with a label that it does not hold."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from codeagent_guest.checks.watch import Watch
from codeagent_guest.descriptions import shorten

MOST_LABELS_ASKED = 30
MOST_LABELS_SEARCHED = 5000
MOST_LABELS_LISTED = 8
FIRST_ROWS = 500

# What stands for no value. Code tests for these just in case, and nothing is lost with them.
PLACEHOLDERS = frozenset(
    ["", "-", "--", "?", ".", "n/a", "n.a.", "na", "nan", "nat", "none", "null", "unknown", "missing", "tbd", "#n/a"]
)
_WORDS = re.compile(r"[\w ]+")


def folded(label: Any) -> str:
    return " ".join(str(label).casefold().split())


def listed(labels: Iterable[Any]) -> str:
    return ", ".join(shorten(repr(each) if isinstance(each, str) else str(each), 60) for each in labels)


def after_equal(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    column, label = arguments[:2]
    if _is_label(column, label):
        _check(watch, column, [label], [] if result.array.any() else [label])


def after_unequal(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    column, label = arguments[:2]
    if _is_label(column, label):
        _check(watch, column, [label], [label] if result.array.all() else [])


def after_isin(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    column, asked = arguments[0], options.get("values", arguments[-1])
    if isinstance(asked, list | tuple | set | frozenset) and len(asked) <= MOST_LABELS_ASKED:
        labels = sorted((each for each in asked if _is_label(column, each)), key=str)
        _check(watch, column, labels, _absent(column, labels) if result.array.any() else labels)


def after_map(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """A table of labels may hold more than are needed, so only a likely misspelling counts."""
    column, table = arguments[:2]
    if type(table) is dict and len(table) <= MOST_LABELS_ASKED and result.hasnans:
        labels = [each for each in table if _is_label(column, each)]
        _check(watch, column, labels, _absent(column, labels), needs_a_likeness=True)


def after_get(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """As in `counts.get("Oslo", 0)`. The default is there for a label that is absent, so only a misspelling counts."""
    index, label = arguments[0].index, arguments[1]
    if isinstance(label, str) and index.nlevels == 1 and index.name is not None and index.dtype.kind == "O":
        _check(watch, index.to_series(), [label], [] if label in index else [label], needs_a_likeness=True)


def after_search(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """For `str.contains` and the like, with plain words. To find nothing is often the point of a search."""
    column, text = arguments[0]._orig, arguments[1]
    if isinstance(text, str) and len(text) > 2 and _WORDS.fullmatch(text) and not result.any():
        held = _held(column)
        if near := next((each for each in held if folded(text) in folded(each) and text not in str(each)), None):
            message = f"No value of {_name(column)} matches {listed([text])}, but it holds {listed([near])}."
            watch.note("unknown_label", (column.name, text), f"{message} Mind the letter case and the spaces.")


def _is_label(column: Any, label: Any) -> bool:
    """Text is one, unless pandas reads it as a time. A number is one only if the column holds text."""
    if isinstance(label, str):
        return column.dtype.kind not in "mM" and not isinstance(column.dtype, pd.PeriodDtype)
    if type(label) not in (int, bool) or column.dtype.kind not in "OU":
        return False
    return all(isinstance(each, str) for each in column.iloc[:FIRST_ROWS].dropna().tolist())


def _absent(column: Any, labels: list[Any]) -> list[Any]:
    first = column.iloc[:FIRST_ROWS].dropna().tolist() if labels else []
    return [each for each in labels if each not in first and not (column == each).any()]


def _check(watch: Watch, column: Any, asked: list[Any], absent: list[Any], *, needs_a_likeness: bool = False) -> None:
    for label in asked:
        if label not in absent:
            watch.labels_found.add((column.name, label))
            watch.settle("unknown_label", (column.name, label, watch.place()))
    absent = [each for each in absent if watch.is_open("unknown_label", (column.name, each, watch.place()))]
    for label in absent if len(column) else ():
        subject = (column.name, label, watch.place())
        if message := _complaint(watch, column, label, asked, needs_a_likeness):
            watch.note("unknown_label", subject, message)
        else:
            watch.settle("unknown_label", subject)


def _complaint(watch: Watch, column: Any, label: Any, asked: list[Any], needs_a_likeness: bool) -> str:
    if not (held := _held(column)):
        return ""
    twin = next((each for each in held if folded(each).removesuffix(".0") == folded(label)), None)
    if twin is None:
        is_written = not isinstance(label, str) or watch.has_literal(label)
        if not is_written or folded(label) in PLACEHOLDERS or _is_elsewhere(watch, column, label):
            return ""
    nearest = _nearest(label, held) if twin is None else twin
    if (nearest is not None and nearest in asked) or (nearest is None and needs_a_likeness):
        return ""  # The code lists several spellings, and one is right.
    message = f"No value of {_name(column)} equals {listed([label])}."
    if isinstance(label, str) != isinstance(held[0], str):
        message += f" Its values are of type {type(held[0]).__name__}, not {type(label).__name__}."
    if nearest is not None:
        return f"{message} The nearest is {listed([nearest])}: use that if it is what was meant."
    some = "It holds" if len(held) <= MOST_LABELS_LISTED else "It holds values such as"
    return f"{message} {some} {listed(held[:MOST_LABELS_LISTED])}: use one that is there."


def _held(column: Any) -> list[Any]:
    held: list[Any] = column.drop_duplicates().dropna().iloc[:MOST_LABELS_SEARCHED].tolist()
    return held


def _is_elsewhere(watch: Watch, column: Any, label: Any) -> bool:
    """Whether the label is a real one, which only these rows lack."""
    if (column.name, label) in watch.labels_found or label in getattr(column.dtype, "categories", ()):
        return True
    tables = [each for each in list(watch.namespace.values()) if type(each) is pd.DataFrame]
    wider = (table[column.name] for table in tables if column.name in table.columns and len(table) != len(column))
    return any((each == label).to_numpy(na_value=False).any() for each in wider)


def _nearest(label: Any, held: list[Any]) -> Any:
    from difflib import get_close_matches

    wanted = folded(label)[:100]
    known = {folded(each)[:100]: each for each in held if isinstance(each, str)}
    close = get_close_matches(wanted, known, 1, 0.7)
    begun = (
        each for each in known if min(len(each), len(wanted)) and (each.startswith(wanted) or wanted.startswith(each))
    )
    return known.get(close[0] if close else next(begun, ""))


def _name(column: Any) -> str:
    return "the column" if column.name is None else listed([column.name])
