"""What a CodeAgent's model is told. In private mode, this is where values are kept from it."""

from __future__ import annotations

import builtins
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from codeagent.agents import prompts
from codeagent.agents.code.attempts import Attempt
from codeagent.agents.code.language import language_of, record_names
from codeagent.agents.code.ledger import KEEP_THE_ORDER, REPEAT_IT, CallRecord
from codeagent.agents.code.provenance import ShownNumbers
from codeagent.agents.code.room import Room
from codeagent.agents.code.settings import CodeSettings
from codeagent.agents.code.workspace import MOST_LOST_CODE, STATE_LOST
from codeagent.agents.delegation import Transfer
from codeagent.agents.describer import Describer
from codeagent.core.errors import ErrorCode, SandboxError
from codeagent.core.execution import Execution, ExecutionError, Suspicion
from codeagent.core.jsonable import library_of
from codeagent.core.messages import Message, with_text
from codeagent.core.run import Run
from codeagent.core.text import clip, nearest_names, paragraphs
from codeagent.typed.context import STRICT_FORMAT
from codeagent_guest import advice

MOST_TRACEBACK = 2000
MOST_CALLS_LISTED = 20
MOST_TASK = 400

# Faults that the host found in the reply itself, so their text holds nothing of the data.
_ABOUT_THE_REPLY = (ErrorCode.LLM_BAD_REPLY, ErrorCode.LLM_REPLY_CUT_OFF, ErrorCode.AGENT_MAX_ITERATIONS)
_PRIVATE_REFUSALS = {
    KEEP_THE_ORDER: "The call was not made, because failed code already made it before another one.",
    REPEAT_IT: "The call was not made, because failed code already made one with other arguments.",
}


def system_prompt(settings: CodeSettings, describer: Describer, symbols: Sequence[str], run: Run) -> str:
    """What changes least comes first, so that providers can cache it."""
    assert run.runtime
    output, private, explores, language = settings.output, settings.private, settings.explores, language_of(run)
    rules = {
        prompts.ANALYST if explores else prompts.CODE: True,
        prompts.ANALYST_ANSWER: explores,
        prompts.ANALYST_LOOK if explores else prompts.CODE_LOOK: settings.may_look and not private,
        prompts.CODE_PRIVATE: private,
        prompts.CODE_FIGURES: settings.show_figures,
        prompts.CODE_EVAL_FORMAT: settings.eval_format,
        prompts.ANALYST_ASSUMPTIONS: explores,
        prompts.ANALYST_FINDINGS: explores and not output,
        prompts.ANALYST_PROSE: may_reply_in_prose(settings, run),
        prompts.CODE_NO_ANSWER: True,
        prompts.ANALYST_QUESTION: explores,
        _libraries(run) if explores else "": True,
    }
    form = ""
    if output and output.annotation not in (int, float, str, bool):
        objects = " (a dict will do for an object)" if record_names(output) else ""
        form = language.worded(f"`result` must be {output.name}{objects}:\n") + describer.describe_type(output)
    variables = "\n".join(["These variables are already loaded:", *map(language.described, symbols)]) if symbols else ""
    applying = ("\n" if explores else " ").join(filter(None, map(language.worded, filter(rules.get, rules))))
    return paragraphs(applying, run.runtime.advice, settings.prompt, form, variables)


def may_reply_in_prose(settings: CodeSettings, run: Run) -> bool:
    return settings.explores and not settings.output and run.sandboxes.kept


def _libraries(run: Run) -> str:
    with suppress(SandboxError):  # The first sandbox reports it.
        if run.runtime and not run.log.is_replayed and (installed := run.runtime.libraries):
            named = (f"{name} {'.'.join(version.split('.')[:2])}" for name, version in installed.items())
            return f"Installed: {', '.join(named)}."
    return ""


def as_task(messages: list[Message], settings: CodeSettings, run: Run) -> list[Message]:
    """Small models heed only what stands next to the task, so the essentials are said there again."""
    to_use = [name for name, value in run.symbols.items() if not isinstance(value, Transfer)]
    names = ", ".join(f"`{name}`" for name in to_use) if len(to_use) <= 3 else "what is loaded"
    lead = f"Using {names}, write code to answer: " if names else "Write code to answer: "
    kind = f" ({settings.output.name})" if settings.output else ""
    ending = language_of(run).worded("\nAssign the answer{kind} to `result`.").format(kind=kind)
    return with_text(messages, _prefix_note(settings, run) + lead, ending)


