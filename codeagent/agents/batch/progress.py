"""A batch's progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from codeagent.core.text import printable


@contextmanager
def progress_bar(title: str, total: int | None, wanted: bool | None) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call with the success of each finished input."""
    if not (_is_terminal(sys.stderr) if wanted is None else wanted):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failed]} failed"),
        progress.TimeRemainingColumn(elapsed_when_finished=True) if total else progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        # Rich moves what is printed to above the bar, on stderr: wrong if stdout goes to a file or a pipe.
        redirect_stdout=_is_terminal(sys.stdout),
    )
    task = bar.add_task(printable(title), total=total, failed=0)
    failed = 0

    def count(success: bool) -> None:
        nonlocal failed
        failed += not success
        bar.update(task, advance=1, failed=failed)

    with bar:
        yield count


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()
