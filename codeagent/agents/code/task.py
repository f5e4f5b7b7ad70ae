"""One run of a CodeAgent: ask for code, run it, and send back what happened until there is an answer."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from codeagent.agents.code.blocks import find_code
from codeagent.agents.code.feedback import Feedback
from codeagent.agents.code.program import Program, answer_of, wrong_result
from codeagent.agents.code.prompt import with_text
from codeagent.agents.code.request import CodeSettings
from codeagent.agents.code.result import Attempt, CodeFailed, CodeResult, CodeStatus
from codeagent.agents.code.syntax import syntax_error, with_missing_names
from codeagent.agents.code.workspace import Workspace
from codeagent.agents.dialogue import require_whole
from codeagent.core.effects import AskApproval, CallModel, Compute, Emit, Flow
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, NoAnswer, ParseError
from codeagent.core.events import Retry
from codeagent.core.execution import Execution, ExecutionError
from codeagent.core.messages import Message
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.run import Run
from codeagent.typed.output import OutputType

if TYPE_CHECKING:
    from codeagent.agents.code.agent import CodeAgent

T = TypeVar("T")

MOST_LOOKS = 8

CUT_OFF = ExecutionError(
    ErrorCode.LLM_REPLY_CUT_OFF,
    "ReplyCutOff",
    "The reply was cut off at the token limit. Write shorter code, and no prose.",
)
NO_CODE = ExecutionError(ErrorCode.LLM_BAD_REPLY, "NoCode", "The reply held no code. Write it in a ```python block.")
NO_RESULT = ExecutionError(
    ErrorCode.AGENT_MAX_ITERATIONS, "NoResult", "The code assigned nothing to `result`. End it with `result = ...`."
)


class Task(Generic[T]):
    def __init__(
        self,
        agent: CodeAgent[T],
        run: Run,
        settings: CodeSettings,
        question: str,
        opening: list[Message],
        workspace: Workspace,
    ) -> None:
        self.agent = agent
        self.run = run
        self.settings = settings
        self.workspace = workspace
        self.question = question
        self.opening = opening
        self.feedback = Feedback(opening[-1].text, agent.output, run, agent.private)
        self.attempts: list[Attempt] = []
        self._looks: list[str] = []
        self._started = time.monotonic()
        workspace.numbers.asked(f"{agent.prompt}\n{settings.code_prefix}\n{opening[-1].text}")
        workspace.numbers.described(opening[0].text)

    def solve(self) -> Flow[CodeResult[T]]:
        """Try, start over `fix_retries` times, and then do all that again on the fallback model."""
        yield from self._run_prefix()
        baseline = len(self.workspace.steps)
        for role in ("main", "fallback"):
            for _ in range(1 + self.settings.fix_retries if self._is_untried(role) else 0):
                if self.attempts:
                    yield Emit(Retry(f"Starting over with {self.run.models[role].id}."))
                    self.workspace.rewind(baseline)
                note = self.feedback.on_start(self.attempts, self.workspace.owed)
                if result := (yield from self._try(role, with_text(self.opening, "", note and f"\n\n{note}"))):
                    return self._for_report(result)
        self.workspace.rewind(baseline)
        last = self.attempts[-1] = replace(self.attempts[-1], status=CodeStatus.FAILURE)
        raise CodeFailed(self._for_report(CodeResult(CodeStatus.FAILURE, last.code, tuple(self.attempts), last.stdout)))

    def _for_report(self, result: CodeResult[T]) -> CodeResult[T]:
        run, duration = self.run, time.monotonic() - self._started
        return replace(result, question=self.question, model=run.answered_by, usage=run.budget.usage, duration=duration)

    def _try(self, role: str, messages: list[Message]) -> Flow[CodeResult[T] | None]:
        """One conversation: looks at the data and up to `fix_iterations` fixes."""
        self._looks = []
        fixes_left = self.settings.fix_iterations
        while True:
            reply = yield from CallModel(ModelRequest(tuple(messages), temperature=self.run.temperature), role)
            outcome = yield from self._act_on(reply)
            if isinstance(outcome, CodeResult):
                return outcome
            if isinstance(outcome, Execution):
                figures = yield from Compute(partial(self.agent.figures_to_show, outcome, self.run))
                response = Message.user(self.feedback.on_look(outcome), *figures)
            elif fixes_left:
                fixes_left -= 1
                yield Emit(Retry(f"{outcome.type}: {outcome.message}"))
                response = Message.user(self.feedback.on_failure(self.attempts[-1], self.workspace.owed))
            else:
                return None
            self.workspace.numbers.shown(response.text)
            messages += [reply.message if reply.text.strip() else Message.assistant("(no reply)"), response]

    def _act_on(self, reply: Reply) -> Flow[CodeResult[T] | Execution | ExecutionError]:
        """The answer, a look at the data, or a failure."""
        if reply.finish == "length":
            return self._failed(reply, "", CUT_OFF)
        require_whole(reply)
        code = self._code_in(reply)
        if code is None:
            return self._failed(reply, "", NO_CODE)
        if error := syntax_error(code):
            return self._failed(reply, code, error)
        self.workspace.numbers.written(code)
        if not self.settings.auto_evaluate:
            return self._compiled(reply, code)
        yield from self._require_approval(code)
        yield from self._run_prefix()  # Again, if a rollback lost it.
        execution = yield from self.workspace.try_code(self.run, code, preview=self.agent.output is not None)
        if execution.error and execution.error.type == "NoAnswer":
            raise NoAnswer(execution.error.message or "it gave no reason.")
        if execution.error:
            return self._failed(reply, code, execution.error, execution.stdout)
        if self.agent.output and not execution.assigned:
            return self._looked(reply, code, execution)
        try:
            value = yield from Compute(partial(answer_of, execution, self.agent.output))
            program = self._program(code, reads_result=execution.assigned)
            yield from self.agent.review(program, value, self.run)
        except ParseError as refusal:
            return self._failed(reply, code, wrong_result(refusal), execution.stdout)
        return self._succeeded(reply, code, execution, value, program)

    def _code_in(self, reply: Reply) -> str | None:
        code = find_code(reply.text)
        if code is None:
            return None
        code = with_missing_names(
            code, {*self.run.symbols, *self.workspace.defined_names()}, _records(self.agent.output)
        )
        rewritten: object = self.agent.code_interceptor(code) if self.agent.code_interceptor else code
        if not isinstance(rewritten, str):
            raise ConfigurationError(f"code_interceptor must return the code, and gave a {type(rewritten).__name__}.")
        return rewritten

    def _require_approval(self, code: str) -> Flow[None]:
        if self.agent.approve and not (yield from AskApproval(code=code)):
            raise AgentError("The code was not approved, so it did not run.", code=ErrorCode.APPROVAL_DENIED)

    def _run_prefix(self) -> Flow[None]:
        prefix = self.settings.code_prefix
        if not prefix or not self.settings.auto_evaluate or any(step.code == prefix for step in self.workspace.steps):
            return
        if error := (yield from self.workspace.try_code(self.run, prefix, preview=True, variable=None)).error:
            raise ConfigurationError(
                f"code_prefix failed, and the model cannot fix it:\n{error.traceback or error.message}"
            )
        self.workspace.keep()

    def _is_untried(self, role: str) -> bool:
        models = self.run.models
        return role == "main" or models.get(role, models["main"]) is not models["main"]

    def _failed(self, reply: Reply, code: str, error: ExecutionError, stdout: str = "") -> ExecutionError:
        self.attempts.append(Attempt(CodeStatus.CORRECTING, reply.text, code, stdout, error))
        return error

    def _looked(self, reply: Reply, code: str, execution: Execution) -> Execution | ExecutionError:
        if code in self._looks or len(self._looks) == MOST_LOOKS:
            return self._failed(reply, code, NO_RESULT, execution.stdout)
        self._looks.append(code)
        self.workspace.keep()
        self.attempts.append(Attempt(CodeStatus.CODING, reply.text, code, execution.stdout))
        return execution

    def _compiled(self, reply: Reply, code: str) -> CodeResult[T]:
        self.attempts.append(Attempt(CodeStatus.CODING, reply.text, code))
        program = self._program(*filter(None, [self.settings.code_prefix]), code, reads_result=True)
        return CodeResult(CodeStatus.CODING, program.code, tuple(self.attempts), _program=program)

    def _succeeded(
        self, reply: Reply, code: str, execution: Execution, value: Any, program: Program[T]
    ) -> CodeResult[T]:
        self.workspace.keep()
        self.attempts.append(Attempt(CodeStatus.SUCCESS, reply.text, code, execution.stdout))
        steps = self.workspace.steps  # Those of earlier tasks have no output left.
        artifacts = {artifact.name: artifact for step in steps for artifact in step.artifacts}
        stdout = "".join(step.stdout for step in steps)
        return CodeResult(
            CodeStatus.SUCCESS,
            program.code,
            tuple(self.attempts),
            stdout,
            tuple(artifacts.values()),
            _value=value,
            _program=program,
        )

    def _program(self, *code: str, reads_result: bool) -> Program[T]:
        return Program.written_for(
            self.run.symbols,
            self.workspace.script(*code),
            output=self.agent.output,
            runtime=self.agent.runtime,
            seed=self.workspace.seed,
            reads_result=reads_result,
            question=self.question,
            copied=frozenset(self.workspace.numbers.copied),
        )


def _records(output: OutputType[Any] | None) -> list[str]:
    schemas = {output.name: output.json_schema, **output.json_schema.get("$defs", {})} if output else {}
    return [name for name, schema in schemas.items() if isinstance(schema, dict) and "properties" in schema]
