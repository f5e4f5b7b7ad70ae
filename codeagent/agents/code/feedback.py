"""What the model is told about its code. In private mode, this is where values are kept from it."""

from __future__ import annotations

import builtins
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from codeagent.agents.code.ledger import CallRecord
from codeagent.agents.code.result import Attempt
from codeagent.core.errors import ErrorCode
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.jsonable import library_of
from codeagent.core.run import Run
from codeagent.core.text import clip, paragraphs
from codeagent.typed.output import OutputType

MOST_OUTPUT = 4000
MOST_TRACEBACK = 2000
MOST_CALLS_LISTED = 20
MOST_TASK = 400

# Faults that the host found in the reply itself, so their text holds nothing of the data.
_ABOUT_THE_REPLY = (ErrorCode.LLM_BAD_REPLY, ErrorCode.LLM_REPLY_CUT_OFF, ErrorCode.AGENT_MAX_ITERATIONS)


@dataclass(frozen=True, slots=True)
class Feedback:
    task: str
    output: OutputType[Any] | None
    run: Run
    private: bool

    def on_look(self, execution: Execution) -> str:
        shown = "\n".join(filter(None, [execution.stdout.rstrip(), execution.preview]))
        if self.private:
            seen = "The code ran. The data is private, so you cannot see any output."
        else:
            seen = f"Output:\n{clip(shown, MOST_OUTPUT)}" if shown else "The code ran and printed nothing."
        return paragraphs(seen, f"`result` is not set yet. {self._task}")

    def on_failure(self, attempt: Attempt, owed: Sequence[CallRecord]) -> str:
        assert attempt.error
        printed = "" if self.private else attempt.stdout.rstrip()
        return paragraphs(
            printed and f"Output:\n{clip(printed, MOST_OUTPUT // 2)}",
            self._cause(attempt.error, attempt),
            self._calls(owed),
            f"Nothing of that code was kept; try a different way. {self._task}",
        )

    def on_start(self, attempts: Sequence[Attempt], owed: Sequence[CallRecord]) -> str:
        """Given the very same prompt again, a model that samples greedily would make the very same mistakes."""
        if not attempts or not (error := attempts[-1].error):
            return self._calls(owed)
        cause = self._cause(replace(error, traceback=""), attempts[-1])
        return paragraphs(f"An earlier try failed, so take care. {cause}", self._calls(owed))

    @property
    def _wanted(self) -> str:
        return self.output.name if self.output else "data"

    @property
    def _task(self) -> str:
        return clip(self.task, MOST_TASK)

    def _calls(self, owed: Sequence[CallRecord]) -> str:
        if not owed:
            return ""
        lines = [self._call(record) for record in owed[:MOST_CALLS_LISTED]]
        if len(owed) > MOST_CALLS_LISTED:
            lines.append(f"and {len(owed) - MOST_CALLS_LISTED} more")
        lead = "These calls already took effect. Made again in this order, they give the same results and do nothing:"
        return "\n".join([lead, *lines])

    def _cause(self, error: ExecutionError, attempt: Attempt) -> str:
        if error.code in _ABOUT_THE_REPLY:
            return error.message
        if self.private:
            return self._private_cause(error, attempt)
        if error.code == ErrorCode.VALIDATION_ERROR:
            return f"The answer was refused: {clip(error.message, MOST_TRACEBACK)}"
        traceback = clip(error.traceback.rstrip() or f"{error.type}: {error.message}", MOST_TRACEBACK)
        return f"The code failed:\n{traceback}\n{self._hint(error)}".rstrip()

    def _hint(self, error: ExecutionError) -> str:
        if error.type in ("FileNotFoundError", "NameError") and self.run.symbols:
            return f"Use what is already loaded: {clip(', '.join(self.run.symbols), 400)}."
        if error.type == "ModuleNotFoundError" and self.run.runtime:
            return (
                f"Nothing can be installed. The data libraries here: {', '.join(self.run.runtime.libraries) or 'none'}."
            )
        if error.type != "KeyError":
            return ""
        tables = [value for value in self.run.symbols.values() if library_of(value) == "pandas"]
        columns = {str(name).lower(): name for table in tables for name in getattr(table, "columns", ())}
        nearest = get_close_matches(error.message[:200].strip("'").lower(), columns, cutoff=0.5)
        return f"The nearest columns: {', '.join(repr(columns[name]) for name in nearest)}." if nearest else ""

    def _private_cause(self, error: ExecutionError, attempt: Attempt) -> str:
        if error.code == ErrorCode.VALIDATION_ERROR:
            return f"`result` was refused. It must be {self._wanted}, with no missing value."
        if error.code != ErrorCode.SANDBOX_EXECUTION_FAILED:
            return f"The code was stopped: {error.code}."
        if error.type == "StateLost":
            return "Your earlier code ran differently a second time, so what it made is gone."
        # Code can raise a class that it named after a value, so only a name known beforehand is passed on.
        kind = error.type if hasattr(builtins, error.type) or error.type in attempt.reply else "an exception"
        source = dict(enumerate(attempt.code.split("\n"), 1)).get(error.line or 0, "").strip()
        is_the_models = source and source in attempt.reply  # A code_interceptor may have put values in.
        return f"The code raised {kind}" + (f" at line {error.line}: {source}" if is_the_models else ".")

    def _call(self, record: CallRecord) -> str:
        call, outcome = record.call, record.outcome
        if self.private:
            return f"{call.name}(...)"
        arguments = [*map(reprlib.repr, call.args), *(f"{k}={reprlib.repr(v)}" for k, v in call.kwargs.items())]
        result = "timed out, with unknown effect" if outcome.error_type else reprlib.repr(outcome.value)
        return f"{call.name}({clip(', '.join(arguments), 300)}) -> {result}"
