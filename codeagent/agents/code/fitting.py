"""A runtime made ready for the files that it will be given. This module is light, so that it can start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from codeagent.data.inputs import LARGE_FILE_BYTES, Inputs
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime
from codeagent.sandbox.default import warm_up_default


def start_for(files: Sequence[str | Path], runtime: Runtime | None) -> None:
    """Let the sandbox load pandas in the background, unless the files are so large that it needs other limits."""
    if files and all(not os.path.isfile(file) or os.path.getsize(file) < LARGE_FILE_BYTES for file in files):
        _warm(runtime)


def read_while_starting(
    read: Callable[[], Inputs], files: Sequence[str | Path], runtime: Runtime | None
) -> tuple[Inputs, Runtime | None]:
    """The inputs, and the runtime with any limits that were at their defaults raised to fit them."""
    start_for(files, runtime)
    inputs = read()
    usual = SandboxLimits()
    limits = given = runtime.limits if runtime else usual
    if limits.memory_mb == usual.memory_mb < inputs.memory_mb:
        limits = replace(limits, memory_mb=inputs.memory_mb)
    if limits.seconds == usual.seconds < inputs.seconds:
        limits = replace(limits, seconds=inputs.seconds)
    if limits is not given:
        runtime = runtime or default_runtime()
        runtime = type(runtime)(**runtime.__getstate__() | {"limits": limits})
    if inputs.symbols:
        _warm(runtime)
    return inputs, runtime


@lru_cache(maxsize=1)
def _warm(runtime: Runtime | None) -> None:
    (runtime.warm_up if runtime else warm_up_default)("pandas")
