"""Runs the benchmarks, each in a process of its own. With --record, the rows in docs/benchmarks.md are updated."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.measure import CASES

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = "| Work | codeagent | Beside it | Times better |\n|---|---|---|---|\n"
SECTION = r"<!-- {name} -->\n.*\n.*\n((?:\|.*\n)*)"


def rows_of(name):
    print(f"\n{name}\n{HEADER}", end="", flush=True)
    with subprocess.Popen([sys.executable, "-m", f"benchmarks.{name}"], stdout=subprocess.PIPE, text=True) as process:
        rows = [line for line in process.stdout if not print(line, end="", flush=True) and line.startswith("|")]
    return None if process.returncode else rows


def record(name, rows):
    """The page chooses its rows, by their first cells. Gives those that the benchmark did not print."""
    page = PAGE.read_text()
    section = re.search(SECTION.format(name=name), page)
    measured = {row.split("|")[1]: row for row in rows}
    shown = {row.split("|")[1]: row for row in section[1].splitlines(keepends=True)}
    table = "".join(measured.get(work, row) for work, row in shown.items())
    PAGE.write_text(page[: section.start(1)] + table + page[section.end(1) :])
    return [f"{name} ({work.strip()})" for work in shown if work not in measured]


def main():
    names = re.findall(r"<!-- (\w+) -->", PAGE.read_text())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    if not CASES.is_dir():
        print(f"Benchmarks that read outside cases will fail, since {CASES} is missing.", file=sys.stderr)

    failed = []
    for name in arguments.names or names:
        if (rows := rows_of(name)) is None:
            failed.append(name)
        elif arguments.record:
            failed += record(name, rows)
    if arguments.record:
        draw(PAGE.read_text(), PAGE.with_suffix(".png"))
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
