"""The analyst's tutorial, followed from top to bottom. A server plays back the replies that its transcripts show."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.cli import coding_server, start
from tests.support.model_server import ModelServer

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial-analyst.md").read_text()


def blocks(language, page=PAGE):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def replies_in(transcript):
    replies = [f"```python\n{code}\n```" for code in re.findall(r"^Code:\n(.*?)\n\n", transcript, re.M | re.S)]
    if said := re.search(r"^The model says: (.*?)^Saved", transcript, re.M | re.S):
        replies[-1] += f"\n{said[1]}"
    return replies


def without_the_cost(transcript):
    return re.sub(r"^\S+, [\d,]+ tokens, .*\n", "", transcript, flags=re.MULTILINE)


def test_each_step_gives_what_the_page_shows(tmp_path):
    for file in ROOT.glob("examples/tutorial/*.csv"):
        shutil.copy(file, tmp_path)
    steps = [block.removeprefix("$ codeagent ").split("\n", 1) for block in blocks("console")]
    assert [command.split()[0] for command, _ in steps] == ["ask", "ask", "ask", "rerun", "rerun"]

    for command, shown in steps:
        with ModelServer(*replies_in(shown)) as server:
            process = start(server, *shlex.split(command), stderr=subprocess.STDOUT, cwd=tmp_path)
            printed, _ = process.communicate()
        assert without_the_cost(printed) == without_the_cost(shown)
        assert process.returncode == (2 if "Error:" in shown else 0)
    assert "data:image/png" in (tmp_path / "vehicles.html").read_text()

    [code] = blocks("python")
    with coding_server("result = df['price'].mean()") as server:
        env = os.environ | server.env
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert printed.startswith("15.16458")
    assert "203.50" in printed


def test_the_readme_quotes_the_tutorial():
    [quoted] = blocks("console", (ROOT / "README.md").read_text())
    lines = iter(PAGE.splitlines())
    assert [line for line in quoted.splitlines() if line != "..." and line not in lines] == []
