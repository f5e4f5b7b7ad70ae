"""Questions to a CodeAgent that build on each other: the variables and the history stay."""

from __future__ import annotations

import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, Unpack

from codeagent.agents.base import BaseAgent
from codeagent.agents.code.attempts import fenced
from codeagent.agents.code.language import LANGUAGES, language_of
from codeagent.agents.code.program import Program, data_among
from codeagent.agents.code.report import entries_html
from codeagent.agents.code.report.entries import Entry, entry_of, entry_of_error
from codeagent.agents.code.result import CodeResult
from codeagent.agents.code.saved_chat import Exchange, SavedChat, changed_data, changed_queries, data_hashes
from codeagent.agents.code.script import to_text
from codeagent.agents.code.settings import CodeRequest
from codeagent.agents.code.workspace import Workspace
from codeagent.agents.dialogue import TextInput
from codeagent.agents.options import RunOptions
from codeagent.core import async_driver, sync_driver
from codeagent.core.actions import Steps
from codeagent.core.cancel import CancelSignal
from codeagent.core.effects import Compute, Delegate, Flow, Within
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, InputError, ModelError, NeedsClarification
from codeagent.core.events import Event
from codeagent.core.history import BYTES_PER_TOKEN, SHARE, History, SideEffect, Summary, Turn, room_for_history
from codeagent.core.interpreter import take_step
from codeagent.core.messages import Message
from codeagent.core.response import Response
from codeagent.core.run import Run, Sandboxes, Step
from codeagent.core.summaries import announce_cuts, condensed
from codeagent.core.text import clip, paragraphs
from codeagent.data import Origin
from codeagent.data.saving import write_file
from codeagent.tools.calls import with_toolsets_loaded

T = TypeVar("T")
R = TypeVar("R")

Question = TextInput | CodeRequest

MOST_HISTORY, MOST_OF_A_TEXT, MOST_OF_NAMES = 16_000, 3000, 1500  # Characters.


