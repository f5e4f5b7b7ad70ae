"""Runs the benchmarks, each in a process of its own. With --record, their rows replace those in docs/benchmarks.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.measure import CASES

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
HEADER = "| Work | codeagent | Beside it | Times better |\n|---|---|---|---|\n"
SECTION = r"(<!-- {name} -->\n)(?:\|.*\n)*"


def rows_of(name):
    print(f"\n{name}\n{HEADER}", end="", flush=True)
    with subprocess.Popen([sys.executable, "-m", f"benchmarks.{name}"], stdout=subprocess.PIPE, text=True) as process:
        rows = [line for line in process.stdout if not print(line, end="", flush=True) and line.startswith("|")]
    return None if process.returncode else rows


def main():
    names = re.findall(SECTION.format(name=r"(\w+)"), PAGE.read_text())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(name for _, name in names)}")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    if not CASES.is_dir():
        print(f"Benchmarks that read outside cases will fail, since {CASES} is missing.", file=sys.stderr)

    failed = []
    for name in arguments.names or [name for _, name in names]:
        if (rows := rows_of(name)) is None:
            failed.append(name)
        elif arguments.record:
            table = HEADER + "".join(rows)
            PAGE.write_text(re.sub(SECTION.format(name=name), lambda old, new=table: old[1] + new, PAGE.read_text()))
    if arguments.record:
        draw(PAGE.read_text(), PAGE.with_suffix(".png"))
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
