import io
import re
import subprocess
import sys

import pytest

from codeagent.cli import doctor
from codeagent.cli.console import stdout


@pytest.fixture
def table(monkeypatch):
    """The text of a table, in a pipe or in a terminal of 20 columns."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")

    def printed(rows, *, is_terminal, show=stdout.table):
        screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", screen)
            show(rows)
        return screen.getvalue()

    return printed


@pytest.mark.parametrize("is_terminal", [False, True])
def test_columns_line_up_and_rows_stay_whole(table, is_terminal):
    text = table([("東京", "word " * 9 + "end"), ("Oslo!", "x")], is_terminal=is_terminal)
    assert text.splitlines() == ["東京   " + "word " * 9 + "end", "Oslo!  x"]


def findings(rows):
    doctor._show("Title", [doctor.Finding("a", True, row[-1]) for row in rows])


def test_the_doctors_findings_fit_the_terminal_and_lose_nothing(table):
    lines = re.sub(r"\x1b\[[\d;]*m", "", table([("x" * 50,)], is_terminal=True, show=findings)).splitlines()
    assert max(map(len, lines)) <= 20 and "".join(lines).count("x") == 50
    assert "x" * 50 in table([("x" * 50,)], is_terminal=False, show=findings)


def test_a_cell_is_never_markup_or_a_control_sequence(table):
    rows, spelled = [("[red]:cat:\x1b]0;\x07",)], r"[red]:cat:\x1b]0;\x07"
    assert table(rows, is_terminal=True).strip() == spelled
    assert spelled in re.sub(r"\s", "", table(rows, is_terminal=True, show=findings))


def test_a_table_of_ascii_does_not_import_rich():
    code = "import sys, codeagent.cli as cli; cli.stdout.table([('a',)]); assert 'rich' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
