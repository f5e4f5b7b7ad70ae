"""The one ranked search: BM25 over stems, to which `ContextIndex` adds neighbours and embeddings."""

from __future__ import annotations

import heapq
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"

Key = TypeVar("Key", bound=Hashable)

# BM25's usual constants: how soon the repeats of a word stop counting, and how much a text's length counts.
_K1, _B = 1.2, 0.75
NEIGHBOUR_SHARE = 0.5

_STOP_WORD_LIST = """
    a about am an and any are as at be because been being but by can could d did do does doing for from had has have
    having he her hers him his how i if in into is it its ll m me my of on or our ours re s she should so some such t
    than that the their theirs them then there these they this those to too ve very was we were what when where which
    while who whom whose why will with would you your yours
"""
_STOP_WORDS = frozenset(_STOP_WORD_LIST.split())

# By the script of a word. One in Latin letters is taken for English.
_LANGUAGES = {"CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi", "TAMIL": "tamil"}

# Thai, Lao, Japanese and Chinese put no spaces between words, and Korean none before a word's particles.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
_MARKS = "\u0900-\u0963\u0966-\u0dff"  # To `re`, the vowel signs of Indian scripts are not letters.
_WORD = re.compile(rf"[{_UNSPACED}]+|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_ACCENTS = re.compile("[\u0300-\u036f\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652]")  # With Hebrew and Arabic vowels.
# Where the parts of a name meet: order|Items, HTTP|Server (but not ID|s), sales|2024.
_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s\b)[a-z])|(?<=\D)(?=\d)|(?<=\d)(?=\D)")


def terms(text: str) -> list[str]:
    """The stems by which a text is found. `orderItems` gives those of `order`, `items` and `orderitems`."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    return [term for word in _WORD.findall(text) for term in _terms_of_word(word)]


@lru_cache(maxsize=2**16)
def _terms_of_word(word: str) -> tuple[str, ...]:
    from Stemmer import Stemmer

    if _IS_UNSPACED.match(word):
        return (*word, *(word[at : at + 2] for at in range(len(word) - 1)))
    parts = dict.fromkeys(part.casefold() for part in (*_JOINT.split(word), word))
    language = _LANGUAGES.get(unicodedata.name(word[0], "").partition(" ")[0], "english")
    # Threads cannot share a stemmer, and one without a cache costs little to make.
    return tuple(Stemmer(language, 0).stemWords([part for part in parts if part not in _STOP_WORDS]))


class Index(Generic[Key]):
    """Texts under keys of the caller's choosing. Threads may search at once, but not while one of them changes it."""

    def __init__(self, texts: Mapping[Key, str] | None = None) -> None:
        self._counts: dict[str, dict[int, int]] = {}  # For each term, how often each text has it.
        self._numbers: dict[Key, int] = {}
        self._entries: dict[int, tuple[Key, tuple[str, ...]]] = {}
        self._lengths: list[int] = []
        self._total_length = 0
        for key, text in (texts or {}).items():
            self.add(key, text)

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, key: Key, text: str) -> None:
        """Any text that the key had before is replaced."""
        self.remove(key)
        counts = Counter(terms(text))
        number = self._numbers[key] = len(self._lengths)
        self._entries[number] = key, tuple(counts)
        self._lengths.append(counts.total())
        self._total_length += counts.total()
        for term, count in counts.items():
            self._counts.setdefault(term, {})[number] = count

    def remove(self, key: Key) -> None:
        if (number := self._numbers.pop(key, None)) is not None:
            self._total_length -= self._lengths[number]
            for term in self._entries.pop(number)[1]:
                del self._counts[term][number]

    def search(self, query: str, limit: int | None = 10) -> list[tuple[Key, float]]:
        """The keys of the texts that share a term with `query`, with their scores: best first, then oldest first."""
        limit = len(self) if limit is None else limit
        postings, weights = self._weighted_postings(query)
        if not postings or limit <= 0:
            return []
        (fixed, per_term), lengths = self._length_penalty(), self._lengths
        scores: dict[int, float] = {}
        for at, (counts, weight) in enumerate(zip(postings, weights, strict=True)):
            # Rare terms come first. Once the rest cannot lift a new text among the best, they only add to those found.
            if len(counts) > len(scores) >= limit and heapq.nlargest(limit, scores.values())[-1] > sum(weights[at:]):
                counts = {number: counts[number] for number in scores if number in counts}
            for number, count in counts.items():
                scores[number] = scores.get(number, 0.0) + weight * count / (count + fixed + per_term * lengths[number])
        least = heapq.nlargest(limit, scores.values())[-1]
        best = sorted((-score, number) for number, score in scores.items() if score >= least)[:limit]
        return [(self._entries[number][0], -score) for score, number in best]

    def _weighted_postings(self, query: str) -> tuple[list[dict[int, int]], list[float]]:
        """The counts of the query's terms, the rarest first, and the most that each term can add to a score."""
        postings = sorted(filter(None, map(self._counts.get, dict.fromkeys(terms(query)))), key=len)
        odds = ((len(self) - len(each) + 0.5) / (len(each) + 0.5) for each in postings)
        return postings, [(_K1 + 1) * math.log(1 + each) for each in odds]

    def _length_penalty(self) -> tuple[float, float]:
        return _K1 * (1 - _B), _K1 * _B * len(self) / self._total_length


