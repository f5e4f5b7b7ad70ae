"""Model-written analyses, each sound or with one planted slip, and how the checks score on them."""

from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parents[1] / "sandbox" / "fixtures" / "checks"
SETS = sorted(path.stem for path in FOLDER.glob("*.txt"))


class Program(NamedTuple):
    slip: str  # A kind of suspicion, or "sound".
    title: str
    pieces: list[str]


def read_set(name):
    """The code that makes the set's tables, and its programs."""
    tables, *sections = (FOLDER / f"{name}.txt").read_text().split("\n## ")
    parts = (section.split("\n", 1) for section in sections)
    return tables, [Program(*heading.split(": ", 1), code.split("# ---\n")) for heading, code in parts]


def suspicions_of(runtime, name):
    """Each program of the set, with what was suspected of it."""
    tables, programs = read_set(name)
    for program in programs:
        with runtime.open() as sandbox:
            runs = [sandbox.run(tables), *(sandbox.run(piece, checks=True) for piece in program.pieces)]
        assert not any(run.error for run in runs), (program.title, [run.error for run in runs])
        yield program, [suspicion for run in runs for suspicion in run.suspicions]


def score(runtime, name):
    """The titles of the slips that were missed, and of the sound programs that were warned of."""
    missed, warned = [], []
    for program, suspicions in suspicions_of(runtime, name):
        if program.slip == "sound" and suspicions:
            warned.append(program.title)
        elif program.slip != "sound" and program.slip not in [each.kind for each in suspicions]:
            missed.append(program.title)
    return missed, warned
