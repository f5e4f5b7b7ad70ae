"""An analysis saved as a script, run again on new files, and mended if they have changed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from codeagent.agents.code.columns import Columns, column_changes, count_changes, used_columns
from codeagent.agents.code.conversation import Conversation
from codeagent.agents.code.language import LANGUAGES, LARGE_TABLE
from codeagent.agents.code.program import CHANGED_CONTENTS, Program, data_among
from codeagent.agents.code.report.answers import blocks_of
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.syntax import READS_ANY_NAME
from codeagent.analysis.pruning import without_looks
from codeagent.analysis.source import Source, memory_of, open_with
from codeagent.core.errors import AgentError, ErrorCode, InputError
from codeagent.core.jsonable import is_frame
from codeagent.core.text import clip
from codeagent.data import Inputs, Origin, ReadOptions, reload_inputs
from codeagent.data.finding import STDIN
from codeagent.databases import Database
from codeagent.sandbox import default_runtime
from codeagent.typed.equality import nearly_equal, same_value

_LAYOUT = dict.fromkeys(("separator", "decimal", "header_row"))
_FORGOTTEN: list[dict[str, Any]] = [{}, {"header_row": None}, _LAYOUT, _LAYOUT | {"date_order": None}]


def checked_program(result: CodeResult[Any], *, mends: Program[Any] | None = None) -> Program[Any]:
    """The result's program without its mere looks at the data, once its script has given the same answer afresh."""
    program = result.program
    if mends:
        program = replace(program, question=mends.question, copied=program.copied | mends.copied)
    return _without_looks(program, result.attempts[-1].code, partial(_is_answer_of, result))


def checked_conversation(conversation: Conversation[Any]) -> Program[Any]:
    """Its program, once the script has given the latest answer afresh."""
    program = conversation.program
    if functions := [
        name for name in program.inputs if name not in program.data and re.search(rf"\b{name}\(", program.code)
    ]:
        raise InputError(f"A saved script runs with no model and no host function, and this code calls {functions[0]}.")
    if latest := conversation.latest:
        return _without_looks(program, latest.attempts[-1].code, partial(_is_answer_of, latest))
    # A resumed chat has only what was shown of its answer. All its code, run again, gives the rest.
    last, whole = next(each for each in reversed(conversation.entries) if each.code and not each.failure), program.run()

    def is_same(answer: Any) -> bool:
        is_as_shown = last.answer == tuple(blocks_of(answer)) or (not last.answer and answer is None)
        return is_as_shown and _is_answer_of(whole, answer)

    return _without_looks(program, last.attempts[-1].code, is_same)


def _is_answer_of(result: CodeResult[Any], answer: Any) -> bool:
    return not result.error and same_value(result.answer, answer, nearly_equal)  # Threads add floats up in any order.


def _without_looks(program: Program[Any], last_piece: str, is_same: Callable[[Any], bool]) -> Program[Any]:
    """A look may have mattered after all, as when it drew a random sample. Then all the code is kept."""
    if program.language == "python" and (shorter := without_looks(program.code, last_piece)) != program.code:
        with suppress(AgentError):
            return _tried_afresh(replace(program, code=shorter), is_same)
    # Rows may have been added to a database since the answer, so there the script only has to run.
    is_live = any(isinstance(value, Database) for value in program.data.values())
    return _tried_afresh(program, lambda answer: is_live or is_same(answer))


def _tried_afresh(program: Program[Any], is_same: Callable[[Any], bool]) -> Program[Any]:
    """The program, if its script gives the same answer in a fresh sandbox and would hold for other data."""
    if reason := program.why_typed_in:
        raise AgentError(f"The script was not saved. {reason}", code=ErrorCode.VALIDATION_ERROR)
    loaded = Program.from_script(program.script, runtime=program.runtime)
    again = replace(loaded, output=program.output, data=program.data).run()
    if again.error or not is_same(again.answer):
        outcome = again.error.message if again.error else f"It gave {clip(repr(again.answer), 200)}."
        raise AgentError(
            f"The script was not saved, because it did not give the same answer in a fresh sandbox. {outcome}",
            code=ErrorCode.VALIDATION_ERROR,
        )
    return program


