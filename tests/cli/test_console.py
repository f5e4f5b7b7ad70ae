import io
import re

import pytest

from codeagent.cli.console import stdout


@pytest.fixture
def table(monkeypatch):
    """The text of a table, in a pipe or in a terminal of 20 columns."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")

    def printed(rows, *, is_terminal, wrap):
        screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", screen)
            stdout.table(rows, wrap=wrap)
        return screen.getvalue()

    return printed


@pytest.mark.parametrize(("is_terminal", "wrap"), [(False, False), (False, True), (True, False)])
def test_columns_line_up_and_rows_stay_whole(table, is_terminal, wrap):
    text = table([("東京", "word " * 9 + "end"), ("Oslo!", "x")], is_terminal=is_terminal, wrap=wrap)
    assert text.splitlines() == ["東京   " + "word " * 9 + "end", "Oslo!  x"]


def test_a_wrapped_table_fits_the_terminal_and_loses_nothing(table):
    lines = table([("a", "x" * 50)], is_terminal=True, wrap=True).splitlines()
    assert max(map(len, lines)) <= 20 and "".join(lines).count("x") == 50


@pytest.mark.parametrize("wrap", [False, True])
def test_a_cell_is_never_markup_or_a_control_sequence(table, wrap):
    text = table([("[red]:cat:\x1b]0;\x07",)], is_terminal=True, wrap=wrap)
    assert re.sub(r"\s", "", text) == r"[red]:cat:\x1b]0;\x07"
