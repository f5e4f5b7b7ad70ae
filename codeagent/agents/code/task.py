"""One run of a CodeAgent: ask for code, run it, and send back what happened until there is an answer."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from codeagent.agents.code.attempts import Attempt, CodeStatus
from codeagent.agents.code.language import language_of
from codeagent.agents.code.program import Program, answer_of, data_among, wrong_result
from codeagent.agents.code.prompt import Feedback
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.agents.code.settings import CodeSettings
from codeagent.agents.code.untyped import require_an_answer
from codeagent.agents.code.workspace import STATE_LOST, Workspace
from codeagent.agents.dialogue import require_whole
from codeagent.agents.images.encoding import figure_parts
from codeagent.agents.symbol_descriptions import row_counts
from codeagent.core.effects import AskApproval, CallModel, Compute, Emit, Flow
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, NoAnswer, ParseError
from codeagent.core.events import Retry
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.messages import Message, with_text
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.run import Run

T = TypeVar("T")

# Is given a program and the value that it gave. It raises a `ParseError` to send its message back to the model.
AnswerCheck = Callable[[Program[Any], Any, Run], Flow[None]]

MOST_LOOKS = 8

CUT_OFF = ExecutionError(
    ErrorCode.LLM_REPLY_CUT_OFF,
    "ReplyCutOff",
    "The reply was cut off at the token limit. Write shorter code, and no prose.",
)
NO_RESULT = ExecutionError(
    ErrorCode.AGENT_MAX_ITERATIONS, "NoResult", "The code assigned nothing to `result`. End it with `result = ...`."
)


def require_reusable(program: Program[Any], value: Any, run: Run) -> Flow[None]:
    if reason := program.why_typed_in:
        raise ParseError(f"{reason} Compute it, so that it holds for other data.", code=ErrorCode.LLM_BAD_REPLY)
    yield from ()


class Task(Generic[T]):
    def __init__(
        self,
        settings: CodeSettings,
        checks: Sequence[AnswerCheck],
        run: Run,
        workspace: Workspace,
        question: str,
        opening: list[Message],
    ) -> None:
        self.settings = settings
        self.checks = checks
        self.run = run
        self.workspace = workspace
        self.question = question
        self.opening = opening
        self.language = language_of(run)
        self.prefix = "\n".join(filter(None, [settings.setup, settings.code_prefix]))
        self.feedback = Feedback(opening[-1].text, settings, run, workspace.numbers)
        self.attempts: list[Attempt] = []
        self._looks: list[Attempt] = []  # Those of the present try.
        self._started = time.monotonic()
        workspace.numbers.asked(f"{settings.prompt}\n{self.prefix}\n{opening[-1].text}")
        workspace.numbers.described(opening[0].text, row_counts(run.symbols))

    def solve(self) -> Flow[CodeResult[T]]:
        """Try, start over `fix_retries` times, and then do all that again on the fallback model."""
        yield from self._run_prefix()
        baseline = self.workspace.mark()
        for role in ("main", "fallback"):
            for _ in range(1 + self.settings.fix_retries if role == "main" or self.run.has_fallback_for("main") else 0):
                if self.attempts:
                    yield Emit(Retry(f"Starting over with {self.run.model(role).id}."))
                    self.workspace.rewind(baseline.count)
                note = self.feedback.on_start(self.attempts, self.workspace.discarded_calls, self.workspace.lost_code)
                if result := (yield from self._try(role, with_text(self.opening, "", note and f"\n\n{note}"))):
                    if self.run.sandboxes.kept:  # If left to the next question, cancelling that could lose this state.
                        yield from self.workspace.checkpoint()
                    return self._for_report(result)
        self.workspace.rewind(baseline.count)
        last = self.attempts[-1] = replace(self.attempts[-1], status=CodeStatus.FAILURE)
        raise CodeFailed(self._for_report(CodeResult(CodeStatus.FAILURE, last.code, tuple(self.attempts), last.stdout)))

    def _for_report(self, result: CodeResult[T]) -> CodeResult[T]:
        run, duration = self.run, time.monotonic() - self._started
        spend: dict[str, Any] = {"model": run.log.answered_by, "usage": run.budget.usage, "duration": duration}
        return replace(result, question=self.question, language=self.language.name, **spend)

    def _try(self, role: str, messages: list[Message]) -> Flow[CodeResult[T] | None]:
        """One conversation: looks at the data and up to `fix_iterations` fixes."""
        self._looks = []
        fixes_left, may_excuse_a_loss = self.settings.fix_iterations, True
        while True:
            reply = yield from CallModel(ModelRequest(tuple(messages), temperature=self.run.temperature), role)
            outcome = yield from self._act_on(reply)
            if isinstance(outcome, CodeResult):
                return outcome
            if isinstance(outcome, Execution):
                yield from self.workspace.checkpoint()
                show = partial(figure_parts, outcome.artifacts, messages, self.run.models.values())
                figures = (yield from Compute(show)) if self.settings.show_figures else []
                response = Message.user(self.feedback.on_look(outcome), *figures)
            elif (is_excused := may_excuse_a_loss and self._is_no_fault(outcome)) or fixes_left:
                fixes_left, may_excuse_a_loss = fixes_left - (not is_excused), not is_excused
                yield Emit(Retry(f"{outcome.type}: {outcome.message}"))
                response = Message.user(self.feedback.on_failure(self.attempts[-1], self.workspace.discarded_calls))
            else:
                return None
            messages += [reply.message if reply.text.strip() else Message.assistant("(no reply)"), response]

    def _is_no_fault(self, error: ExecutionError) -> bool:
        """Code that did not run because earlier code was lost uses up no fix, though it did in format 1."""
        return error.type == STATE_LOST and self.run.session.journal_format != 1

    def _act_on(self, reply: Reply) -> Flow[CodeResult[T] | Execution | ExecutionError]:
        """The answer, a look at the data, or a failure."""
        if reply.finish == "length":
            return self._failed(reply, "", CUT_OFF)
        require_whole(reply)
        code = self._code_in(reply)
        if code is None:
            advice = f"The reply held no code. Write it in a ```{self.language.name} block."
            return self._failed(reply, "", ExecutionError(ErrorCode.LLM_BAD_REPLY, "NoCode", advice))
        if error := self.language.syntax_error(code):
            return self._failed(reply, code, error)
        self.workspace.numbers.written(code)
        if not self.settings.auto_evaluate:
            return self._compiled(reply, code)
        yield from self._require_approval(code)
        yield from self._run_prefix()  # Again, if a rollback lost it.
        execution = yield from self.workspace.try_code(self.run, code, preview=self.settings.output is not None)
        self._looks = [look for look in self._looks if any(cell.code is look.code for cell in self.workspace.cells)]
        if execution.error and execution.error.type == "NoAnswer":
            raise NoAnswer(execution.error.message or "it gave no reason.")
        if execution.error:
            return self._failed(reply, code, execution.error, execution.stdout)
        if self.settings.output and not execution.assigned:
            return self._looked(reply, code, execution)
        try:
            value = yield from Compute(partial(answer_of, execution, self.settings.output))
            # A journal of format 1 ends at the first clean run.
            if not self.settings.output and self.run.session.journal_format != 1:
                earlier = (artifact for cell in self.workspace.cells for artifact in cell.artifacts)
                require_an_answer(self.question, code, value, [*earlier, *execution.artifacts])
            program = self._program(code, reads_result=execution.assigned)
            for check in self.checks:
                yield from check(program, value, self.run)
        except ParseError as refusal:
            return self._failed(reply, code, wrong_result(refusal), execution.stdout)
        return self._succeeded(reply, code, execution, value, program)

    def _code_in(self, reply: Reply) -> str | None:
        code, interceptor = self.language.find_code(reply.text), self.settings.code_interceptor
        if code is None:
            return None
        code = self.language.completed(code, self.workspace.names.union(self.run.symbols), self.settings.output)
        rewritten: object = interceptor(code) if interceptor else code
        if not isinstance(rewritten, str):
            raise ConfigurationError(f"code_interceptor must return the code, and gave a {type(rewritten).__name__}.")
        return rewritten

    def _require_approval(self, code: str) -> Flow[None]:
        if self.settings.needs_approval and not (yield from AskApproval(code=code)):
            raise AgentError("The code was not approved, so it did not run.", code=ErrorCode.APPROVAL_DENIED)

    def _run_prefix(self) -> Flow[None]:
        prefix = self.prefix
        if not prefix or not self.settings.auto_evaluate or any(cell.code == prefix for cell in self.workspace.cells):
            return
        error = (yield from self.workspace.try_code(self.run, prefix, preview=True, variable=None)).error
        if error and error.type == STATE_LOST:
            raise AgentError(f"The code_prefix could not go on. {error.message}", code=ErrorCode.RUN_DIVERGED)
        if error:
            raise ConfigurationError(
                f"code_prefix failed, and the model cannot fix it:\n{error.traceback or error.message}"
            )
        self.workspace.keep()
        self.workspace.advance_marks()  # Running it again for the next question would repeat its host calls.
        yield from self.workspace.checkpoint()

    def _failed(self, reply: Reply, code: str, error: ExecutionError, stdout: str = "") -> ExecutionError:
        self.attempts.append(Attempt(CodeStatus.CORRECTING, reply.text, code, stdout, error))
        return error

    def _looked(self, reply: Reply, code: str, execution: Execution) -> Execution | ExecutionError:
        if any(look.code == code for look in self._looks) or len(self._looks) == MOST_LOOKS:
            return self._failed(reply, code, NO_RESULT, execution.stdout)
        self.workspace.keep()
        self._looks.append(Attempt(CodeStatus.CODING, reply.text, code, execution.stdout))
        self.attempts.append(self._looks[-1])
        return execution

    def _compiled(self, reply: Reply, code: str) -> CodeResult[T]:
        self.attempts.append(Attempt(CodeStatus.CODING, reply.text, code))
        program = self._program(*filter(None, [self.prefix]), code, reads_result=True)
        return CodeResult(
            CodeStatus.CODING, program.code, tuple(self.attempts), written=self._written(), _program=program
        )

    def _succeeded(
        self, reply: Reply, code: str, execution: Execution, value: Any, program: Program[T]
    ) -> CodeResult[T]:
        self.workspace.keep()
        self.attempts.append(Attempt(CodeStatus.SUCCESS, reply.text, code, execution.stdout))
        cells = self.workspace.new_cells
        artifacts = {artifact.name: artifact for cell in cells for artifact in cell.artifacts}
        stdout = "".join(cell.stdout for cell in cells)
        return CodeResult(
            CodeStatus.SUCCESS,
            program.code,
            tuple(self.attempts),
            stdout,
            tuple(artifacts.values()),
            written=self._written(),
            _stdout_alone=execution.stdout_alone,
            _value=value,
            _program=program,
        )

    def _written(self) -> str:
        """Taken from the replies, since what a code_interceptor added is not for the model."""
        return "\n".join(self.language.find_code(each.reply) or "" for each in (*self._looks, self.attempts[-1]))

    def _program(self, *code: str, reads_result: bool) -> Program[T]:
        return Program(
            self.language.join([*(cell.code for cell in self.workspace.cells), *code]),
            tuple(self.run.symbols),
            self.settings.output,
            seed=self.workspace.seed,
            reads_result=reads_result,
            question=self.question,
            setup=self.settings.setup,
            copied=frozenset(self.workspace.numbers.copied),
            data=data_among(self.run.symbols),
            runtime=self.settings.runtime,
        )
