import re
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parent / "fixtures/typed_use.py"
CHECKERS = {"mypy": ["--strict"], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.parametrize("checker", CHECKERS)
def test_checkers_see_the_protocol(checker):
    pytest.importorskip(checker)
    command = [sys.executable, "-m", checker, *CHECKERS[checker], SAMPLE]
    report = subprocess.run(command, cwd=SAMPLE.parents[4], capture_output=True, text=True).stdout
    reported = {int(line) for line in re.findall(r"typed_use\.py:(\d+)\S*(?: -)? error", report)}
    marked = {number for number, line in enumerate(SAMPLE.read_text().splitlines(), 1) if line.endswith("# wrong")}
    assert reported == marked, report
