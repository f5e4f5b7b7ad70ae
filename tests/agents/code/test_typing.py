import subprocess
import sys
from pathlib import Path

import pytest

CHECKERS = {"mypy": ["--strict"], "pyright": ["--pythonpath", sys.executable]}
SAMPLE = """
from typing import Any, assert_type
from codeagent import CodeAgent

assert_type(CodeAgent(output_type=float, private=True).answer("?").value, float)
assert_type(CodeAgent("openai:name", output_type=dict[str, int]).run("?").unwrap().value, dict[str, int])
assert_type(CodeAgent(output_type={"type": "number"}).answer("?").value, Any)
assert_type(CodeAgent().answer("?").value, Any)
"""


@pytest.mark.parametrize("checker", CHECKERS)
def test_checkers_see_the_output_type(checker, tmp_path):
    pytest.importorskip(checker)
    (sample := tmp_path / "sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", checker, *CHECKERS[checker], sample]
    report = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert report.returncode == 0, report.stdout
