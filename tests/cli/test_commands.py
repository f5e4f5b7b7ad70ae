import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.main import get_command

from codeagent.cli import build_app
from tests.support.cli import codeagent

ROOT = Path(__file__).parents[2]
SHOWN = [
    line
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for line in re.findall(r"(?:^|\| )codeagent (.*)", block, re.MULTILINE)
]


def test_the_version():
    ended = codeagent("--version")
    assert (ended.code, ended.out) == (0, f"codeagent {version('codeagent')}\n")


@pytest.mark.parametrize("line", SHOWN)
def test_a_command_in_the_docs_exists_with_its_flags(line):
    words = [word.strip("[]") for word in shlex.split(line, comments=True)]
    ended = codeagent(*words[: 2 if words[0] in ("runs", "prompts") else 1], "--help")
    assert ended.code == 0
    assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--[\w-]+", ended.out))


def commands_under(command, *words):
    yield pytest.param(words, command, id=" ".join(["codeagent", *words]))
    for name, each in getattr(command, "commands", {}).items():
        yield from commands_under(each, *words, name)


@pytest.mark.parametrize("columns", ["50", "80"])
@pytest.mark.parametrize(("words", "command"), list(commands_under(get_command(build_app()))))
def test_help_describes_everything_in_full(words, command, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    shown = "".join(codeagent(*words, "--help").out.split())
    for each in [command, *command.params, *getattr(command, "commands", {}).values()]:
        assert each.help, f"{each.name} has no description"
        assert "".join(each.help.split()) in shown
