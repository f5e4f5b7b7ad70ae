"""Tests of paired results that stay valid however often they are looked at.

Each is a bet on the next difference of a pair. If the true mean difference is the one under test, the bet is fair, and
by Ville's inequality the chance that the stake ever grows k-fold is at most 1/k. For wins and losses alone, the growth
is 2^(w+l) B(10+w, 10+l) / B(10, 10). Results are from 0 to 1.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

WINNING_GROWTH = 20  # At most 5% of tests between equal arms ever get there.
ALARMING_GROWTH = 1000  # Higher, since a watch starts afresh at every result.
WINDOW = 200  # The latest results that a watch looks at.

# The shares of the stake that are bet, which stand for a Beta(10, 10) prior on the chance of a win.
_BETS = [at / 20 for at in range(-19, 20, 2)]
_DENSITIES = [(1 - bet * bet) ** 9 for bet in _BETS]
_WEIGHTS = [each / sum(_DENSITIES) for each in _DENSITIES]


def pairs(results: Iterable[tuple[bool, float]]) -> Iterator[tuple[float, float] | None]:
    """For each result, given with whether it is the second arm's: the pair that it completes, if any.

    A result is paired with the latest free one of the other arm, so that uneven shares compare the same hours.
    """
    free: tuple[list[float], list[float]] = [], []
    for is_second, value in results:
        if others := free[not is_second]:
            yield (others.pop(), value) if is_second else (value, others.pop())
        else:
            free[is_second].append(value)
            yield None


def differences(results: Iterable[tuple[bool, float]]) -> Iterator[float | None]:
    """The second arm's lead in each of the `pairs`."""
    return (each and round(each[1] - each[0], 3) for each in pairs(results))


def rules_out(counts: Mapping[float, int], effect: float) -> bool:
    """Whether these differences rule out that mean."""
    gains = [((each - effect) / (1 + abs(effect)), times) for each, times in counts.items()]
    logs = (sum(times * math.log1p(bet * gain) for gain, times in gains) for bet in _BETS)
    return sum(weight * math.exp(min(log, 100)) for weight, log in zip(_WEIGHTS, logs, strict=True)) >= WINNING_GROWTH


def estimate(counts: Counter[float]) -> tuple[float, tuple[float, float]]:
    """The mean difference and its 95% interval, which leaves out 0 exactly when `rules_out` does."""
    mean = sum(each * times for each, times in counts.items()) / (counts.total() or 1)

    def bound(inside: float, outside: float) -> float:
        if inside * outside < 0:
            inside, outside = (inside, 0.0) if rules_out(counts, 0) else (0.0, outside)
        for _ in range(14):
            middle = (inside + outside) / 2
            inside, outside = (inside, middle) if rules_out(counts, middle) else (middle, outside)
        return outside or inside

    return mean, (bound(mean, -1.0), bound(mean, 1.0))


def drop(earlier: Sequence[float], later: Sequence[float]) -> tuple[float, float] | None:
    """The means of both, over as many of their latest results as show that `later` is lower. The newest come first."""
    stakes = {bet: 2 * weight for bet, weight in zip(_BETS, _WEIGHTS, strict=True) if bet > 0}
    for count, (before, after) in enumerate(zip(earlier[:WINDOW], later, strict=False), 1):
        if before != after:
            stakes = {bet: stake * (1 + bet * (before - after)) for bet, stake in stakes.items()}
            if sum(stakes.values()) >= ALARMING_GROWTH:
                return sum(earlier[:count]) / count, sum(later[:count]) / count
    return None


def own_drop(results: Sequence[float]) -> tuple[float, float] | None:
    """The same within one series: its latest results beside those before them."""
    half = min(len(results) // 2, WINDOW)
    return drop(results[half:], results[:half])
