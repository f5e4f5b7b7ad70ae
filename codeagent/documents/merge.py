"""Joining what two neighbouring parts gave, as JSON data.

Neighbours overlap, and the overlap, or seam, is read once more by itself. What is in the seam was counted twice, so
the whole is left + right - seam. That tells an item that was seen twice from two that are equal, which no comparison
of the two lists alone can do. An item that is cut off at a part's edge is whole in the neighbour, and cut off in the
seam too, so its fragment cancels out.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from codeagent.core.text import clip, printable
from codeagent.documents.cited import digits, is_citation, numbers_in, squeezed
from codeagent.documents.partial import Place
from codeagent.typed.context import STRICT_FORMAT, has_rules_of

# Whether the first of the right list and of the seam's, and the last of the left list and of the seam's, is a
# fragment. First come the readings that confirm the most items.
_FRAGMENTS = sorted(itertools.product((0, 1), repeat=4), key=lambda each: (each[1] + each[3], sum(each)))
RECENT_KEYS = 100  # The earlier entries of a long dict or list lie far from the seam, and are not checked against it.
LARGEST_CHANCE_COUNT = 100  # Of more items than this in each of two parts, their seam would have some.
_ZERO = re.compile(r"(?<!\w)(?<!\d[.,])0(?:[.,]0+)?(?![.,]?\d)|\b(?:nil|zero)\b", re.IGNORECASE)


class Conflict(Exception):
    """The readings cannot all be right. One `at_seam` is about the same words, so another reading may settle it."""

    def __init__(self, message: str, *, at_seam: bool = False) -> None:
        super().__init__(message)
        self.at_seam = at_seam


class _United(list[Any]):
    """The members of a set. It keeps their keys, so that adding a part does not work them all out again."""

    def __init__(self, left: list[Any], right: list[Any]) -> None:
        known = left.by_key if isinstance(left, _United) else {_key(each): each for each in left}
        self.by_key: dict[Any, Any] = known | {_key(each): each for each in right}
        super().__init__(self.by_key.values())


class _Unwritten(int):
    """A whole number that its part does not state: a 0 in place of null, or a count."""


def with_unwritten_marked(data: Any, text: str) -> Any:
    """`data` is what a part gave, and `text` is what it holds."""
    if isinstance(data, dict) and not is_citation(data):
        return {key: with_unwritten_marked(each, text) for key, each in data.items()}
    if type(data) not in (int, float) or data % 1:
        return data
    is_written = digits(data) in _words_and_numbers(text)[1] if data else _ZERO.search(text)
    return data if is_written else _Unwritten(data)


def joined(left: Any, seam: Any, right: Any, place: Place, seam_text: str) -> Any:
    """None stands for what a part does not hold."""
    given = [each for each in (left, seam, right) if each is not None]
    if given and all(isinstance(each, list) for each in given) and not place.is_tuple:
        if place.is_set:
            return _United(left or [], right or [])
        return _joined_lists(left or [], seam or [], right or [], place, seam_text)
    if given and all(isinstance(each, dict) and not is_citation(each) for each in given):
        left, seam, right = left or {}, seam or {}, right or {}
        keys = [*itertools.islice(reversed(left), RECENT_KEYS), *right, *seam]
        return left | {
            key: joined(left.get(key), seam.get(key), right.get(key), place.at(key), seam_text)
            for key in dict.fromkeys(keys)
        }
    if _is_blank(left) or _is_blank(right):
        return right if left is None or not _is_blank(right) else left
    if _key(left) == _key(right):
        if _is_blank(seam) and (_may_be_a_count(left, place) or _may_be_a_count(right, place)):
            raise Conflict(
                f"{place} is {_shown(left)} in several parts, so each may be a count. For a count, ask for the items. "
                "For a number that is written in the document, ask for Cited[int], or for a str if it is in words"
            )
        if _key(seam) != _key(left) and place.has_list(left) and has_rules_of(STRICT_FORMAT):
            raise Conflict(f"{place} is {_shown(left)} in several parts, and its items may be the same ones or others")
        if _is_part_of(seam, left):
            return left
        right = seam  # Parts of one size give the same count, say, and only their seam shows that it is a part's own.
    elif _stands_for_null(left) or _stands_for_null(right):
        return right if _stands_for_null(left) else left
    for fragment, whole in ((left, right), (right, left)):
        if isinstance(_value(whole), str) and _key(seam) == _key(fragment) and _is_part_of(fragment, whole):
            return whole
    raise Conflict(f"{place} is {_shown(left)} in one part and {_shown(right)} in another")


def _joined_lists(left: list[Any], seam: list[Any], right: list[Any], place: Place, seam_text: str) -> list[Any]:
    for right_head, seam_head, left_tail, seam_tail in _FRAGMENTS if seam else ():
        shared = seam[seam_head : len(seam) - seam_tail]
        is_alike = (right_head, left_tail) == (seam_head, seam_tail)
        start, end = len(left) - left_tail - len(shared), right_head + len(shared)
        if seam_head + seam_tail > len(seam) or not (shared or is_alike) or start < 0 or end > len(right):
            continue
        if not _key(left[start : start + len(shared)]) == _key(shared) == _key(right[right_head:end]):
            continue
        head = right[:right_head], seam[:seam_head], left[max(start - 1, 0) : start]
        tail = left[len(left) - left_tail :], seam[len(seam) - seam_tail :], right[end : end + 1]
        if _is_cut_off(*head, shared, seam_text) and _is_cut_off(*tail, shared, seam_text):
            # A piece is in one part only. What both parts have may be a whole item, in a list that is out of order.
            recent = left[-len(right) - RECENT_KEYS :]
            for piece in (*head[1], *tail[1]):
                if has_rules_of(STRICT_FORMAT) and all(_key(piece) in map(_key, each) for each in (right, recent)):
                    raise _item_or_piece(piece)
            return [*left[: start + len(shared)], *right[end:]]
    if len(seam) == 1 and _are_parts_of(seam, left[-1:]) and _are_parts_of(seam, right[:1]):
        # One item, such as a section with lines of its own, goes on beyond the seam on both sides.
        item = joined(left[-1], seam[0], right[0], place.items, seam_text)
        if _key(item) not in (_key(left[-1]), _key(right[0])) or not has_rules_of(STRICT_FORMAT):
            return [*left[:-1], item, *right[1:]]
    return _joined_in_any_order(left, seam, right, place, seam_text)


def _is_cut_off(own: list[Any], seen: list[Any], whole: list[Any], shared: list[Any], seam_text: str) -> bool:
    """Whether what a part has at its edge, and what the seam has there, is only a piece of the neighbour's item.

    Each of the three has one item or none. A piece lies within the seam, beside the `shared` items, so what the seam
    does not show there may be another item.
    """
    if not _are_parts_of([*own, *seen], whole):
        return False
    if not (own or seen) or not has_rules_of(STRICT_FORMAT):
        return True
    if _key(whole) in (_key(own), _key(seen)):
        return False
    if seen:
        return _are_parts_of(own, seen)
    if _are_parts_of(own, shared) or not all(_found_in(own[0], seam_text)):
        raise _item_or_piece(own[0])
    return True


def _item_or_piece(item: Any) -> Conflict:
    return Conflict(f"it is not clear whether {_shown(item)} is an item or a piece of one", at_seam=True)


def _joined_in_any_order(left: list[Any], seam: list[Any], right: list[Any], place: Place, seam_text: str) -> list[Any]:
    """For a list that does not follow the order of the text, or a seam that gave nothing."""
    before, after = left[::-1], list(right)
    for item in seam:
        for rest in (before, after):
            if (at := next((at for at, each in enumerate(rest) if _key(each) == _key(item)), None)) is None:
                raise Conflict(f"not every reading of the same lines has {_shown(item)} in {place}", at_seam=True)
            del rest[at]
    # What remains should lie outside the seam. If its words are there, a reading has missed it.
    for item in (*before[:1], *after[:1]):
        if len(found := _found_in(item, seam_text)) > 1 and all(found):
            raise Conflict(f"not every reading of the same lines has {_shown(item)} in {place}", at_seam=True)
    for item in after:
        may_be_in_seam = 2 * sum(found := _found_in(item, seam_text)) >= len(found)
        if may_be_in_seam and any(_is_part_of(item, each) or _is_part_of(each, item) for each in before[: len(right)]):
            raise Conflict(f"it is not clear how often {_shown(item)} belongs in {place}", at_seam=True)
    if not seam and _only_recurs(left, right):
        raise Conflict(f"{_shown(right[0])} is in {place} in several parts, which a set would take as one")
    return [*left, *after]


def _only_recurs(left: list[Any], right: list[Any]) -> bool:
    """Whether a part gives only what is known, in a list with no repeats, as when each page names the same parties."""
    if not right or is_citation(right[0]) or right[0] not in left:
        return False
    known, given = set(map(_key, left)), set(map(_key, right))
    return given <= known and (len(known), len(given)) == (len(left), len(right))


def _found_in(item: Any, text: str) -> list[bool]:
    """For each of the item's values, whether the text has it."""
    words, numbers = _words_and_numbers(text)
    return [
        squeezed(each).casefold() in words if isinstance(each, str) else digits(each) in numbers
        for each in _leaves(_value(item))
    ]


