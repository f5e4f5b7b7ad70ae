"""A conversation as a Jupyter notebook, whose cells run from top to bottom."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from codeagent.agents.code.report import entries_html, inert_html
from codeagent.agents.code.report.entries import Entry
from codeagent.agents.code.saved_chat import Exchange
from codeagent.agents.code.script import Script, preamble
from codeagent.agents.code.syntax import names_bound, parse_quietly
from codeagent.core.text import printable

_INTRODUCTION = "A model wrote this code. Here it runs with no sandbox and no checks, so read it first."
_LOST = "The code of this answer is left out, because it did not give the same variables when it was run again."
_SHOWS_FINDINGS = "from codeagent import Findings\n\nprint(Findings.of(result))"


def notebook_text(exchanges: Sequence[Exchange], pieces: Sequence[str], script: Script[Any], folder: Path) -> str:
    """`pieces` are the code that made the variables, and `script` names the inputs. It is to be saved in `folder`."""
    cells = [_words(inert_html(_INTRODUCTION)), _code(_opening(script, folder))]
    ends, done = _ends(exchanges, pieces), 0
    for exchange, end in zip(exchanges, ends, strict=True):
        entry = exchange.entry
        said = [entry.explanation, entry.asked_back, entry.failure, *(f"Warning: {each}" for each in entry.warnings)]
        said += [_LOST] if end is None and exchange.end > exchange.start else []
        said += [] if entry.code else [block.text for block in entry.answer]
        heading = f"<h2>{html.escape(printable(entry.question))}</h2>"
        cells.append(_words(heading + "".join(map(inert_html, said))))
        if end is not None:
            cells += [*map(_code, pieces[done : end - 1]), _code(_showing(pieces[end - 1], entry), entry)]
            done = end
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    numbered = [{"id": f"cell-{number}", "metadata": {}, **cell} for number, cell in enumerate(cells, 1)]
    return json.dumps(
        {"cells": numbered, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}, indent=1
    )


def _ends(exchanges: Sequence[Exchange], pieces: Sequence[str]) -> list[int | None]:
    """Where each answer's code ends among the pieces. None if it had none, or later code has taken its place."""
    ends: list[int | None] = []
    limit = len(pieces)
    for each in reversed(exchanges):
        ends.append(each.end if each.start < each.end <= limit else None)
        limit = min(limit, each.start)
    return ends[::-1]


def _opening(script: Script[Any], folder: Path) -> str:
    """A notebook runs in its own folder, and the files were named from the present one."""
    lines = list(filter(None, preamble(script)))
    if script.origins and folder.resolve() != Path.cwd():
        lines.insert(0, f"import os\n\nos.chdir({os.getcwd()!r})")
    if absent := [name for name in script.inputs if name not in script.origins]:
        lines.append(f"# Define these first: {', '.join(absent)}")
    return "\n\n".join(lines)


def _showing(code: str, entry: Entry) -> str:
    """A notebook shows a cell's last expression, and no assignment."""
    tree = parse_quietly(code)
    if tree is None or "result" not in names_bound(tree):
        return code
    is_findings = bool(entry.answer) and entry.answer[0].kind == "markdown"
    return f"{code}\n\n{_SHOWS_FINDINGS if is_findings else 'result'}"


def _words(markup: str) -> dict[str, Any]:
    """One line of inert HTML. Jupyter would fetch a Markdown image, and read "$5 or $6" as mathematics."""
    line = markup.replace("\n", "&#10;").replace("$", "&#36;")
    return {"cell_type": "markdown", "source": f'<div class="tex2jax_ignore mathjax_ignore">{line}</div>'}


def _code(source: str, entry: Entry | None = None) -> dict[str, Any]:
    outputs = list(_outputs(entry)) if entry else []
    return {"cell_type": "code", "source": source, "execution_count": None, "outputs": outputs}


def _outputs(entry: Entry) -> Iterator[dict[str, Any]]:
    if entry.output:
        yield {"output_type": "stream", "name": "stdout", "text": f"{printable(entry.output)}\n"}
    page = entries_html([Entry(answer=entry.answer, figures=entry.figures)], standalone=False)
    yield {"output_type": "display_data", "metadata": {}, "data": {"text/html": page}}
