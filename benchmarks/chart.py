"""Draws the chart of docs/benchmarks.md from the rows on that page."""

import re

import matplotlib.pyplot as plt

# The start of a row on the page, and what the chart calls it.
SHOWN = {
    "A pandas groupby in a fresh sandbox, back to back": "Groupby in a fresh sandbox, beside a new process",
}


def draw(page, path):
    ratios = {
        label: float(re.search(rf"^\| {re.escape(start)}.*\| ([\d.]+)x \|$", page, re.MULTILINE)[1])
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
