"""The base class of runtimes."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Self
from weakref import WeakSet, ref

from codeagent.core.errors import ConfigurationError, SandboxError
from codeagent.core.settings import checked_count
from codeagent.sandbox.libraries import preloads_of
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.machine import Slot, Slots
from codeagent.sandbox.sandbox import Sandbox
from codeagent.sandbox.symbols import Symbols
from codeagent.sandbox.worker import Worker


class Runtime(ABC):
    """A source of sandboxes, safe to share between threads. It starts at first use, and again after `close`.

    A subclass says only how a worker is obtained. It pickles as its public attributes, which must be the keyword
    arguments of its constructor.
    """

    language = "python"

    def __init__(self, *, limits: SandboxLimits | None = None, max_sandboxes: int | None = None) -> None:
        if not isinstance(limits, SandboxLimits | None):
            raise ConfigurationError(
                f"limits must be a SandboxLimits, such as SandboxLimits(seconds=5), not {limits!r}."
            )
        if max_sandboxes is not None:
            checked_count("max_sandboxes", max_sandboxes, least=1)
        self.limits = limits or SandboxLimits()
        if max_sandboxes:  # Left out otherwise, since stored evaluation results are keyed by the public attributes.
            self.max_sandboxes = max_sandboxes
        self._slots = Slots(max_sandboxes, self.limits.memory_mb * MB)
        self._sandboxes: set[ref[Sandbox]] = set()  # Unlike a WeakSet, it can be copied while other threads add to it.
        self._lock = threading.Lock()  # For a subclass, to guard the processes that it starts.
        _runtimes.add(self)

    @property
    @abstractmethod
    def libraries(self) -> Mapping[str, str]:
        """The data libraries that code can import, by import name, with their versions."""

    @property
    def advice(self) -> str:
        """What a model must know to write code here, beyond plain Python and the usual libraries."""
        return ""

    def open(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> Sandbox:
        """A fresh sandbox holding `symbols` as they are now. `seed` fixes `random` and NumPy's global generator."""
        snapshot = Symbols.of(symbols, self._path_inside)
        self._check_paths(snapshot.paths)
        path_outside = partial(self._path_outside, snapshot.paths)
        sandbox = Sandbox(
            snapshot, seed, self.limits, self._worker, path_outside, self._register, self._slots, self.language
        )
        self._start()
        self._register(sandbox)
        return sandbox

    async def open_async(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> Sandbox:
        import asyncio

        # If this is cancelled, the sandbox is dropped before it has a worker, so nothing leaks.
        return await asyncio.to_thread(self.open, symbols, seed=seed)

    def queue(self) -> Slot:
        """A place in the line for sandboxes, for one that will be made by forking. Forks themselves never wait."""
        return self._slots.request()

    def warm_up(self, *libraries: str) -> None:
        """Preload these libraries in the background. If that fails, opening the first sandbox raises the error."""
        with suppress(SandboxError):
            self._warm_up(preloads_of(libraries))

    def close(self) -> None:
        """End every sandbox, and wait until their processes and folders are gone."""
        for reference in self._sandboxes.copy():
            if sandbox := reference():
                sandbox.close()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        type(self).__init__(self, **settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__getstate__().items())})"

    def _register(self, sandbox: Sandbox) -> None:
        self._sandboxes.add(ref(sandbox, self._sandboxes.discard))

    def _warm_up(self, preloads: tuple[str, ...]) -> None:
        def discard_a_worker() -> None:
            with suppress(Exception):
                if worker := self._worker(preloads, {}, wait=True):
                    worker.close()

        threading.Thread(target=discard_a_worker, name="codeagent-warm-up", daemon=True).start()

    def _path_inside(self, path: Path) -> PurePath:
        """Where the code finds a shared path."""
        return path

    def _path_outside(self, paths: Mapping[str, Path], inside: str) -> PurePosixPath:
        """The host's name for a path that the code has sent."""
        return PurePosixPath(inside)

    def _check_paths(self, paths: Mapping[str, Path]) -> None:  # noqa: B027
        """Raise `ConfigurationError` if these cannot be shared."""

    def _forget_parent(self) -> None:  # noqa: B027
        """Called in a fork of the host, to drop this runtime's processes without ending them: they are the parent's."""

    @abstractmethod
    def _start(self) -> None:
        """Raise `SandboxError` if this runtime cannot work here. Called at every `open`, so quick after the first."""

    @abstractmethod
    def _worker(self, preloads: tuple[str, ...], paths: Mapping[str, Path], *, wait: bool) -> Worker | None:
        """A worker that has run nothing, in which `paths` exist. Without `wait`, None if none is ready."""

    @abstractmethod
    def _stop(self) -> None: ...


def _after_fork() -> None:
    for runtime in _runtimes:
        runtime._lock, runtime._slots = threading.Lock(), Slots(runtime._slots.most, runtime.limits.memory_mb * MB)
        runtime._forget_parent()


_runtimes: WeakSet[Runtime] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