class ContextIndex(Index[Key]):
    """Also scores a text by its neighbours, since a reply seldom repeats its question's words, and by its embedding.

    Every text is scored, so it needs numpy. One thread may use it at a time.
    """

    def __init__(self) -> None:
        import numpy as np

        super().__init__()
        self._last: dict[Hashable, int] = {}  # By sequence.
        # By a text's number. Neighbours are numbers too, or -1.
        self._rows: Array = np.zeros(0, [("length", "f4"), ("before", "i4"), ("after", "i4"), ("is_live", "?")])
        self._vectors: Array = np.zeros((0, 0), "f4")

    def add(self, key: Key, text: str, sequence: Hashable | None = None, vector: Array | None = None) -> None:
        """The text follows the last of its `sequence`. Give all texts a `vector` of unit length, or none."""
        import numpy as np

        super().add(key, text)
        number = self._numbers[key]
        if number == len(self._rows):
            more = number // 2 + 16
            self._rows = np.concatenate([self._rows, np.zeros(more, self._rows.dtype)])
            self._vectors = np.pad(self._vectors, ((0, more), (0, 0)))
        if vector is not None:
            if not self._vectors.size:
                self._vectors = np.zeros((len(self._rows), len(vector)), "f4")
            self._vectors[number] = vector
        before = self._last.get(sequence, -1)
        while before >= 0 and not self._rows["is_live"][before]:
            before = int(self._rows["before"][before])
        self._rows[number] = self._lengths[number], before, -1, True
        if before >= 0:
            self._rows["after"][before] = number
        if sequence is not None:
            self._last[sequence] = number

    def remove(self, key: Key) -> None:
        if (number := self._numbers.get(key)) is not None:
            _, before, after, _ = self._rows[number].item()
            self._rows["is_live"][number], self._vectors[number] = False, 0
            if before >= 0:
                self._rows["after"][before] = after
            if after >= 0:
                self._rows["before"][after] = before
        super().remove(key)

    def search(self, query: str, limit: int | None = 10, vector: Array | None = None) -> list[tuple[Key, float]]:
        """Best first, then newest first, since a later text may correct an earlier one.

        With the query's `vector` every text is a match, and its own score is the sum of two z-scores.
        """
        import numpy as np

        if not (limit := len(self) if limit is None else min(limit, len(self))):
            return []
        rows = self._rows[: len(self._lengths)]
        own, live = np.zeros(len(rows) + 1), np.flatnonzero(rows["is_live"])  # The last score is that of no neighbour.
        for counts, weight in zip(*self._weighted_postings(query), strict=True):
            fixed, per_term = self._length_penalty()
            numbers, times = np.fromiter(counts, int, len(counts)), np.fromiter(counts.values(), int, len(counts))
            own[numbers] += weight * times / (times + fixed + per_term * rows["length"][numbers])
        if vector is not None:
            own[live] = _z_scores(own[live]) + _z_scores((self._vectors[: len(rows)] @ vector)[live])
        scores = own[:-1] + NEIGHBOUR_SHARE * np.maximum(own[rows["before"]], own[rows["after"]])
        found = live[scores[live] > 0] if vector is None else live
        if len(found) > limit:
            found = found[scores[found] >= np.partition(scores[found], -limit)[-limit]]
        best = found[np.argsort(scores[found], kind="stable")[::-1][:limit]]
        return [(self._entries[number][0], float(scores[number])) for number in best.tolist()]


def _z_scores(values: Array) -> Array:
    spread = values.std()
    scores: Array = (values - values.mean()) / spread if spread > 1e-6 else values * 0  # Less is only rounding.
    return scores
