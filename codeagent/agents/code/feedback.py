"""What the model is told about its code. In private mode, this is where values are kept from it."""

from __future__ import annotations

import builtins
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from codeagent.agents.code.ledger import CallRecord
from codeagent.agents.code.result import Attempt
from codeagent.core.errors import ErrorCode
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.text import clip

MOST_OUTPUT = 4000
MOST_TRACEBACK = 2000
MOST_CALLS_LISTED = 20

# Faults that the host found in the reply itself, so their text holds nothing of the data.
_ABOUT_THE_REPLY = (ErrorCode.LLM_BAD_REPLY, ErrorCode.LLM_REPLY_CUT_OFF, ErrorCode.AGENT_MAX_ITERATIONS)


@dataclass(frozen=True, slots=True)
class Feedback:
    private: bool
    wanted: str

    def on_look(self, execution: Execution) -> str:
        shown = "\n".join(filter(None, [execution.stdout.rstrip(), execution.preview]))
        if self.private:
            seen = "The code ran. The data is private, so you cannot see any output."
        else:
            seen = f"Output:\n{clip(shown, MOST_OUTPUT)}" if shown else "The code ran and printed nothing."
        return f"{seen}\n\nNow write code that computes the answer and assigns it to `result`, as {self.wanted}."

    def on_failure(self, attempt: Attempt, owed: Sequence[CallRecord]) -> str:
        error = attempt.error
        assert error
        if error.code in _ABOUT_THE_REPLY:
            return error.message
        printed = "" if self.private else attempt.stdout.rstrip()
        sections = [
            printed and f"Output:\n{clip(printed, MOST_OUTPUT // 2)}",
            self._private_cause(error, attempt.code) if self.private else self._cause(error),
            self.on_calls(owed),
            "That code was undone. Write a corrected version.",
        ]
        return "\n\n".join(filter(None, sections))

    def on_calls(self, owed: Sequence[CallRecord]) -> str:
        if not owed:
            return ""
        lines = [self._call(record) for record in owed[:MOST_CALLS_LISTED]]
        if len(owed) > MOST_CALLS_LISTED:
            lines.append(f"and {len(owed) - MOST_CALLS_LISTED} more")
        lead = "These calls already took effect. Made again in this order, they give the same results and do nothing:"
        return "\n".join([lead, *lines])

    def _cause(self, error: ExecutionError) -> str:
        if error.code == ErrorCode.VALIDATION_ERROR:
            return f"`result` must be {self.wanted}. {clip(error.message, MOST_TRACEBACK)}"
        return f"The code failed:\n{clip(error.traceback.rstrip() or f'{error.type}: {error.message}', MOST_TRACEBACK)}"

    def _private_cause(self, error: ExecutionError, code: str) -> str:
        if error.code == ErrorCode.VALIDATION_ERROR:
            return f"`result` was refused. It must be {self.wanted}, with no missing value."
        if error.code != ErrorCode.SANDBOX_EXECUTION_FAILED:
            return f"The code was stopped: {error.code}."
        # Code can raise a class that it named after a value, so only a name known beforehand is passed on.
        kind = error.type if hasattr(builtins, error.type) or error.type in code else "an exception"
        source = dict(enumerate(code.splitlines(), 1)).get(error.line or 0)
        return f"The code raised {kind}" + (f" at line {error.line}: {source.strip()}" if source else ".")

    def _call(self, record: CallRecord) -> str:
        call, outcome = record.call, record.outcome
        if self.private:
            return f"{call.name}(...)"
        arguments = [*map(reprlib.repr, call.args), *(f"{k}={reprlib.repr(v)}" for k, v in call.kwargs.items())]
        result = "timed out, with unknown effect" if outcome.error_type else reprlib.repr(outcome.value)
        return f"{call.name}({clip(', '.join(arguments), 300)}) -> {result}"
