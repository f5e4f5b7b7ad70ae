"""Data as a sandbox gets it, and a runtime with room for it. This module is light, so that it can start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from codeagent.core.errors import SandboxError
from codeagent.core.text import paragraphs
from codeagent.data.inputs import Inputs
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime
from codeagent.sandbox.default import warm_up_default

_USUAL_GROWTH_IN_MEMORY = 2


@dataclass(frozen=True)
class Source:
    """All that a front end needs to put data before a model: open a sandbox with `symbols`, and run `setup` in it.

    The model is told of the `plain` symbols as of any others, and is given `description` for those that `setup` loads.
    `inputs` is the reader's record of the files.
    """

    inputs: Inputs

    @property
    def symbols(self) -> Mapping[str, Any]:
        return self.inputs.symbols

    @property
    def setup(self) -> str:
        return self.inputs.reading_code

    @property
    def description(self) -> str:
        return paragraphs(*self.inputs.descriptions.values())

    @property
    def profile(self) -> Mapping[str, Mapping[str, str]]:
        """The type of each column of each symbol."""
        return self.inputs.columns

    def plain(self, symbols: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in symbols.items() if name not in self.inputs.read_as}

    def variable(self, symbol: str) -> str:
        """The name under which the model's code finds the symbol's data."""
        return self.inputs.read_as.get(symbol, symbol)

    def with_room(self, limits: SandboxLimits) -> SandboxLimits:
        """The limits, with any that are at their defaults raised to fit the data."""
        usual, needed = SandboxLimits(), self.inputs
        if limits.memory_mb == usual.memory_mb < needed.memory_mb:
            limits = replace(limits, memory_mb=needed.memory_mb)
        return replace(limits, seconds=needed.seconds) if limits.seconds == usual.seconds < needed.seconds else limits


def start_for(files: Sequence[str | Path], runtime: Runtime | None) -> None:
    """Let the sandbox load pandas in the background, with the limits that files of this size usually need."""
    if files:
        with suppress(SandboxError):  # The first sandbox reports it.
            _warm(_with_room(runtime, _likely_bytes(files)))


def open_source(
    read: Callable[[], Inputs], files: Sequence[str | Path], runtime: Runtime | None
) -> tuple[Source, Runtime | None]:
    """Read the files while the sandbox starts. Also gives the runtime, with room for them."""
    start_for(files, runtime)
    inputs = read()
    runtime = _with_room(runtime, max(_likely_bytes(files), inputs.bytes_in_memory))
    if inputs.symbols:
        _warm(runtime)
    return Source(inputs), runtime


def _likely_bytes(files: Sequence[str | Path]) -> int:
    return _USUAL_GROWTH_IN_MEMORY * sum(map(os.path.getsize, filter(os.path.isfile, files)))


@lru_cache(maxsize=1)  # So that the runtime that was started early is the one that is used.
def _with_room(runtime: Runtime | None, bytes_in_memory: int) -> Runtime | None:
    given = runtime.limits if runtime else SandboxLimits()
    if (limits := Source(Inputs(bytes_in_memory=bytes_in_memory)).with_room(given)) == given:
        return runtime
    runtime = runtime or default_runtime()
    settings: dict[str, Any] = runtime.__getstate__() | {"limits": limits}
    return type(runtime)(**settings)


@lru_cache(maxsize=1)
def _warm(runtime: Runtime | None) -> None:
    (runtime.warm_up if runtime else warm_up_default)("pandas")
