"""Draws the chart of docs/benchmarks.md from the rows on that page."""

import re

import matplotlib.pyplot as plt

# The start of a row on the page, and what the chart calls it.
SHOWN = {
    "A pandas groupby in a fresh sandbox, back to back": "Groupby in a fresh sandbox / a new Python process",
    "Trivial code in a fresh sandbox, forked ahead": "Trivial code in a fresh sandbox / Monty",
    "A 100,000-step dict loop in a fresh sandbox |": "Dict loop / Monty",
    "A 100,000-step dict loop in a fresh sandbox, confined": "Dict loop, RestrictedPython / smolagents",
    "A pandas groupby in a container of its own, started ahead": "Groupby in a container started ahead / llm-sandbox",
    "First prompt, a table of 7 columns": "Size of the first prompt / smolagents",
    "One typed call |": "One typed call / instructor",
    "Typed calls, 200 in flight, instant model": "Typed calls, 200 in flight / instructor",
    "Process start to first typed answer": "Start to first typed answer / instructor",
    "A run with three tool calls at once, async": "Three tool calls / pydantic-ai",
    "A typed POST |": "A typed POST / instructor",
    "Code, a groupby of 10,000 rows: sync": "CodeAgent run / smolagents with no sandbox",
    "Typed from a photo of 300,000 pixels: sync": "Sending a photo / instructor",
}


def draw(page, path):
    ratios = {
        label: float(re.search(rf"^\| {re.escape(start)}.* ([\d.]+)x \|$", page, re.MULTILINE)[1])
        for start, label in SHOWN.items()
    }
    labels = sorted(ratios, key=ratios.get)
    figure, axes = plt.subplots(figsize=(9, 0.34 * len(labels) + 1), layout="constrained")
    widths = [ratios[label] - 1 for label in labels]
    bars = axes.barh(labels, widths, left=1, color=["#2f6f4f" if width > 0 else "#b5533c" for width in widths])
    axes.bar_label(bars, [f"{ratios[label]:.3g}x" for label in labels], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Times better than the peer (left of the line, the peer wins)")
    axes.set_xlim(min(ratios.values()) / 2.5, max(ratios.values()) * 2.5)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.savefig(path, dpi=100)
