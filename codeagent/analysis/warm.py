"""Sandboxes that start as forks of one that already holds a source's data, whatever its size."""

from __future__ import annotations

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from codeagent.analysis.source import Source
from codeagent.core.background import in_thread
from codeagent.core.errors import ForkUnsafe
from codeagent.core.execution import Progress, SteppedSandbox
from codeagent.core.jsonable import is_frame
from codeagent.sandbox import Runtime, Sandbox, default_runtime
from codeagent.sandbox.libraries import preloads_for, preloads_of
from codeagent.sandbox.symbols import symbol_kind

_HEAD_START_SECONDS = 0.005  # For the present question, which would otherwise share the processor with its successor.
# It binds no name and changes nothing.
_REHEARSAL = """[
    (rows.groupby(rows.columns[0])[name].mean().head().to_dict(), rows[rows[name] > 0][name].sum())
    for rows in [{table}.head(2**17)] for name in rows.select_dtypes("number").columns[-1:]
]"""


class WarmSandboxes:
    """Stands in for `runtime`. Where a fork will not do, it opens a sandbox in the ordinary way."""

    def __init__(self, source: Source, runtime: Runtime | None) -> None:
        self._source = source
        self._given = runtime
        self._locks: dict[int, threading.Lock] = {}
        self._loaded: Sandbox | None = None
        self._spare: Sandbox | None = None
        self._can_fork = bool(source.symbols)

    def __reduce__(self) -> tuple[Any, ...]:
        return WarmSandboxes, (self._source, self._given)

    @property
    def _lock(self) -> threading.Lock:
        """One for each process, since a fork of the host could inherit it locked."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @property
    def runtime(self) -> Runtime:
        return self._given or default_runtime()

    @property
    def language(self) -> str:
        return self.runtime.language

    @property
    def libraries(self) -> Mapping[str, str]:
        return self.runtime.libraries

    @property
    def advice(self) -> str:
        return self.runtime.advice

    @property
    def read_options(self) -> dict[str, Any]:
        """Those of each large table. The journal compares them in place of the lines that load it."""
        return {name: self._source.inputs.origins[name].options.to_dict() for name in self._source.inputs.queries}

    def open(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> SteppedSandbox:
        return cast("SteppedSandbox", _Unopened(self, symbols or {}, seed))

    async def open_async(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> SteppedSandbox:
        return self.open(symbols, seed=seed)

    def open_for(self, code: str, symbols: Mapping[str, Any], seed: int | None) -> tuple[Sandbox, str]:
        """A sandbox, and what it still has to run of its first `code`, which begins with the source's set-up."""
        setup, own = self._source.setup, self._source.symbols
        is_same_data = code.startswith(setup) and all(symbols.get(name) is value for name, value in own.items())
        # Importing matplotlib or SciPy in a fork takes longer than sending a small table to a worker that has them.
        has_libraries = bool(setup) or set(preloads_for(code, b"")) <= set(preloads_of(["pandas"]))
        further = {name: value for name, value in symbols.items() if name not in own}
        adds_paths = any(symbol_kind(value) == "path" for value in further.values())
        if is_same_data and has_libraries and not adds_paths and (fork := self._fork(further, seed)):
            return fork, "\n" * setup.count("\n") + code.removeprefix(setup)
        return self.runtime.open(symbols, seed=seed), code

    def _fork(self, symbols: Mapping[str, Any], seed: int | None) -> Sandbox | None:
        with self._lock:
            is_further_question = self._loaded is not None
            fork, self._spare = self._spare, None
            if fork is None or fork.has_ended:
                fork = self._new_fork()
        if fork:
            fork.add(symbols, seed)
        if fork and is_further_question:
            in_thread(self._prepare_spare)
        return fork

    def _new_fork(self) -> Sandbox | None:
        if self._loaded:
            with suppress(ForkUnsafe):  # It may have ended, as when its runtime was closed.
                return self._loaded.fork()
            self._loaded.close()
        self._loaded = None
        if self._can_fork:
            loaded = self.runtime.open(self._source.symbols)
            with suppress(ForkUnsafe):
                if not loaded.run(self._source.setup).error:
                    loaded.set_aside()
                    fork, self._loaded = loaded.fork(), loaded
                    return fork
            loaded.close()
            self._can_fork = False
        return None

    def _prepare_spare(self) -> None:
        """Fork ahead, and use pandas once, which copies the memory pages that a question would have to wait for."""
        time.sleep(_HEAD_START_SECONDS)
        with self._lock:
            if self._loaded and not self._spare:
                spare = self._loaded.fork()
                tables = self._source.symbols.items() if self.language == "python" else ()
                if table := next((name for name, value in tables if is_frame(value)), None):
                    spare.run(_REHEARSAL.format(table=table))
                spare.set_aside()
                self._spare = spare


class _Unopened:
    """A sandbox that is chosen by its first piece of code. From then on it is that sandbox."""

    def __init__(self, sandboxes: WarmSandboxes, symbols: Mapping[str, Any], seed: int | None) -> None:
        self._choose = partial(sandboxes.open_for, symbols=symbols, seed=seed)
        self._sandbox: Sandbox | None = None
        self._first: tuple[str, dict[str, Any]] = "", {}
        self._slot = sandboxes.runtime.queue()
        weakref.finalize(self, self._slot.release)
        self._is_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened(), name)

    def start(self, code: str, **options: Any) -> None:
        if self._sandbox:
            self._sandbox.start(code, **options)
        self._first = code, options
        self._slot.enter()

    def advance(self) -> Progress:
        return self._opened().advance()

    async def advance_async(self) -> Progress:
        await self._slot.wait_async()
        return await (self._sandbox or await asyncio.to_thread(self._opened)).advance_async()

    def close(self) -> None:
        self._is_closed = True
        self._slot.release()
        if self._sandbox:
            self._sandbox.close()

    def _opened(self) -> Sandbox:
        if self._sandbox is None:
            code, options = self._first
            self._slot.wait()
            self._sandbox, rest = self._choose(code)
            if self._is_closed:
                self._sandbox.close()
            self._sandbox.hold(self._slot)
            self._sandbox.start(rest, **options)
        return self._sandbox
