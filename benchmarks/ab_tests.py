"""Simulated A/B tests and watches for a drop, through the functions that `Prompts` uses. Seeded, and with no model."""

import random
import statistics
from collections import Counter

from benchmarks.measure import report
from codeagent.learning.sequential import WINDOW, differences, drop, estimate, own_drop, rules_out

TESTS, RUNS, RUNS_PER_LOOK = 2000, 4000, 10


def coin(chance):
    return lambda dice: float(dice.random() < chance)


def stars(dice):
    return dice.randint(0, 4) / 4


def looks(seed, first, second, share=0.5):
    """The number of runs so far and their differences, at each look."""
    dice, results = random.Random(seed), []
    for _ in range(RUNS):
        is_second = dice.random() < share
        results.append((is_second, (second if is_second else first)(dice)))
    counts = Counter()
    for runs, difference in enumerate(differences(results), 1):
        if difference is not None:
            counts[difference] += 1
        if runs % RUNS_PER_LOOK == 0:
            yield runs, counts.copy()


def z_test(counts):
    pairs, total = counts.total(), sum(each * times for each, times in counts.items())
    spread = sum(each * each * times for each, times in counts.items()) - total * total / (pairs or 1)
    return pairs >= 10 and abs(total) > 1.96 * spread**0.5 > 0


def equal_arms(work, arm, share=0.5, tests=TESTS):
    wrong = naive = 0
    for seed in range(tests):
        seen = [counts for _, counts in looks(seed, arm, arm, share)]
        wrong += any(rules_out(counts, 0) for counts in seen)
        naive += any(map(z_test, seen))
    report(
        f"{tests:,} tests of equal arms, {work}: a winner is named",
        f"{wrong / tests:.1%}",
        f"z-test {naive / tests:.1%}",
    )


def unequal_arms(first, second, tests=500):
    found, covered, effect = [], 0, second - first
    for seed in range(tests):
        seen = list(looks(seed, coin(first), coin(second)))
        runs, counts = next((each for each in seen if rules_out(each[1], 0)), seen[-1])
        found += [runs] if estimate(counts)[1][0] > 0 else []
        covered += not any(rules_out(counts, effect) for _, counts in seen)
    work = f"{tests} tests of {first:.0%} against {second:.0%}"
    report(f"{work}: the better wins", f"{len(found) / tests:.1%}, after a median {statistics.median(found):,.0f} runs")
    report(f"{work}: the interval holds the effect at every look", f"{covered / tests:.1%}")


def runs_until_alert(seed, before, after, runs):
    """A version with a baseline of 200 results, watched after each run."""
    dice, results = random.Random(seed), []
    baseline = [before(dice) for _ in range(WINDOW)]
    for count in range(1, runs + 1):
        results = [after(dice), *results[: 2 * WINDOW - 1]]
        if drop(baseline, results) or own_drop(results):
            return count
    return None


def alerts(before, after, tests=200, runs=1000):
    found = [count for seed in range(tests) if (count := runs_until_alert(seed, coin(before), coin(after), runs))]
    when = f", after a median {statistics.median(found):,.0f} runs" if before != after else ""
    work = f"{tests} deployments watched for {runs:,} runs, success {before:.0%} and then {after:.0%}: an alert"
    report(work, f"{len(found) / tests:.1%}{when}")


if __name__ == "__main__":
    equal_arms("70% success", coin(0.7))
    equal_arms("one to five stars, a share of 10%", stars, 0.1, 500)
    unequal_arms(0.7, 0.8)
    unequal_arms(0.7, 0.75)
    for rates in ((0.5, 0.5), (0.9, 0.9), (0.9, 0.7), (0.9, 0.4)):
        alerts(*rates)
