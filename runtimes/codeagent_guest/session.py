"""Serves one sandbox, on any pair of byte streams and any platform: take the symbols, then run step after step."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from codeagent_guest.artifacts import Artifacts
from codeagent_guest.checks.checker import Checker, watch_pandas
from codeagent_guest.descriptions import CodeError, ResultTooLarge, describe_failure, preview
from codeagent_guest.executor import Executor, PythonDialect
from codeagent_guest.forks import Forks, Unforkable
from codeagent_guest.languages.engine import Engine
from codeagent_guest.libraries import seed_generators
from codeagent_guest.link import Link, OutputStream
from codeagent_guest.pools import adapt_thread_pools
from codeagent_guest.symbols import host_failure, read_value, stubs
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.frames import FrameKind
from codeagent_guest.wire.types import UNUSABLE, NotData

# Encoded ahead, since there may be no memory left to do it.
_OUT_OF_MEMORY = encode([None, False, "", [], ["SANDBOX_OOM", "MemoryError", "", "", None]])
_NO_DATA = encode({})

adapt_thread_pools()
watch_pandas()


class GuestSession:
    """The current directory is the working folder. `native_output` gives, without blocking, what C code printed."""

    def __init__(
        self, link: Link, dialect: PythonDialect, native_output: BinaryIO | None = None, forks: Forks | None = None
    ) -> None:
        self._forks = forks or Forks()
        self._stubs: dict[str, Any] = {}
        self._additions: list[tuple[dict[str, Any], bytes]] = []
        self._link = link
        self._executor = Executor(dialect)
        self._engine: Engine | None = None  # For a language other than Python.
        self._checker = Checker(self._executor)
        self._output = OutputStream(partial(link.send, FrameKind.OUTPUT))
        self._folder = os.getcwd()
        self._native_output = native_output or io.BytesIO()
        self._streams = io.StringIO(), self._output.as_text(), self._output.as_text(stderr=True)

    def serve(self, confine: Callable[[list[str]], None]) -> None:
        """Returns when the host has gone. `confine` gets the paths to leave readable, before any symbol or code."""
        with suppress(EOFError):
            settings = read_value(self._link.receive())
            confine(settings["paths"])
            try:
                self._open(settings)
                while True:
                    if (reply := self._reply(read_value(self._link.receive()))) is None:
                        continue
                    self._output.write(self._native_output.read() or b"", stderr=True)
                    self._output.drain()
                    self._link.send(FrameKind.DONE, reply)
            except MemoryError:
                self._link.send(FrameKind.DONE, _OUT_OF_MEMORY)
            except (ValueError, CodeError, Unforkable) as error:  # A library is missing, or a fork got no folder.
                self._link.send(FrameKind.DONE, self._failed(error, []))

    def _open(self, settings: dict[str, Any]) -> None:
        self._max_bytes: int = settings["result_bytes"]
        self._artifacts = Artifacts(self._folder, self._max_bytes)
        self._shared: list[str] = settings["paths"]
        symbols = self._link.receive()
        if (language := settings.get("language", "python")) != "python":
            try:
                self._engine = importlib.import_module(f"codeagent_guest.languages.{language}").Interpreter(
                    self._call_host
                )
            except ImportError as error:
                advice = 'Install "codeagent[data]", or on Docker use the image "data".'
                raise CodeError(UNUSABLE, f"The sandbox lacks {error.name}, which {language} needs. {advice}") from None
        self._add(settings, symbols)

    def _add(self, settings: dict[str, Any], data: bytes) -> None:
        if self._engine:
            self._engine.add(read_value(data), settings["functions"])
        else:
            functions = stubs(list(settings["functions"]), self._call_host)
            self._stubs |= functions
            self._executor.namespace.update(read_value(data) | functions)
        if settings["seed"] is not None:
            seed_generators(settings["seed"])
            if self._engine:
                self._engine.seed()

    def _reply(self, request: Any) -> bytes | None:
        match request:
            case {"fork": ticket}:
                return self._fork(ticket)
            case {"functions": _}:  # Further symbols, which get no reply.
                self._additions.append((request, self._link.receive()))
                return None
            case {"fingerprint": seconds}:
                return _answer(self._fingerprint(seconds))
        self._settle()
        return self._step(*request)

    def _fork(self, ticket: int) -> bytes | None:
        """The parent's reply. In the fork there is none, and the link leads to the fork's own sandbox."""
        try:
            if not self._forks.fork(ticket, self._folder):
                return _answer(None)
        except Unforkable as reason:
            return _answer(str(reason))
        self._additions.append((read_value(self._link.receive()), self._link.receive()))
        return None

    def _settle(self) -> None:
        """A fork takes its folder before its symbols: reading those may start threads, which Landlock would miss."""
        if folder := self._forks.settle():
            self._folder = folder
            self._artifacts.adopt(folder)
        while self._additions:
            self._add(*self._additions.pop(0))

    def _fingerprint(self, seconds: float) -> dict[str, str]:
        from codeagent_guest.fingerprint import fingerprint  # Slow to import, where no template has done so.

        if any(data != _NO_DATA or settings["functions"] for settings, data in self._additions):
            self._settle()
        variables = {
            name: value
            for name, value in (self._engine.variables() if self._engine else self._executor.namespace).items()
            if name not in self._stubs or self._stubs[name] is not value
        }
        return fingerprint(variables, self._forks.files(self._folder), [self._folder, *self._shared], seconds)

    def _step(self, code: str, variable: str | None, wants_preview: bool, checks: bool = False) -> bytes:
        sys.stdin, sys.stdout, sys.stderr = self._streams
        artifacts = None
        suspicions: list[list[Any]] = []
        try:
            with self._link.allowing_calls():
                if self._engine:
                    last, (value, assigned, text) = None, self._engine.run(code, variable, wants_preview)
                else:
                    run = partial(self._checker.run, suspicions=suspicions) if checks else self._executor.run
                    last, assigned = run(code, variable)
                    text = preview(last) if wants_preview and last is not None else ""
                    value = self._executor.namespace[variable or ""] if assigned else None if wants_preview else last
            artifacts = self._artifacts.collect(value, last)
            return self._within_limit(
                _encode_result(value, [assigned, text, artifacts, None, *suspicions]), "The result"
            )
        except BaseException as error:
            if artifacts is None and not isinstance(error, MemoryError):
                with suppress(Exception):
                    artifacts = self._artifacts.collect()
            return self._failed(error, artifacts or [], *suspicions)

    def _failed(self, error: BaseException, artifacts: list[tuple[str, bytes]], *suspicions: list[Any]) -> bytes:
        return encode([None, False, "", artifacts, describe_failure(error, self._executor.filename), *suspicions])

    def _call_host(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = encode([name, list(args), kwargs, ticket := self._link.new_ticket()], whole=True)
        except NotData as error:
            raise TypeError(f"{name}() runs on the host and takes only data, but {error}") from None
        self._output.drain()
        answer = self._link.call_host(self._within_limit(call, f"The call of {name}()"), ticket)
        value, error_type, message = read_value(answer)
        if error_type is not None:
            raise host_failure(error_type, message)
        return value

    def _within_limit(self, payload: bytes, what: str) -> bytes:
        if len(payload) > self._max_bytes:
            raise ResultTooLarge(
                f"{what} takes {len(payload):,} bytes, and at most {self._max_bytes:,} can leave the sandbox."
            )
        return payload


def _answer(value: Any) -> bytes:
    return encode([value, False, "", [], None])


def _encode_result(value: Any, rest: list[Any]) -> bytes:
    try:
        return encode([value, *rest], summarise=preview)
    except MemoryError:
        raise
    except Exception:  # The value contains itself, or its methods fail. The step still succeeded.
        return encode([_Unsendable(type(value).__name__, preview(value)), *rest], opaque=_Unsendable)


class _Unsendable:
    def __init__(self, kind: str, text: str) -> None:
        self.type, self.text = kind, text