class Conversation(Generic[T]):
    """Get one from `CodeAgent.conversation`. It takes one question at a time, and each is a run with its own limits."""

    def __init__(self, agent: BaseAgent[Question, CodeResult[T]], **options: Unpack[RunOptions]) -> None:
        self.agent = agent
        self.history = History()
        self.latest: CodeResult[T] | None = None  # The last answer that code gave. A saved file does not hold it.
        self._options = options
        self._workspace = Workspace(secrets.randbits(32))
        self._sandboxes = Sandboxes(kept=True)
        self._busy = threading.Lock()
        self._exchanges: list[Exchange] = []
        self._program: Program[T] | None = None
        self._data_hashes: dict[str, str] | None = None
        self._files: dict[Path, tuple[int, int] | None] = {}  # Its own session files, as it left them.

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

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Each question and what came of it, as a report shows it."""
        return tuple(each.entry for each in self._exchanges)

    @property
    def program(self) -> Program[T]:
        """The code of the questions so far, which gives the latest answer that code gave."""
        if self._program is None:
            raise InputError("No question has been answered by code yet, so there is no script.")
        return self._program

    def save(self, path: str | Path) -> Path:
        """Write a file to `resume` from. It must be new, or one that this conversation was saved in or resumed from."""
        return sync_driver.finish(*self._apart(lambda run: self._save(Path(path).expanduser(), run)))

    async def save_async(self, path: str | Path) -> Path:
        return await async_driver.finish(*self._apart(lambda run: self._save(Path(path).expanduser(), run)))

    def resume(self, path: str | Path, *, accept_changes: bool = False) -> list[str]:
        """Take over a saved conversation, and run its code again. Gives what has changed since, in words.

        If the code does not give the same variables, that is an error. With `accept_changes`, it goes on without them.
        """
        return sync_driver.finish(*self._apart(lambda run: self._resume(Path(path).expanduser(), accept_changes, run)))

    async def resume_async(self, path: str | Path, *, accept_changes: bool = False) -> list[str]:
        work = self._apart(lambda run: self._resume(Path(path).expanduser(), accept_changes, run))
        return await async_driver.finish(*work)

    def save_report(self, path: str | Path) -> Path:
        """Write every question and answer as one HTML page, to a new file."""
        language = getattr(getattr(self.agent, "runtime", None), "language", "python")
        return write_file(path, entries_html(self._asked, standalone=True, language=language).encode())

    def save_notebook(self, path: str | Path) -> Path:
        """Write the questions, their code and their answers as a new Jupyter notebook."""
        from codeagent.agents.code.notebook import notebook_text

        LANGUAGES[self.program.language].refuse({"A notebook": True})
        pieces, folder = [cell.code for cell in self._workspace.cells], Path(path).expanduser().parent
        return write_file(path, notebook_text(self._exchanges, pieces, self.program, folder).encode())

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
        """A question that ends without an answer leaves no variables.

        It leaves a turn only if the model asked back, or there were side effects.
        """
        with self._alone():
            kept = self._workspace.mark()
            try:
                yield from self._make_room(run)
                run = run.child(history=self.history, state=self._workspace, sandboxes=self._sandboxes)
                yield from announce_cuts(run)
                result = yield from self.agent.stored_steps(question, run)
            except BaseException as error:
                self._note_failure(self._turn(question, run), error, kept.count)
                raise
            else:
                self._note_answer(self._turn(question, run), result)
                kept = self._workspace.mark()
                return result
            finally:
                self._workspace.settle(kept.count)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._sandboxes.kept:
            raise ConfigurationError("This conversation is closed. Start another with agent.conversation().")
        if not self._busy.acquire(blocking=False):
            raise ConfigurationError(
                "This conversation is still on another question. Wait for it, or close its stream."
            )
        try:
            yield
        finally:
            self._busy.release()

    def _note_answer(self, turn: Turn, result: CodeResult[T]) -> None:
        cells, end = self._workspace.new_cells, len(self._workspace.cells)
        if result.written:
            code = fenced(clip(result.written, MOST_OF_A_TEXT), result.language)
            reply = Message.assistant(paragraphs(clip(result.explanation, MOST_OF_A_TEXT), code))
            self._remember(result.as_turn(replace(turn, messages=(*turn.messages, reply))))
            self._program, self.latest = replace(result.program, question=self._whole_question(turn.asked)), result
        else:
            self._remember(turn.answered(clip(str(result.answer), MOST_OF_A_TEXT)))
        own_code = "\n\n".join(cell.code for cell in cells) or result.written
        entry = replace(entry_of(result), question=turn.asked, code=result.written and own_code)
        self._exchanges.append(Exchange(entry, end - len(cells), end if result.written else end - len(cells)))

    def _note_failure(self, turn: Turn, error: BaseException, cell_count: int) -> None:
        if isinstance(error, NeedsClarification):
            self._remember(turn.answered(error.question))
        elif turn.effects:
            self._remember(turn.answered("(This question got no answer, and left no variables.)"))
        if isinstance(error, AgentError) and not isinstance(error, ModelError):
            self._exchanges.append(
                Exchange(replace(entry_of_error(error), question=turn.asked), cell_count, cell_count)
            )

    def _whole_question(self, latest: str) -> str:
        """A reply such as "2025" means little without the question that the model asked back about."""
        for entry in reversed(self.entries):
            if not entry.asked_back:
                break
            latest = f"{entry.question} ({entry.asked_back}) {latest}"
        return latest

    @property
    def _asked(self) -> tuple[Entry, ...]:
        if not self._exchanges:
            raise InputError("No question has been asked yet, so there is nothing to report.")
        return self.entries

    def _apart(self, flow: Callable[[Run], Flow[R]]) -> tuple[Steps[R], CancelSignal]:
        """Work in the sandbox that is no question, and needs no model."""
        run = self.agent.new_run(self._options).child(sandboxes=self._sandboxes)

        def whole() -> Flow[R]:
            complete = self.agent.complete_run((yield from with_toolsets_loaded(run)))
            if self._data_hashes is None:
                self._data_hashes = yield from Compute(lambda: data_hashes(complete.symbols))
            return (yield from Within(complete, flow(complete)))

        def steps() -> Steps[R]:
            with self._alone():
                result: R = yield from take_step(Step("", Delegate(run, whole()), run))
                return result

        return steps(), run.session.cancel

    def _save(self, path: Path, run: Run) -> Flow[Path]:
        if (is_own := path.resolve() in self._files) and _stamp(path) not in (self._files[path.resolve()], None):
            raise InputError(
                f"Something else has written to {path} since, so it is left as it is. Choose another name."
            )
        yield from self._workspace.verify(run)
        self._tell_of([], run)
        origins: dict[str, Origin] = getattr(getattr(self.agent, "inputs", None), "origins", {})
        saved = SavedChat(
            private=self.agent.private,
            origins={name: origin.to_dict() for name, origin in origins.items()},
            data=self._data_hashes or {},
            history=self.history,
            exchanges=tuple(self._exchanges),
            script=to_text(self._program) if self._program else "",
        ).holding(self._workspace)
        yield from Compute(lambda: write_file(path, saved.to_bytes(), overwrite=is_own))
        self._files[path.resolve()] = _stamp(path)
        return path

    def _resume(self, path: Path, accept_changes: bool, run: Run) -> Flow[list[str]]:
        if self._exchanges or self._workspace.cells:
            raise ConfigurationError("Only a new conversation can resume a saved one. Start one with conversation().")
        stamp, saved = _stamp(path), (yield from Compute(lambda: SavedChat.read(path)))
        if saved.private and not self.agent.private:
            raise ConfigurationError(f"{path} is a private chat. Resume it with an agent that has private=True.")
        workspace, changes = saved.workspace(), changed_data(saved.data, self._data_hashes or {})
        program = self._program_from(saved, run)
        if (loss := (yield from workspace.verify(run))) and not accept_changes:
            self._sandboxes.close_all()
            said = "\n".join([f"The variables of {path} cannot be made again.", *changes, loss])
            raise InputError(said, code=ErrorCode.RUN_DIVERGED)
        changes += yield from changed_queries(workspace, run)
        self._workspace, self._exchanges, self._program = workspace, list(saved.exchanges), program
        self.history = _without_values(saved.history) if self.agent.private and not saved.private else saved.history
        self._files[path.resolve()] = stamp
        self._tell_of(changes, run)
        return [*changes, *filter(None, [loss])]

    def _program_from(self, saved: SavedChat, run: Run) -> Program[T] | None:
        if not saved.script:
            return None
        program: Program[T] = Program.from_script(saved.script, runtime=getattr(self.agent, "runtime", None))
        if program.language != language_of(run).name:
            raise InputError(f"This chat was held in {program.language}. Resume it in that language.")
        inputs = getattr(self.agent, "inputs", None)
        now: dict[str, Any] = {"origins": inputs.origins, "columns": inputs.columns} if inputs else {}
        return replace(program, data=data_among(run.symbols), **now)

    def _tell_of(self, changes: list[str], run: Run) -> None:
        """The model has to know of changed data, and of the side effects of code that is gone."""
        undone = (each for each in self._workspace.discarded_calls if run.has_side_effects(each.call.name))
        effects = tuple(SideEffect(each.call.name, each.call.with_outcome(each.outcome)) for each in undone)
        self._workspace.settle(len(self._workspace.cells))
        if changes or effects:
            news = Message.user(" ".join(["(This conversation was taken up again later.", *changes]) + ")")
            self._remember(Turn((news,), effects=effects, private=self.agent.private).answered("Understood."))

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


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None


def _without_values(history: History) -> History:
    """For a private agent. A summary quotes earlier answers."""
    summary = Summary(history.summary.through, history.summary.first)
    return replace(history, turns=tuple(turn.for_private_agent() for turn in history.turns), summary=summary)
