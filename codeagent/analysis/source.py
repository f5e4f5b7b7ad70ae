"""A runtime made ready for the files that it will be given. This module is light, so that it can start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from codeagent.core.errors import SandboxError
from codeagent.data.inputs import Inputs
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime
from codeagent.sandbox.default import warm_up_default

_USUAL_GROWTH_IN_MEMORY = 2


def start_for(files: Sequence[str | Path], runtime: Runtime | None) -> None:
    """Let the sandbox load pandas in the background, with the limits that files of this size usually need."""
    if files:
        with suppress(SandboxError):  # The first sandbox reports it.
            _warm(_fitted(runtime, _likely_bytes(files)))


def read_while_starting(
    read: Callable[[], Inputs], files: Sequence[str | Path], runtime: Runtime | None
) -> tuple[Inputs, Runtime | None]:
    """The inputs, and the runtime with any limits that were at their defaults raised to fit them."""
    start_for(files, runtime)
    inputs = read()
    runtime = _fitted(runtime, max(_likely_bytes(files), inputs.bytes_in_memory))
    if inputs.symbols:
        _warm(runtime)
    return inputs, runtime


def _likely_bytes(files: Sequence[str | Path]) -> int:
    return _USUAL_GROWTH_IN_MEMORY * sum(map(os.path.getsize, filter(os.path.isfile, files)))


@lru_cache(maxsize=1)  # So that the runtime that was started early is the one that is used.
def _fitted(runtime: Runtime | None, bytes_in_memory: int) -> Runtime | None:
    needed, usual = Inputs(bytes_in_memory=bytes_in_memory), SandboxLimits()
    limits = given = runtime.limits if runtime else usual
    if limits.memory_mb == usual.memory_mb < needed.memory_mb:
        limits = replace(limits, memory_mb=needed.memory_mb)
    if limits.seconds == usual.seconds < needed.seconds:
        limits = replace(limits, seconds=needed.seconds)
    if limits is given:
        return runtime
    runtime = runtime or default_runtime()
    return type(runtime)(**runtime.__getstate__() | {"limits": limits})


@lru_cache(maxsize=1)
def _warm(runtime: Runtime | None) -> None:
    (runtime.warm_up if runtime else warm_up_default)("pandas")
