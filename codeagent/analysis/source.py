"""Data as a sandbox gets it, and a runtime with room for it. This module is light, so that it can start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from codeagent.agents.describer import Describer
from codeagent.core.errors import SandboxError
from codeagent.core.text import clip
from codeagent.data.inputs import Given, Inputs, load_inputs
from codeagent.data.options import ReadOptions
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime
from codeagent.sandbox.default import warm_up_default

USUAL_ROOM = 24_000
_USUAL_GROWTH_IN_MEMORY = 2
_DESCRIBER = Describer()


@dataclass(frozen=True)
class Source:
    """All that a front end needs to put data before a model: open a sandbox with `symbols`, and run `setup` in it.

    `describe` gives what the model is told of it. `inputs` is the reader's record of the files.
    """

    inputs: Inputs
    _described: dict[object, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.inputs,)  # What has been described so far is no part of a run's identity.

    @property
    def symbols(self) -> Mapping[str, Any]:
        return self.inputs.symbols

    @property
    def setup(self) -> str:
        return self.inputs.reading_code

    @property
    def warnings(self) -> tuple[str, ...]:
        """The reader's doubts, for the user. They may quote cells."""
        return tuple(self.inputs.notes)

    @property
    def definitions(self) -> str:
        """The text of a `codeagent.md` beside the data."""
        return self.inputs.definitions

    @property
    def profile(self) -> Mapping[str, Mapping[str, str]]:
        """The type of each column of each symbol."""
        return self.inputs.columns

    def describe(
        self,
        *,
        private: bool,
        room: int = USUAL_ROOM,
        question: str = "",
        describer: Describer = _DESCRIBER,
        without: Collection[str] = (),
    ) -> str:
        """Every symbol but those in `without`, in at most `room` characters."""
        lines = []
        for name, value in self.symbols.items():
            if name not in without:
                if (key := (name, private, describer)) not in self._described:  # It takes a pass over the rows.
                    text = self.inputs.descriptions.get(name) or describer.describe_symbol(name, value, private=private)
                    self._described[key] = text
                lines.append(self._described[key])
        return clip("\n".join(["These variables are already loaded:", *lines]), room) if lines else ""

    def others(self, symbols: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `symbols` that are not this source's."""
        return {name: value for name, value in symbols.items() if self.symbols.get(name, self) is not value}

    def variable(self, symbol: str) -> str:
        """The name under which the model's code finds the symbol's data."""
        return self.inputs.read_as.get(symbol, symbol)

    def with_room(self, limits: SandboxLimits) -> SandboxLimits:
        """The limits, with any that are at their defaults raised to fit the data."""
        usual, needed = SandboxLimits(), self.inputs
        if limits.memory_mb == usual.memory_mb < needed.memory_mb:
            limits = replace(limits, memory_mb=needed.memory_mb)
        return replace(limits, seconds=needed.seconds) if limits.seconds == usual.seconds < needed.seconds else limits


def start_for(files: Sequence[Given], runtime: Runtime | None) -> None:
    """Let the sandbox load pandas in the background, with the limits that files of this size usually need."""
    if files:
        with suppress(SandboxError):  # The first sandbox reports it.
            _warm(_with_room(runtime, _likely_bytes(files)))


def open_source(
    sources: Sequence[Given], options: ReadOptions | None, runtime: Runtime | None
) -> tuple[Source, Runtime | None]:
    """Read the sources while the sandbox starts. Also gives the runtime, with room for them."""
    return open_with(partial(load_inputs, sources, options), sources, runtime)


def open_with(
    read: Callable[[], Inputs], files: Sequence[Given], runtime: Runtime | None
) -> tuple[Source, Runtime | None]:
    """The same, for a caller that reads them in its own way."""
    start_for(files, runtime)
    inputs = read()
    runtime = _with_room(runtime, max(_likely_bytes(files), inputs.bytes_in_memory))
    if inputs.symbols:
        _warm(runtime)
    return Source(inputs), runtime


def _likely_bytes(files: Sequence[Given]) -> int:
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
