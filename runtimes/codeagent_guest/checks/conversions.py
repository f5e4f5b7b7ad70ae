"""Slips in making numbers and dates of text: values that became missing, and decimal commas that were dropped."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from codeagent_guest.checks.labels import PLACEHOLDERS, folded, listed
from codeagent_guest.checks.lineage import derive
from codeagent_guest.checks.watch import Watch

MOST_CONVERSIONS_OF_A_COLUMN = 8
FIRST_ROWS_SEARCHED = 500  # A column that has decimal commas has them throughout.

# Not before three digits, where a comma may set thousands apart.
_WITH_DECIMAL_COMMA = re.compile(r"[^\d,]*([\d.' \u00a0\u202f]*\d),(\d\d?|\d{4,})[^\d,]*")


class _Conversion(NamedTuple):
    subject: Any
    result: int  # Its id().
    index: Any
    is_read: Any
    lost: Any


def after_conversion(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    given = arguments[0] if arguments else options["arg"]
    if isinstance(given, pd.Series):
        derive(result, given, "convert")
    if options.get("errors", arguments[1] if len(arguments) > 1 else None) != "coerce":
        return
    if isinstance(given, str):
        _check_one(watch, given, result)
    elif isinstance(given, pd.Series | pd.Index | list | np.ndarray):
        _check_column(watch, given if isinstance(given, pd.Series) else pd.Series(given), result)


def after_asking_what_is_missing(watch: Watch, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """The code is finding the values that cannot be read."""
    for each in watch.conversions.get(("column", arguments[0].name), ()):
        if each.result == id(arguments[0]) and each.index is arguments[0].index:
            watch.settle("coerced_values", each.subject)


def after_replacing(watch: Watch, result: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    given = arguments[0]._orig
    for before, after in zip(*(each.iloc[:FIRST_ROWS_SEARCHED].tolist() for each in (given, result)), strict=True):
        found = isinstance(before, str) and isinstance(after, str) and _WITH_DECIMAL_COMMA.fullmatch(before)
        if found and re.findall(r"\d+", after)[-1:] != [found[2]] and re.search(rf"\d{found[2]}\D*$", after):
            message = (
                f"{listed([before])} became {listed([after])}, but its comma marks the decimals. "
                "Remove any separator of thousands, and then replace the comma with a point."
            )
            watch.note("decimal_commas", given.name, message)
            return


def _check_one(watch: Watch, given: str, result: Any) -> None:
    if (result is pd.NaT or result != result) and folded(given) not in PLACEHOLDERS:
        lost = watch.conversions.setdefault(place := watch.place(), [0])
        lost[0] += 1
        if len(lost) <= 3 and given not in lost:
            lost.append(given)
        watch.note("coerced_values", place, _message(f"{lost[0]:,} values", lost[1:]))


def _check_column(watch: Watch, given: Any, result: Any) -> None:
    is_read = ~np.asarray(pd.isna(result))
    lost = given.iloc[:0] if is_read.all() else given[~is_read].dropna()
    if len(lost):
        values = lost.drop_duplicates()
        harmless = [each for each in values.iloc[:1000].tolist() if folded(each) in PLACEHOLDERS]
        lost = lost[~lost.isin(harmless)] if harmless else lost
    if not is_read.any() and not any(c.isdigit() for each in lost.iloc[:20].tolist() for c in str(each)):
        return  # This is a column of words, tried along with the others.
    attempts = watch.conversions.setdefault(("column", given.name), [])
    earlier = list(attempts)
    attempts.append(_Conversion((given.name, watch.place()), id(result), getattr(result, "index", None), is_read, lost))
    del attempts[:-MOST_CONVERSIONS_OF_A_COLUMN]
    # Code may try one format after another. Only what none of them reads is lost.
    together = [each for each in earlier if isinstance(each.index, pd.Index) and given.name is not None]
    for other in together if isinstance(result, pd.Series) else ():
        lost = _without(lost, other)
        if len(other.lost) and not len(_without(other.lost, attempts[-1])):
            watch.settle("coerced_values", other.subject)
    if len(lost):
        of = "" if given.name is None else f" of {listed([given.name])}"
        examples = lost.iloc[:200].drop_duplicates().iloc[:3].tolist()
        watch.note(
            "coerced_values",
            attempts[-1].subject,
            _message(f"{len(lost):,} of the {len(given):,} values{of}", examples),
            in_brief=f"{listed([given.name])} ({listed(examples)})" if of else "",
        )


def _without(lost: Any, conversion: _Conversion) -> Any:
    return lost[~lost.index.isin(conversion.index[conversion.is_read])] if len(lost) else lost


def _message(what: str, examples: list[Any]) -> str:
    return (
        f'errors="coerce" turned {what} into missing ones, such as {listed(examples)}. Clean them first or give their '
        "format. If they should be missing, replace them with None beforehand."
    )