def _prefix_note(settings: CodeSettings, run: Run) -> str:
    """The prefix may change from run to run, so it goes with the task and not in the system prompt."""
    if not (prefix := settings.code_prefix):
        return ""
    if settings.private:
        return f"These are already defined too: {', '.join(sorted(language_of(run).names_defined(prefix)))}\n\n"
    return f"This code runs first, so do not repeat it:\n{language_of(run).fenced(prefix)}\n\n"


@dataclass(slots=True)
class Feedback:
    """What the model is told about its code. `numbers` learns of each piece of the data's output that this quotes."""

    task: str
    settings: CodeSettings
    run: Run
    numbers: ShownNumbers
    room: Room
    _output_shown: int = 0  # Characters, in the present try.

    def on_look(self, execution: Execution, *, is_last: bool) -> str:
        output = "\n".join(filter(None, [execution.stdout.rstrip(), execution.preview]))
        if self.settings.private:
            seen = "The code ran. The data is private, so you cannot see any output."
        elif self._output_shown >= self.room.looks:
            seen = "The code ran, but there is no room for its output."
        else:
            self.numbers.shown(shown := clip(output, self.room.look))
            self._output_shown += len(shown)
            seen = f"Output:\n{shown}" if shown else "The code ran and printed nothing."
        is_last = is_last or self._output_shown >= self.room.looks
        next_step = language_of(self.run).worded(prompts.CODE_LAST_LOOK if is_last else "`result` is not set yet.")
        return paragraphs(seen, self._doubts(execution.suspicions), f"{next_step} {clip(self.task, MOST_TASK)}")

    def on_doubt(self, suspicions: Sequence[Suspicion], discarded: Sequence[CallRecord]) -> str:
        return paragraphs(self._doubts(suspicions), self._calls(discarded), prompts.CODE_DOUBT)

    def on_failure(self, attempt: Attempt, suspicions: Sequence[Suspicion], discarded: Sequence[CallRecord]) -> str:
        assert attempt.error
        printed = "" if self.settings.private else clip(attempt.stdout.rstrip(), self.room.look // 2)
        if not self.settings.private:
            results = (reprlib.repr(record.outcome.value) for record in discarded[:MOST_CALLS_LISTED])
            # To refuse a made-up figure is to quote it, which must not let the next reply state it.
            quotes_the_reply = attempt.error.code in _ABOUT_THE_REPLY and may_reply_in_prose(self.settings, self.run)
            is_left_out = quotes_the_reply and not self.run.session.began_before(STRICT_FORMAT)
            message = "" if is_left_out else clip(attempt.error.message, MOST_TRACEBACK)
            self.numbers.shown("\n".join([printed, message, *results]))
        is_to_repeat = self._calls(discarded) or attempt.error.type == STATE_LOST
        next_step = "write again what you need." if is_to_repeat else "try a different way."
        return paragraphs(
            printed and f"Output:\n{printed}",
            self._cause(attempt.error, attempt),
            self._doubts(suspicions),
            self._calls(discarded),
            f"Nothing of that code was kept; {next_step} {clip(self.task, MOST_TASK)}",
        )

    def on_start(self, attempts: Sequence[Attempt], discarded: Sequence[CallRecord], lost: str) -> str:
        """Given the very same prompt again, a model that samples greedily would make the very same mistakes."""
        self._output_shown = 0
        if not attempts or not (error := attempts[-1].error):
            return paragraphs(self._lost(lost), self._calls(discarded))
        cause = self._cause(replace(error, traceback=""), attempts[-1])
        return paragraphs(f"An earlier try failed, so take care. {cause}", self._lost(lost), self._calls(discarded))

    def _doubts(self, suspicions: Sequence[Suspicion]) -> str:
        lines = [each.private_message if self.settings.private else str(each) for each in suspicions]
        return "\n".join(["A check found this in your code:", *lines]) if lines else ""

    def _lost(self, code: str) -> str:
        """The history still shows that code, as if its variables were there."""
        note = "Some code of earlier questions was undone. Its variables and its changes to the data are gone"
        return code and (f"{note}." if self.settings.private else f"{note}:\n{clip(code, MOST_LOST_CODE)}")

    def _calls(self, discarded: Sequence[CallRecord]) -> str:
        if not (discarded := [record for record in discarded if self.run.has_side_effects(record.call.name)]):
            return ""
        lines = [
            f"{record.call.name}(...)" if self.settings.private else record.call.with_outcome(record.outcome)
            for record in discarded[:MOST_CALLS_LISTED]
        ]
        if len(discarded) > MOST_CALLS_LISTED:
            lines.append(f"and {len(discarded) - MOST_CALLS_LISTED} more")
        return "\n".join([prompts.CODE_CALLS_MADE, *lines])

    def _cause(self, error: ExecutionError, attempt: Attempt) -> str:
        if error.code in _ABOUT_THE_REPLY:
            return language_of(self.run).worded(error.message)
        if self.settings.private:
            return self._private_cause(error, attempt)
        if error.type == STATE_LOST:
            return error.message
        if error.code == ErrorCode.VALIDATION_ERROR:
            return f"The answer was refused: {clip(error.message, MOST_TRACEBACK)}"
        traceback = clip(error.traceback.rstrip() or f"{error.type}: {error.message}", MOST_TRACEBACK)
        return f"The code failed:\n{traceback}\n{self._hint(error)}".rstrip()

    def _hint(self, error: ExecutionError) -> str:
        if error.type in ("FileNotFoundError", "NameError", "ReferenceError") and self.run.symbols:
            return f"Use what is already loaded: {clip(', '.join(self.run.symbols), 400)}."
        if error.type == "ModuleNotFoundError" and self.run.runtime:
            return (
                f"Nothing can be installed. The data libraries here: {', '.join(self.run.runtime.libraries) or 'none'}."
            )
        if error.type != "KeyError":
            return ""
        tables = [value for value in self.run.symbols.values() if library_of(value) == "pandas"]
        columns = [name for table in tables for name in getattr(table, "columns", ())]
        nearest = nearest_names(error.message.strip("'"), columns, most=3, cutoff=0.5)
        return f"The nearest columns: {', '.join(map(repr, nearest))}." if nearest else ""

    def _private_cause(self, error: ExecutionError, attempt: Attempt) -> str:
        from codeagent.databases.errors import CAUSES as QUERY_FAULTS
        from codeagent.databases.errors import cause_in_duckdb

        if error.code == ErrorCode.VALIDATION_ERROR:
            wanted = self.settings.output.name if self.settings.output else "data"
            return language_of(self.run).worded(f"`result` was refused. It must be {wanted}, with no missing value.")
        if error.code != ErrorCode.SANDBOX_EXECUTION_FAILED:
            return f"The code was stopped: {error.code}."
        if error.type == STATE_LOST:
            return "Your earlier code ran differently a second time, so what it made is gone."
        if known := next((text for text in advice.ALL if text in error.message), None):
            return known
        # Code can raise a class that it named after a value, so only a name known beforehand is passed on.
        kind = error.type if hasattr(builtins, error.type) or error.type in attempt.reply else "an exception"
        source = dict(enumerate(attempt.code.split("\n"), 1)).get(error.line or 0, "").strip()
        is_the_models = source and source in attempt.reply  # A code_interceptor may have put values in.
        cause = f"The code raised {kind}" + (f" at line {error.line}: {source}" if is_the_models else ".")
        refusals = (f"{why} {end}" for end, why in _PRIVATE_REFUSALS.items() if error.message.endswith(end))
        is_query = ".sql(" in attempt.code or language_of(self.run).name == "sql"
        in_duckdb = cause_in_duckdb(error.message) if is_query else ""
        query_fault = next(filter(error.message.startswith, QUERY_FAULTS), in_duckdb)
        return "\n".join(filter(None, [cause, *refusals, query_fault]))
