"""One run of a CodeAgent: ask for code, run it, and send back what happened until there is an answer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from codeagent.agents.code.answer_checks import ANALYSIS_FORMAT, AnswerCheck, listed, require_computed_figures
from codeagent.agents.code.attempts import Attempt, CodeStatus
from codeagent.agents.code.functions import MOST_SEARCHES, Functions
from codeagent.agents.code.language import PYTHON, language_of
from codeagent.agents.code.program import Program, answer_of, data_among, wrong_result
from codeagent.agents.code.prompt import Feedback, may_reply_in_prose
from codeagent.agents.code.provenance import WELL_KNOWN, lines_behind_answer
from codeagent.agents.code.result import CodeFailed, CodeResult
from codeagent.agents.code.room import Room
from codeagent.agents.code.settings import CodeSettings
from codeagent.agents.code.typed_figures import figures_in
from codeagent.agents.code.untyped import asks_for_a_chart, require_an_answer
from codeagent.agents.code.workspace import STATE_LOST, Workspace
from codeagent.agents.dialogue import require_whole
from codeagent.agents.hooks import read_in_context
from codeagent.agents.images.encoding import figure_parts
from codeagent.agents.symbol_descriptions import row_counts
from codeagent.core.effects import AskApproval, CallModel, Compute, Emit, Flow
from codeagent.core.errors import (
    AgentError,
    ConfigurationError,
    ErrorCode,
    LimitExceeded,
    NeedsClarification,
    NoAnswer,
    ParseError,
)
from codeagent.core.events import Retry
from codeagent.core.execution import Execution, ExecutionError, Opaque, Suspicion
from codeagent.core.messages import Message, with_text
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.run import Run
from codeagent.core.text import paragraphs
from codeagent.typed.context import STRICT_FORMAT
from codeagent_guest.wire.types import UNUSABLE

T = TypeVar("T")

MOST_LOOKS, MOST_LOOKS_IN_EARLIER_FORMATS = 20, 8
MOST_DOUBTS = 3

CUT_OFF = ExecutionError(
    ErrorCode.LLM_REPLY_CUT_OFF,
    "ReplyCutOff",
    "The reply was cut off at the token limit. Write shorter code, and no prose.",
)
INPUT_REPLACED = ExecutionError(ErrorCode.LLM_BAD_REPLY, "Suspicious", "The code replaced the user's data.")
NO_RESULT = ExecutionError(
    ErrorCode.AGENT_MAX_ITERATIONS, "NoResult", "The code assigned nothing to `result`. End it with `result = ...`."
)


@dataclass(frozen=True, slots=True)
class _Answer(Generic[T]):
    """Code that ran and passed every check that can refuse it."""

    reply: Reply
    code: str
    execution: Execution
    value: Any
    program: Program[T]


class Task(Generic[T]):
    def __init__(
        self,
        settings: CodeSettings,
        checks: Sequence[AnswerCheck],
        run: Run,
        workspace: Workspace,
        question: str,
        opening: list[Message],
        functions: Functions,
    ) -> None:
        self.functions = functions
        self.settings = settings
        self.checks = checks
        self.run = run
        self.workspace = workspace
        self.question = question
        self.opening = opening
        self.language = language_of(run)
        self.language.refuse({"Drawing a chart": not settings.output and asks_for_a_chart(question)})
        self.prefix = "\n".join(filter(None, [settings.setup, settings.code_prefix]))
        self.feedback = Feedback(opening[-1].text, settings, run, workspace.numbers, Room.of(run))
        self.attempts: list[Attempt] = []
        self._looks: list[Attempt] = []  # Those of the present try.
        self._first_of_try = 0
        self._told_of: set[str] = set()  # The suspicions that have gone back to the model.
        self._doubts_left = MOST_DOUBTS
        self._suspicions: tuple[Suspicion, ...] = ()  # Those of the latest reply's code.
        self._follows_earlier_format = run.session.began_before(ANALYSIS_FORMAT)
        self._started = time.monotonic()
        workspace.numbers.asked(f"{settings.prompt}\n{run.written_prompt}\n{self.prefix}\n{opening[-1].text}")
        workspace.numbers.described(opening[0].text, row_counts(run.symbols))

    def solve(self) -> Flow[CodeResult[T]]:
        """Try, start over `fix_retries` times, and then do all that again on the fallback model."""
        yield from self.run_prefix()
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
                    return self.for_report(result)
        self.workspace.rewind(baseline.count)
        last = self.attempts[-1] = replace(self.attempts[-1], status=CodeStatus.FAILURE)
        raise CodeFailed(self.for_report(CodeResult(CodeStatus.FAILURE, last.code, tuple(self.attempts), last.stdout)))

    def for_report(self, result: CodeResult[T]) -> CodeResult[T]:
        run, duration = self.run, time.monotonic() - self._started
        spend: dict[str, Any] = {"model": run.log.answered_by, "usage": run.budget.usage, "duration": duration}
        is_open = not self.settings.private
        return replace(result, question=self.question, language=self.language.name, is_open=is_open, **spend)

    def _try(self, role: str, messages: list[Message]) -> Flow[CodeResult[T] | None]:
        """One conversation: looks at the data and up to `fix_iterations` fixes. A doubt uses up no fix."""
        self._looks, self._first_of_try = [], len(self.attempts)
        fixes_left, may_excuse_a_loss = self.settings.fix_iterations, True
        doubted: _Answer[T] | None = None
        searches_left = MOST_SEARCHES
        while True:
            try:
                reply = yield from CallModel(ModelRequest(tuple(messages), temperature=self.run.temperature), role)
            except LimitExceeded:
                if not doubted:
                    raise
                return self._succeeded(doubted, "")
            if searches_left and (found := self.functions.searched_by(reply.text)):
                searches_left -= 1
                messages += [reply.message, Message.user(found)]
                continue
            outcome = yield from self._act_on(reply, doubted)
            if isinstance(outcome, CodeResult):
                return outcome
            doubted = outcome if isinstance(outcome, _Answer) else None
            self._told_of.update(each.message for each in self._suspicions)
            if isinstance(outcome, _Answer):
                self._doubts_left -= 1
                yield Emit(Retry("\n".join(map(str, self._suspicions))))
                response = Message.user(self.feedback.on_doubt(self._suspicions, self.workspace.discarded_calls))
            elif isinstance(outcome, Execution):
                yield from self.workspace.checkpoint()
                show = partial(figure_parts, outcome.artifacts, messages, self.run.models.values())
                figures = (yield from Compute(show)) if self.settings.show_figures else []
                response = Message.user(self.feedback.on_look(outcome, is_last=self._has_no_more_looks), *figures)
            elif (is_excused := may_excuse_a_loss and self._is_no_fault(outcome)) or fixes_left:
                fixes_left, may_excuse_a_loss = fixes_left - (not is_excused), not is_excused
                yield Emit(Retry(f"{outcome.type}: {outcome.message}"))
                discarded = self.workspace.discarded_calls
                response = Message.user(self.feedback.on_failure(self.attempts[-1], self._suspicions, discarded))
            else:
                return None
            messages += [reply.message if reply.text.strip() else Message.assistant("(no reply)"), response]

    @property
    def _has_no_more_looks(self) -> bool:
        """Two calls are kept for the answer and a fix."""
        return len(self._looks) == MOST_LOOKS or self.run.budget.calls_left("model_calls") <= 2

    def _is_no_fault(self, error: ExecutionError) -> bool:
        """A doubted look uses up no fix. Nor does code that did not run for lost state, though it did in format 1."""
        return error is INPUT_REPLACED or (error.type == STATE_LOST and self.run.session.journal_format != 1)

    def _act_on(
        self, reply: Reply, doubted: _Answer[T] | None
    ) -> Flow[CodeResult[T] | _Answer[T] | Execution | ExecutionError]:
        """The result, an answer that a check doubts, a look at the data, or a failure."""
        self._suspicions = ()
        if reply.finish == "length":
            return self._failed(reply, "", CUT_OFF)
        require_whole(reply)
        code = self._code_in(reply)
        if doubted and code in (None, doubted.code):  # The model stands by it.
            return self._succeeded(doubted, reply.text)
        if code is None:
            return self._without_code(reply)
        if error := self.language.syntax_error(code):
            return self._failed(reply, code, error)
        self.workspace.numbers.written(self.language.outline(code, ()))
        if not self.settings.auto_evaluate:
            return self._compiled(reply, code)
        yield from self._require_approval(code)
        yield from self.run_prefix()  # Again, if a rollback lost it.
        preview = self._may_look
        execution = yield from self.workspace.try_code(self.run, code, preview=preview, checks=self.settings.checks)
        self._suspicions = execution.suspicions
        self._looks = [look for look in self._looks if any(cell.code is look.code for cell in self.workspace.cells)]
        if execution.error:
            if execution.error.type == UNUSABLE and self.language is not PYTHON:
                raise ConfigurationError(execution.error.message)
            self._raise_if_declined(execution.error, reply)
            return self._failed(reply, code, execution.error, execution.stdout)
        if self._may_look and not execution.assigned and not self._is_the_chart_asked_for(execution):
            if any(each.kind == "made_up_data" and each.message not in self._told_of for each in self._suspicions):
                return self._failed(reply, code, INPUT_REPLACED, execution.stdout)
            return self._looked(reply, code, execution)
        try:
            read = partial(answer_of, execution, self.settings.output, self.language)
            value = yield from read_in_context(self.settings.output, read, self.run, is_slow=True)
            # A journal of format 1 ends at the first clean run.
            if not self.settings.output and self.run.session.journal_format != 1:
                earlier = (artifact for cell in self.workspace.cells for artifact in cell.artifacts)
                require_an_answer(self.question, code, value, [*earlier, *execution.artifacts])
            program = self._program(code, reads_result=execution.assigned)
            is_printed = not self.settings.output and isinstance(value, Opaque | None)
            self._require_computed_figures(execution.stdout if is_printed else value, program, code, execution)
            for check in self.checks:
                yield from check(program, value, self.run)
        except ParseError as refusal:
            return self._failed(reply, code, wrong_result(refusal), execution.stdout)
        answer = _Answer(reply, code, execution, value, program)
        if not self._doubts_left or all(each.message in self._told_of for each in execution.suspicions):
            return self._succeeded(answer)
        doubt = ExecutionError(ErrorCode.VALIDATION_ERROR, "Suspicious", "\n".join(map(str, execution.suspicions)))
        self._failed(reply, code, doubt, execution.stdout)
        return answer

    def _require_computed_figures(self, answer: Any, program: Program[T], code: str, execution: Execution) -> None:
        run = self.run
        if self.settings.explores and run.symbols and not run.session.began_before(STRICT_FORMAT):
            earlier = (turn.asked for turn in run.history.turns)
            asked = paragraphs(self.settings.prompt, run.written_prompt, self.prefix, *earlier, self.opening[-1].text)
            drawing = code if execution.artifacts else ""
            require_computed_figures(program, answer, drawing, asked, private=self.settings.private)

    @property
    def _may_look(self) -> bool:
        return self.settings.output is not None if self._follows_earlier_format else self.settings.may_look

    def _is_the_chart_asked_for(self, execution: Execution) -> bool:
        """Code that only draws is no look if the model will not see the drawing."""
        only_draws = execution.artifacts and not execution.stdout.strip() and not self.settings.show_figures
        return bool(only_draws) and not self.settings.output and asks_for_a_chart(self.question)

    def _raise_if_declined(self, error: ExecutionError, reply: Reply) -> None:
        """A calling agent and a conversation's history pass the words on, and the code may have put data in them."""
        is_private = self.settings.private and error.message not in reply.text
        if error.type == "NoAnswer":
            raise NoAnswer(error.message or "it gave no reason.", is_private=is_private)
        if error.type == "NeedsClarification":
            raise NeedsClarification("What exactly do you mean?" if is_private or not error.message else error.message)

    def _without_code(self, reply: Reply) -> CodeResult[T] | ExecutionError:
        prose = self.language.find_prose(reply.text) if may_reply_in_prose(self.settings, self.run) else ""
        made_up = [figure for figure in figures_in(prose) if not self.workspace.numbers.was_given(figure)]
        if self.run.session.began_before(STRICT_FORMAT):
            made_up = [figure for figure in made_up if figure not in WELL_KNOWN]
        if not prose or made_up:
            fault = f"The reply states {listed(made_up)}, which no code gave." if prose else "The reply held no code."
            advice = f"{fault} Write {'the code' if prose else 'it'} in a ```{self.language.name} block."
            return self._failed(reply, "", ExecutionError(ErrorCode.LLM_BAD_REPLY, "NoCode", advice))
        self.attempts.append(Attempt(CodeStatus.SUCCESS, reply.text))
        return self._result(self._program(reads_result=False), _value=prose)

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

    def run_prefix(self) -> Flow[None]:
        prefix = self.prefix
        if not prefix or not self.settings.auto_evaluate or any(cell.code == prefix for cell in self.workspace.cells):
            return
        shown = self.settings.code_prefix or ""  # The code that loads the data is of no interest to the user.
        error = (yield from self.workspace.try_code(self.run, prefix, preview=True, variable=None, shown=shown)).error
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
        most = MOST_LOOKS_IN_EARLIER_FORMATS if self._follows_earlier_format else MOST_LOOKS
        if any(look.code == code for look in self._looks) or len(self._looks) == most:
            return self._failed(reply, code, NO_RESULT, execution.stdout)
        try:  # Its charts go to the user too.
            self._require_computed_figures(None, self._program(code, reads_result=False), code, execution)
        except ParseError as refusal:
            return self._failed(reply, code, wrong_result(refusal), execution.stdout)
        self.workspace.keep()
        self._looks.append(Attempt(CodeStatus.CODING, reply.text, code, execution.stdout))
        self.attempts.append(self._looks[-1])
        return execution

    def _compiled(self, reply: Reply, code: str) -> CodeResult[T]:
        self.attempts.append(Attempt(CodeStatus.CODING, reply.text, code))
        program = self._program(*filter(None, [self.prefix]), code, reads_result=True)
        said: dict[str, Any] = {"written": self._written(reply), "explanation": self._explanation()}
        return CodeResult(CodeStatus.CODING, program.code, tuple(self.attempts), _program=program, **said)

    def _succeeded(self, answer: _Answer[T], defence: str | None = None) -> CodeResult[T]:
        """`defence` is the model's reply to a doubt about this answer."""
        self.workspace.keep()
        if defence is not None:
            self.attempts.pop()
        reply = paragraphs(answer.reply.text, defence if defence != answer.reply.text else "")
        self.attempts.append(Attempt(CodeStatus.SUCCESS, reply, answer.code, answer.execution.stdout))
        return self._result(
            answer.program,
            written=self._written(answer.reply),
            explanation=self._explanation(),
            warnings=self._warnings(answer.program),
            _stdout_alone=answer.execution.stdout_alone,
            _value=answer.value,
        )

    def _result(self, program: Program[T], **more: Any) -> CodeResult[T]:
        cells = self.workspace.new_cells
        artifacts = tuple({artifact.name: artifact for cell in cells for artifact in cell.artifacts}.values())
        stdout = "".join(cell.stdout for cell in cells)
        return CodeResult(
            CodeStatus.SUCCESS, program.code, tuple(self.attempts), stdout, artifacts, _program=program, **more
        )

    def _explanation(self) -> str:
        """A bare fix leaves standing what the model said of the answer that it mends."""
        *earlier, last = self.attempts[self._first_of_try :]
        replies = [*(each.reply for each in earlier if each.code and not self._was_a_look(each)), last.reply]
        return next(filter(None, map(self.language.find_prose, reversed(replies))), "")

    def _was_a_look(self, attempt: Attempt) -> bool:
        """Code that failed is known only by how it is written."""
        if not self._may_look or self.run.session.began_before(STRICT_FORMAT):
            return False
        if attempt.error in (None, NO_RESULT, INPUT_REPLACED):
            return True
        code, language = attempt.code, self.language
        return bool(language.looking.search(code)) and "result" not in language.names_defined(code)

    def _warnings(self, program: Program[T]) -> tuple[str, ...]:
        """Those of the last piece of code, and those of earlier pieces in the lines that the answer rests on."""
        *earlier, last = self.workspace.cells
        found, lines_before = [], 0
        if any(cell.suspicions for cell in earlier):
            behind = lines_behind_answer(program.code, program.inputs, reads_result=program.reads_result)
            for cell in earlier:
                found += [each for each in cell.suspicions if not each.line or lines_before + each.line in behind]
                lines_before += cell.code.count("\n") + 2
        return tuple(dict.fromkeys(each.message for each in (*found, *last.suspicions)))

    def _written(self, last: Reply) -> str:
        """Taken from the replies, since what a code_interceptor added is not for the model."""
        replies = (*(look.reply for look in self._looks), last.text)
        return "\n".join(self.language.find_code(reply) or "" for reply in replies)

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
            language=self.language.name,
        )
