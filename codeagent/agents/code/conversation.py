"""Questions to a CodeAgent that build on each other: the variables and the history stay."""

from __future__ import annotations

import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from codeagent.agents.code.blocks import find_code
from codeagent.agents.code.prompt import with_text
from codeagent.agents.code.request import CodeRequest
from codeagent.agents.code.result import CodeResult, CodeStatus, fenced
from codeagent.agents.code.task import Task
from codeagent.agents.code.workspace import Workspace
from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import RunOptions
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import Flow
from codeagent.core.errors import ConfigurationError
from codeagent.core.events import Event
from codeagent.core.messages import Message, Text
from codeagent.core.response import Response
from codeagent.core.run import Run, SandboxSlot
from codeagent.core.text import clip

if TYPE_CHECKING:
    from codeagent.agents.code.agent import CodeAgent

T = TypeVar("T")

Question = TextInput | CodeRequest

MOST_HISTORY = 16_000  # Characters, as are the next three.
MOST_OF_A_TEXT, MOST_OF_AN_ANSWER, MOST_OF_NAMES = 3000, 1000, 1500
_IT_GAVE = "\nIt gave:\n"


def what_it_gave(result: CodeResult[Any], private: bool) -> str:
    """Follows a turn's code in the history, so that the next question can refer to the answer."""
    is_shown = result.status is CodeStatus.SUCCESS and not private
    return f"{_IT_GAVE}{clip(str(result.answer), MOST_OF_AN_ANSWER)}" if is_shown else ""


def thread_turn(task: Task[T]) -> Flow[CodeResult[T]]:
    """One question of a stored thread, which keeps the run's last exchange."""
    run = task.run
    for message in run.history:
        task.workspace.numbers.shown(message.text.partition(_IT_GAVE)[2])
    result = yield from task.solve()
    if outcome := what_it_gave(result, task.agent.private):
        *earlier, reply = run.last_exchange
        run.last_exchange = (*earlier, replace(reply, parts=(*reply.parts, Text(outcome))))
    return result


@dataclass(slots=True)
class Memory(SandboxSlot):
    """What lasts from one question to the next: the sandbox, the steps that made its state, and the history."""

    workspace: Workspace = field(default_factory=lambda: Workspace(secrets.randbits(32)))
    _history: list[Message] = field(default_factory=list)
    _is_trimmed: bool = False
    _busy: threading.Lock = field(default_factory=threading.Lock)

    def history(self) -> list[Message]:
        if not self._is_trimmed:
            return list(self._history)
        names = clip(", ".join(sorted(self.workspace.defined_names())), MOST_OF_NAMES)
        return [*with_text(self._history[:1], f"Earlier code defined: {names}\n\n", ""), *self._history[1:]]

    def turn(self, new_task: Callable[[Workspace], Task[T]]) -> Flow[CodeResult[T]]:
        """One question. However it ends without an answer, it leaves nothing behind."""
        if not self.kept:
            raise ConfigurationError("This conversation is closed. Start another with agent.conversation().")
        if not self._busy.acquire(blocking=False):
            raise ConfigurationError(
                "This conversation is still on another question. Wait for it, or close its stream."
            )
        step_count = len(self.workspace.steps)
        try:
            task = new_task(self.workspace)
            result = yield from task.solve()
            self._remember(task.question, result, task.agent.private)
            step_count = len(self.workspace.steps)
            return result
        finally:
            self.workspace.settle(step_count)
            self._busy.release()

    def _remember(self, question: str, result: CodeResult[Any], private: bool) -> None:
        kept = {step.code for step in self.workspace.steps}
        # From the replies: what a code_interceptor added is not for the model.
        pieces = [each.reply for each in result.attempts[:-1] if each.code in kept and not each.error]
        code = "\n".join(find_code(reply) or "" for reply in [*pieces, result.attempts[-1].reply])
        outcome = what_it_gave(result, private)
        self.workspace.numbers.shown(outcome)
        said = fenced(clip(code, MOST_OF_A_TEXT), "python") + outcome
        self._history += [Message.user(clip(question, MOST_OF_A_TEXT)), Message.assistant(said)]
        if self._size() > MOST_HISTORY:
            # Half goes at once, so that a provider's cache of the prompt serves many questions between trims.
            while self._size() > MOST_HISTORY // 2:
                del self._history[:2]
            self._is_trimmed = True

    def _size(self) -> int:
        return sum(len(message.text) for message in self._history)


class Conversation(Generic[T]):
    """Get one from `CodeAgent.conversation`. It takes one question at a time, and each is a run with its own limits."""

    def __init__(self, agent: CodeAgent[T], **options: Unpack[RunOptions]) -> None:
        self.agent = agent
        self._options = options
        self._memory = Memory(kept=True)

    def ask(self, question: Question, **options: Unpack[RunOptions]) -> CodeResult[T]:
        """The result; a failure is raised."""
        return self.run(question, **options).unwrap()

    async def ask_async(self, question: Question, **options: Unpack[RunOptions]) -> CodeResult[T]:
        return (await self.run_async(question, **options)).unwrap()

    def run(self, question: Question, **options: Unpack[RunOptions]) -> Response[CodeResult[T]]:
        return sync_driver.finish(*self._start(question, options))

    async def run_async(self, question: Question, **options: Unpack[RunOptions]) -> Response[CodeResult[T]]:
        return await async_driver.finish(*self._start(question, options))

    def stream(
        self, question: Question, **options: Unpack[RunOptions]
    ) -> Generator[Event, None, Response[CodeResult[T]]]:
        return sync_driver.stream(*self._start(question, options, streaming=True))

    def stream_async(self, question: Question, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        return async_driver.stream(*self._start(question, options, streaming=True))

    def close(self) -> None:
        self._memory.kept = False
        self._memory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _start(
        self, question: Question, options: RunOptions, *, streaming: bool = False
    ) -> tuple[Steps[Response[CodeResult[T]]], CancelSignal]:
        if "symbols" in options:
            raise ConfigurationError("A conversation's symbols are fixed. Give them to agent.conversation().")
        if (options := self._options | options).get("thread") is not None:
            raise ConfigurationError("A conversation keeps its own history, so it takes no thread=.")
        run = self.agent.new_run(options, streaming=streaming)
        return self._steps(question, run), run.session.cancel

    def _steps(self, question: Question, run: Run) -> Steps[Response[CodeResult[T]]]:
        run.sandbox, run.history = self._memory, self._memory.history()
        return (yield from self.agent.steps(question, run))