def written_for(program: Program[Any], source: Source) -> Program[Any]:
    """The same code, with this source as the data that later reruns are compared with."""
    record: dict[str, Any] = {"origins": source.inputs.origins, "columns": source.profile, "profile": {}}
    return replace(program, data=data_among(source.symbols), libraries={}, **record)


def with_new_files(
    program: Program[Any], files: Sequence[str | Path], options: ReadOptions | None = None
) -> tuple[Program[Any], Source]:
    """Read `files`, or else the recorded ones, as the program's were. The program gets their set-up and room."""
    origins = program.origins or {name: Origin(name, ReadOptions()) for name in program.columns}
    if not files and origins and not program.origins:
        raise InputError(f"The script records no file. Name one for each of: {', '.join(origins)}.")
    words = set(re.findall(r"\w+", f"{program.code} {program.outline}"))  # A query may name a table too.
    used = None if words & READS_ANY_NAME else words
    read = partial(
        _read_alike, origins, program.columns, files, options, used=used, memory_mb=memory_of(program.runtime)
    )
    source, runtime = open_with(read, files, program.runtime)
    LANGUAGES[program.language].refuse({LARGE_TABLE: source.setup})
    code = program.code.replace(program.setup, source.setup, 1) if program.setup else program.code
    return replace(program, code=code, setup=program.setup and source.setup, runtime=runtime), source


def harmless_changes(program: Program[Any], source: Source) -> list[str]:
    """What has changed since the program was written, and does not stop it from running."""
    changes = column_changes(program.outline, program.columns, source.profile)
    now = (program.runtime or default_runtime()).libraries
    notes = [f"{change.text} The script does not name it." for change in changes if not change.matters]
    if program.columns and not program.profile and used_columns(program.outline, program.columns):
        notes.append("The script has no profile of its data, so the contents are not compared. --save adds one.")
    return notes + [
        f"The script was written with {name} {version}, and runs with {now[name]}."
        for name, version in program.libraries.items()
        if now.get(name, version).split(".")[:2] != version.split(".")[:2]
    ]


def repair_request(failed: CodeResult[Any], *, private: bool) -> str:
    """The task for a model that is to mend a program. An error from running it may quote cells."""
    program, error = failed.program, failed.error
    assert error
    cause, code = error.message, LANGUAGES[program.language].fenced(program.analysis)
    if private and error.type == CHANGED_CONTENTS:
        cause = "Its labels, keys, scales or empty cells have changed."
    elif private and error.code is not ErrorCode.INVALID_INPUT:
        cause = "It failed."
    return (
        f"{program.question}\n\nThis script answered that for earlier data:\n{code}\n"
        f"On the present data: {clip(cause, 2000)}\nWrite the whole script again, changing as little as you can."
    )


def _read_alike(
    origins: Mapping[str, Origin],
    columns: Columns,
    files: Sequence[str | Path],
    options: ReadOptions | None,
    **how: Any,
) -> Inputs:
    """A file that was saved in another way is read as it is, and the recorded options settle what it leaves open."""
    readings: list[Inputs] = []
    errors: list[InputError] = []
    places = [str(file).rpartition("=")[2] for file in files] or [origin.file for origin in origins.values()]
    is_read_once = any(place == STDIN or (os.path.exists(place) and Path(place).is_fifo()) for place in places)
    for forgotten in [{}] if is_read_once else _FORGOTTEN:
        loosened = {name: replace(old, options=replace(old.options, **forgotten)) for name, old in origins.items()}
        try:
            readings.append(_typed_as_before(reload_inputs(loosened, files, options, columns=columns, **how), columns))
        except InputError as error:
            errors.append(error)
        else:
            if not count_changes(columns, readings[-1].columns):
                break
    if not readings:
        raise errors[-1]
    return min(readings, key=lambda inputs: count_changes(columns, inputs.columns))


def _typed_as_before(inputs: Inputs, columns: Columns) -> Inputs:
    """A column with no value this month is still one of text or dates."""
    for name in (name for name, value in inputs.symbols.items() if is_frame(value)):
        table = inputs.symbols[name]
        for column, kind in columns.get(name, {}).items():
            if kind.startswith(("str", "datetime64")) and column in table and not table[column].count():
                table[column] = table[column].astype(object).astype(kind)
                inputs.columns[name][column] = kind
    return inputs
