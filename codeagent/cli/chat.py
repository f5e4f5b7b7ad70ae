"""`codeagent chat`: questions that build on each other."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from codeagent.cli import options as o
from codeagent.cli.console import exit_code, one_line, piped_text, stderr, stdout
from codeagent.core.errors import AgentError, ErrorCode, InputError, NeedsClarification

if TYPE_CHECKING:
    from codeagent.agents.code.conversation import Conversation
    from codeagent.core.events import Event
    from codeagent.sandbox import Runtime

_EXIT_WORDS = ("exit", "quit", "/exit", "/quit")
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.IGNORECASE)
_ASKING = re.compile(r"(class NeedsClarification.*\n)?raise NeedsClarification\(.*\)")
_MOST_REMEMBERED, _MOST_RECALLED = 1000, 5
_END_KEY = "Ctrl-Z Enter" if sys.platform == "win32" else "Ctrl-D"
_HELP = f"""\
/save NAME.json    keep this chat, now and after each question; --session NAME.json resumes it
/save NAME.html    a report of every question and answer
/save NAME.ipynb   a Jupyter notebook
/save NAME.py      a script that gives the latest answer, for codeagent rerun (or NAME.js, NAME.sql)
/exit              leave, as {_END_KEY} does"""


def chat(
    files: o.Files = None,
    *,
    model: o.ModelOptions,
    session: Annotated[
        Path | None, Option(metavar="FILE.json", help="Keep the chat in this file, and resume it if the file exists.")
    ] = None,
    accept_changes: Annotated[
        bool,
        Option(
            "--accept-changes", help="Resume even if the data has changed. Variables that would differ are dropped."
        ),
    ] = False,
    folder: o.Folder = o.DEFAULT_FOLDER,
    analysis: o.AnalystOptions,
    sandbox: o.SandboxOptions,
    reader: o.ReaderOptions,
) -> None:
    """Ask a series of questions about your data, each building on the last."""
    from codeagent.agents.code.saved_chat import SavedChat
    from codeagent.analysis.analyst import Analyst
    from codeagent.analysis.source import memory_of, open_source, open_with
    from codeagent.data import reload_inputs

    files, options = files or [], reader.chosen()
    if "-" in files:
        raise InputError("chat reads its questions from stdin, so the data cannot come from there. Name a file.")
    chosen, settings = model.chosen(), analysis.settings(model)
    runtime: Runtime | None = sandbox.chosen()
    saved = SavedChat.read(session) if session and session.expanduser().exists() else None
    if saved and (origins := saved.sources):
        read = partial(reload_inputs, origins, files, options, memory_mb=memory_of(runtime))
        source, runtime = open_with(read, files, runtime)
    else:
        source, runtime = open_source(files, options, runtime)
    if saved and saved.private:  # Leaving the option out must not send the values that were kept back so far.
        settings["private"] = True
    analyst = Analyst(source=source, model=chosen, runtime=runtime, **settings)
    stderr.note(*source.warnings)
    for name, about in source.inputs.about.items():
        if not about.part_of:
            stderr.print(f"{about.table or source.variable(name)}: {one_line(', '.join(about.files), 100)}", "dim")
    with analyst.conversation() as conversation:
        if session and saved:
            _resume(conversation, session, accept_changes)
        elif session:
            stderr.print(f"This is a new chat. It is kept in {conversation.save(session)}.", "dim")
        o.load_if_local(analyst.model)
        raise SystemExit(_Chat(conversation, folder, session).talk())


def _resume(conversation: Conversation[Any], session: Path, accept_changes: bool) -> None:
    try:
        with stderr.working("Running the earlier code again"):
            changes = conversation.resume(session, accept_changes=accept_changes)
    except InputError as error:
        if error.code is not ErrorCode.RUN_DIVERGED:
            raise
        advice = "Give the earlier data and options, or go on without those variables with --accept-changes."
        raise InputError(f"{error.message}\nThe session is unchanged. {advice}") from None
    entries = conversation.entries
    private = ", still in private mode" * conversation.agent.private
    stderr.print(f"Resumed {session} after {len(entries)} question{'s' * (len(entries) != 1)}{private}.", "dim")
    for entry in entries[-_MOST_RECALLED:]:
        stderr.print(f"> {entry.question}", "dim")
    if entries and entries[-1].asked_back:
        stdout.print(entries[-1].asked_back)
    stderr.note(*changes)


@dataclass
class _Chat:
    conversation: Conversation[Any]
    folder: Path
    session: Path | None

    def talk(self) -> int:
        """Gives the exit code."""
        is_typed, status = sys.stdin.isatty(), 0
        for line in _typed_lines() if is_typed else _piped_lines():
            if line.lower() in _EXIT_WORDS:
                break
            command = _COMMAND.fullmatch(line)
            try:
                if command:
                    self._obey(command[1].lower(), (command[2] or "").strip("'\""))
                else:
                    self._ask(line)
            except AgentError as error:
                stderr.error(error.message)
                status = 0 if is_typed else exit_code(error)
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                stderr.print("\nStopped. A question that got no answer has changed no variable.", "yellow")
        return status

    def _ask(self, question: str) -> None:
        from codeagent.cli.answers import answer_of, deliver, follow, spend_line

        try:
            response = follow(_without_asking_back(self.conversation.stream(question)), stdout)
            if isinstance(response.error, NeedsClarification):
                stdout.print(response.error.question, "bold")
            else:
                deliver(answer_of(response), folder=self.folder)
            stderr.print(spend_line(response), "dim")
        finally:
            if self.session:
                self.conversation.save(self.session)

    def _obey(self, command: str, name: str) -> None:
        conversation, path = self.conversation, Path(name)
        match command, path.suffix.lower():
            case "help", _:
                stdout.print(_HELP)
            case "save", ".json":
                self.session = conversation.save(path)
                stdout.saved(self.session)
            case "save", ".html":
                stdout.saved(conversation.save_report(path))
            case "save", ".ipynb":
                stdout.saved(conversation.save_notebook(path))
            case "save", ".py" | ".js" | ".sql":
                from codeagent.analysis.rerun import checked_conversation

                stdout.saved(checked_conversation(conversation).save(path))
            case _:
                raise InputError(f"{f'/{command} {name}'.strip()} is none of these:\n{_HELP}")


def _without_asking_back(events: Generator[Event, None, Any]) -> Generator[Event, None, None]:
    """Code that only asks the user something is not worth showing: its question is the reply."""
    from codeagent.core.events import CodeStarted

    with closing(events):
        yield from (each for each in events if not (isinstance(each, CodeStarted) and _ASKING.fullmatch(each.code)))


def _typed_lines() -> Iterator[str]:
    history = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "codeagent" / "chat_history"
    _recall(history)
    stderr.print(f"Ctrl-C stops a question, {_END_KEY} leaves, and /help says how to save.", "dim")
    with suppress(EOFError):
        while True:
            stdout.print()
            try:
                if line := input("> ").strip():
                    _remember(history, line)
                    yield line
            except KeyboardInterrupt:
                continue
    stdout.print()


def _recall(history: Path) -> None:
    """Importing readline gives `input` line editing. Its own history file, which varies by system, is not used."""
    with suppress(ImportError, OSError, ValueError):
        import readline

        if sys.platform != "win32":
            for line in history.read_text("utf-8", "replace").splitlines()[-_MOST_REMEMBERED:]:
                readline.add_history(line)


def _remember(history: Path, line: str) -> None:
    """Each line is appended at once, so that several chats can share the file and a killed one loses nothing."""
    with suppress(OSError):
        history.parent.mkdir(parents=True, exist_ok=True)
        history.touch(0o600)
        with history.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{line}\n")


def _piped_lines() -> Iterator[str]:
    for line in filter(None, (piped_text(each).strip() for each in sys.stdin.buffer)):
        stdout.print(f"\n> {line}", "bold")
        yield line
