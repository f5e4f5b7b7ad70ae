"""Timing and reporting, shared by all benchmarks."""

import json
import statistics
import time
from pathlib import Path

CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"


def read_cases(name):
    return [json.loads(line) for line in (CASES / name).read_bytes().splitlines()]


def median_ms(work, repeats, *, warmups=1, pause=0.0):
    """The median wall time of `work()`. `pause` is idle time before each call, and is not counted."""
    times = []
    for _ in range(warmups + repeats):
        if pause:
            time.sleep(pause)
        started = time.perf_counter()
        work()
        times.append((time.perf_counter() - started) * 1000)
    return statistics.median(times[warmups:])


def compare(work, unit, ours, peers, *, higher_is_better=False):
    """Print one row: our figure, each peer's from the same run, and how many times better ours is than the best."""
    best = (max if higher_is_better else min)(peers.values())
    ratio = ours / best if higher_is_better else best / ours
    others = "; ".join(f"{name} {_figure(value)}" for name, value in peers.items())
    print(f"| {work} | {_figure(ours)} {unit} | {others} | {ratio:.2f}x |", flush=True)


def report(work, figure, beside=""):
    """Print one row that has no ratio: a count, or a figure that no peer can produce."""
    print(f"| {work} | {figure} | {beside} | |", flush=True)


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
