"""Serves one sandbox, on any pair of byte streams and any platform: take the symbols, then run step after step."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from codeagent_guest.artifacts import Artifacts
from codeagent_guest.descriptions import ResultTooLarge, describe_failure, preview
from codeagent_guest.executor import Executor, PythonDialect
from codeagent_guest.libraries import seed_generators
from codeagent_guest.link import Link, OutputStream
from codeagent_guest.symbols import host_failure, read_value, stubs
from codeagent_guest.wire.encode import encode
from codeagent_guest.wire.frames import FrameKind
from codeagent_guest.wire.types import NotData

# Encoded ahead, since there may be no memory left to do it.
_OUT_OF_MEMORY = encode([None, False, "", [], ["SANDBOX_OOM", "MemoryError", "", "", None]])


class GuestSession:
    """The current directory is the working folder. `native_output` gives, without blocking, what C code printed."""

    def __init__(self, link: Link, dialect: PythonDialect, native_output: BinaryIO | None = None) -> None:
        self._link = link
        self._executor = Executor(dialect)
        self._output = OutputStream(partial(link.send, FrameKind.OUTPUT))
        self._folder = os.getcwd()
        self._native_output = native_output or io.BytesIO()
        self._streams = io.StringIO(), self._output.as_text(), self._output.as_text()

    def serve(self, confine: Callable[[list[str]], None]) -> None:
        """Returns when the host has gone. `confine` gets the paths to leave readable, before any symbol or code."""
        with suppress(EOFError):
            settings = read_value(self._link.receive())
            confine(settings["paths"])
            try:
                self._open(settings)
                while True:
                    reply = self._step(*read_value(self._link.receive()))
                    self._output.write(self._native_output.read() or b"")
                    self._output.drain()
                    self._link.send(FrameKind.DONE, reply)
            except MemoryError:
                self._link.send(FrameKind.DONE, _OUT_OF_MEMORY)
            except ValueError as error:  # A symbol needs a library that is missing here.
                self._link.send(FrameKind.DONE, self._failed(error, []))

    def _open(self, settings: dict[str, Any]) -> None:
        self._max_bytes: int = settings["result_bytes"]
        self._artifacts = Artifacts(self._folder, self._max_bytes)
        self._executor.namespace.update(read_value(self._link.receive()))
        self._executor.namespace.update(stubs(settings["functions"], self._call_host))
        if settings["seed"] is not None:
            seed_generators(settings["seed"])

    def _step(self, code: str, variable: str | None, wants_preview: bool) -> bytes:
        sys.stdin, sys.stdout, sys.stderr = self._streams
        artifacts = None
        try:
            with self._link.allowing_calls():
                last, assigned = self._executor.run(code, variable)
                text = preview(last) if wants_preview and last is not None else ""
            value = self._executor.namespace[variable or ""] if assigned else None if wants_preview else last
            artifacts = self._artifacts.collect()
            return self._within_limit(_encode_result(value, [assigned, text, artifacts, None]), "The result")
        except BaseException as error:
            if artifacts is None and not isinstance(error, MemoryError):
                with suppress(Exception):
                    artifacts = self._artifacts.collect()
            return self._failed(error, artifacts or [])

    def _failed(self, error: BaseException, artifacts: list[tuple[str, bytes]]) -> bytes:
        return encode([None, False, "", artifacts, describe_failure(error, self._executor.filename)])

    def _call_host(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = encode([name, list(args), kwargs])
        except NotData as error:
            raise TypeError(f"{name}() runs on the host and takes only data, but {error}") from None
        self._output.drain()
        value, error_type, message = read_value(self._link.call_host(self._within_limit(call, f"The call of {name}()")))
        if error_type is not None:
            raise host_failure(error_type, message)
        return value

    def _within_limit(self, payload: bytes, what: str) -> bytes:
        if len(payload) > self._max_bytes:
            raise ResultTooLarge(
                f"{what} takes {len(payload):,} bytes, and at most {self._max_bytes:,} can leave the sandbox."
            )
        return payload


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
