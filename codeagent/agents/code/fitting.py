"""A runtime made ready for the files that it will be given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from codeagent.core.background import in_thread
from codeagent.data.inputs import LARGE_FILE_BYTES, Inputs
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime


def read_while_starting(
    read: Callable[[], Inputs], files: Sequence[str | Path], runtime: Runtime | None
) -> tuple[Inputs, Runtime]:
    """Read the files while the sandbox loads its libraries. Limits that are at their defaults grow to fit the data."""
    runtime = runtime or default_runtime()
    looks_small = all(not Path(file).is_file() or Path(file).stat().st_size < LARGE_FILE_BYTES for file in files)
    if files and looks_small:
        _warm(runtime)
    inputs = read()
    fitted = _fitted(runtime, inputs)
    if fitted is not runtime or not looks_small:
        _warm(fitted)
    return inputs, fitted


def _fitted(runtime: Runtime, inputs: Inputs) -> Runtime:
    limits, usual = runtime.limits, SandboxLimits()
    if limits.memory_mb == usual.memory_mb < inputs.memory_mb:
        limits = replace(limits, memory_mb=inputs.memory_mb)
    if limits.seconds == usual.seconds < inputs.seconds:
        limits = replace(limits, seconds=inputs.seconds)
    return runtime if limits is runtime.limits else type(runtime)(**runtime.__getstate__() | {"limits": limits})


def _warm(runtime: Runtime) -> None:
    def import_pandas() -> None:
        with suppress(Exception), runtime.open() as sandbox:  # The real run meets any fault again, and reports it.
            sandbox.run("import pandas")

    in_thread(import_pandas)
