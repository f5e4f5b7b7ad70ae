"""Questions to a CodeAgent that build on each other: the variables and the history stay."""

from __future__ import annotations

import secrets
import threading
from collections.abc import AsyncGenerator, Generator
from dataclasses import replace
from typing import Generic, Self, TypeVar, Unpack

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.attempts import fenced
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.settings import CodeRequest
from codeagent.agents.code.workspace import Workspace
from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import RunOptions
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError
from codeagent.core.events import Event
from codeagent.core.history import BYTES_PER_TOKEN, SHARE, History, Turn, room_for_history
from codeagent.core.interpreter import take_step
from codeagent.core.messages import Message
from codeagent.core.response import Response
from codeagent.core.run import Run, Sandboxes
from codeagent.core.summaries import announce_cuts, condensed
from codeagent.core.text import clip

T = TypeVar("T")

Question = TextInput | CodeRequest

MOST_HISTORY, MOST_OF_A_TEXT, MOST_OF_NAMES = 16_000, 3000, 1500  # Characters.


class Conversation(Generic[T]):
    """Get one from `CodeAgent.conversation`. It takes one question at a time, and each is a run with its own limits."""

    def __init__(self, agent: BaseAgent[Question, CodeResult[T]], **options: Unpack[RunOptions]) -> None:
        self.agent = agent
        self.history = History()
        self._options = options
        self._workspace = Workspace(secrets.randbits(32))
        self._sandboxes = Sandboxes(kept=True)
        self._busy = threading.Lock()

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
        self._sandboxes.kept = False
        self._sandboxes.close_all()
        if iterators := self._sandboxes.iterators:
            iterators.wait_unless_on_a_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
        if iterators := self._sandboxes.iterators:
            await iterators.wait_async()

    def _start(
        self, question: Question, options: RunOptions, *, streaming: bool = False
    ) -> tuple[Steps[Response[CodeResult[T]]], CancelSignal]:
        if "symbols" in options:
            raise ConfigurationError("A conversation's symbols are fixed. Give them to agent.conversation().")
        if (options := self._options | options).get("thread") is not None:
            raise ConfigurationError("A conversation keeps its own history, so it takes no thread=.")
        run = self.agent.new_run(options, streaming=streaming)
        return self.agent.response_to(self._answer(question, run), run), run.session.cancel

    def _answer(self, question: Question, run: Run) -> Steps[CodeResult[T]]:
        """A question that ends without an answer leaves no variables, and a turn only if it had side effects."""
        if not self._sandboxes.kept:
            raise ConfigurationError("This conversation is closed. Start another with agent.conversation().")
        if not self._busy.acquire(blocking=False):
            raise ConfigurationError(
                "This conversation is still on another question. Wait for it, or close its stream."
            )
        kept = self._workspace.mark()
        try:
            yield from self._make_room(run)
            run = run.child(history=self.history, state=self._workspace, sandboxes=self._sandboxes)
            yield from announce_cuts(run)
            result = yield from self.agent.stored_steps(question, run)
        except BaseException:
            if run.session.effects():
                self._remember(
                    self._turn(question, run).answered("(This question got no answer, and left no variables.)")
                )
            raise
        else:
            turn = self._turn(question, run)
            code = Message.assistant(fenced(clip(result.written, MOST_OF_A_TEXT), result.language))
            self._remember(result.as_turn(replace(turn, messages=(*turn.messages, code))))
            kept = self._workspace.mark()
            return result
        finally:
            self._workspace.settle(kept.count)
            self._busy.release()

    def _turn(self, question: Question, run: Run) -> Turn:
        asked = Message.user(self.agent.own_words(question) or "")
        return Turn((asked,), effects=run.session.effects(), private=self.agent.private)

    def _remember(self, turn: Turn) -> None:
        self._workspace.numbers.shown(turn.answer)
        self.history = replace(self.history, turns=(*self.history.turns, turn))

    def _make_room(self, run: Run) -> Steps[None]:
        room = min(MOST_HISTORY // BYTES_PER_TOKEN, room_for_history(run.models.values()))
        if self.history.tokens <= room - room // SHARE:
            return
        # Half goes at once, so that a provider's cache of the prompt serves many questions in between.
        shorter = self.history.within(room // 2)
        summary = yield from condensed(shorter.summary, room, run, take_step)
        note = f"Earlier code defined: {clip(', '.join(sorted(self._workspace.names)), MOST_OF_NAMES)}"
        self.history = replace(shorter, summary=summary, room=room, note=note if summary.through else "")
