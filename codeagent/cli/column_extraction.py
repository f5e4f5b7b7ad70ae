"""`codeagent extract --column`: a table with a typed value added to each row."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from codeagent.agents.parsed import ParsedAgent
from codeagent.analysis.judge import texts_of
from codeagent.batch import FATAL_TO_ALL
from codeagent.cli.console import exit_code, stderr, stdout
from codeagent.cli.options import load_if_local
from codeagent.core.errors import AgentError, InputError
from codeagent.core.jsonable import jsonable
from codeagent.core.model import Model
from codeagent.core.text import nearest_names
from codeagent.data import ReadOptions, check_destination, read_table, write_table

_NOT_REACHED = "The command stopped before this value."


def extract_column(
    file: str,
    column: str,
    options: ReadOptions,
    output_type: object,
    model: Model,
    prompt: str,
    out: Path | None,
    concurrency: int,
) -> None:
    """Each distinct value is read once. If the command is stopped, the table is written with what there is."""
    if out:
        check_destination(out)
    table = read_table(file, **options.to_dict())
    if column not in table:
        nearest = ", ".join(map(repr, nearest_names(column, table.columns, most=3, cutoff=0)))
        raise InputError(f"{file} has no column {column!r}. The nearest: {nearest}.")
    agent: ParsedAgent[Any] = ParsedAgent(output_type, model, prompt=prompt, name="Extracting")
    load_if_local(model)
    texts = texts_of(table[column])
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    values: dict[str | None, Any] = {None: None}
    errors: dict[str | None, AgentError] = {}
    try:
        with closing(agent.iter_many(distinct, concurrency=concurrency)) as responses:
            for text, response in zip(distinct, responses, strict=True):
                if not response.error:
                    values[text] = agent.output.dump(response.unwrap().obj)
                elif (errors.setdefault(text, response.error)).code in FATAL_TO_ALL:
                    raise response.error
    finally:
        reasons = [
            None if text in values else errors[text].message if text in errors else _NOT_REACHED for text in texts
        ]
        if len(values) > 1 or not any(error.code in FATAL_TO_ALL for error in errors.values()):
            _write(_with_values(table, [values.get(text) for text in texts], reasons), out)
    for first, error in errors.items():
        stderr.error(f"{len(errors):,} of {len(distinct):,} cells gave no value. The first is {first!r:.80}: {error}")
        raise SystemExit(exit_code(error))


def _with_values(table: Any, values: list[Any], reasons: list[str | None]) -> Any:
    """A record's fields become columns. A name that the table has already gets a prefix."""
    import pandas as pd

    are_records = any(values) and all(isinstance(value, dict | None) for value in values)
    names = dict.fromkeys(name for value in values for name in value or ()) if are_records else {}
    added = {name: [(value or {}).get(name) for value in values] for name in names} or {"value": values}
    table = table.copy()
    for name, cells in (added | ({"extraction_error": reasons} if any(reasons) else {})).items():
        while name in table:
            name = f"extracted_{name}"
        table[name] = pd.Series(cells, index=table.index, dtype=object)
    return table


def _write(table: Any, out: Path | None) -> None:
    if out:
        stderr.saved(write_table(table, out))
    else:
        for row in jsonable(table):
            stdout.json(row)