@lru_cache(maxsize=1)
def _words_and_numbers(text: str) -> tuple[str, set[str]]:
    return squeezed(text).casefold(), numbers_in(text)


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _leaves(_value(each))
    elif not _is_blank(data):
        yield data


def _are_parts_of(fragments: list[Any], wholes: list[Any]) -> bool:
    return all(any(_is_part_of(fragment, whole) for whole in wholes) for fragment in fragments)


def _is_part_of(fragment: Any, whole: Any) -> bool:
    fragment, whole = _value(fragment), _value(whole)
    if isinstance(fragment, dict) and isinstance(whole, dict):
        return all(each == 0 or _is_part_of(each, whole.get(key)) for key, each in fragment.items())
    if isinstance(fragment, list) and isinstance(whole, list):
        rest = iter(whole)
        return all(any(_is_part_of(each, other) for other in rest) for each in fragment)
    if isinstance(fragment, str) and isinstance(whole, str):
        return squeezed(fragment) in squeezed(whole)
    return _is_blank(fragment) or _key(fragment) == _key(whole)


def _value(data: Any) -> Any:
    return data["value"] if is_citation(data) else data


def _may_be_a_count(data: Any, place: Place) -> bool:
    """Some small number is written in any long text, so only a quote shows that it was copied from there."""
    if not has_rules_of(STRICT_FORMAT):
        return isinstance(data, _Unwritten) and bool(data)
    if isinstance(data, list):
        return any(_may_be_a_count(each, place.items) for each in data)
    if type(value := _value(data)) not in (int, float, _Unwritten) or not value or value % 1:
        return False
    if is_citation(data):
        return digits(value) not in numbers_in(data["quote"])
    return isinstance(data, _Unwritten) or (0 < value <= LARGEST_CHANCE_COUNT and not place.is_float)


def _stands_for_null(data: Any) -> bool:
    return isinstance(data, _Unwritten) and data == 0


def _is_blank(data: Any) -> bool:
    return _value(data) in (None, "", [], {})


def _key(data: Any) -> Any:
    """Equal for two readings of the same thing, whose spacing, quotes and keys without a value may differ."""
    data = _value(data)
    if isinstance(data, dict):
        return frozenset((key, _key(each)) for key, each in data.items() if not _is_blank(each))
    if isinstance(data, list):
        return tuple(map(_key, data))
    return squeezed(data) if isinstance(data, str) else data


def _shown(data: Any) -> str:
    text = printable(clip(json.dumps(_value(data), ensure_ascii=False), 300))
    return f"{text} (page {data['page']})" if is_citation(data) else text
