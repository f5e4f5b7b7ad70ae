"""Data as a sandbox gets it, and a runtime with room for it. This module is light, so that it can start early."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from codeagent.agents.describer import Describer
from codeagent.core.errors import SandboxError
from codeagent.data.inputs import Given, Inputs, large_above, load_inputs
from codeagent.data.options import ReadOptions
from codeagent.sandbox import Runtime, SandboxLimits, default_runtime
from codeagent.sandbox.default import warm_up_default

if TYPE_CHECKING:
    from codeagent.analysis.description import Description

USUAL_ROOM = 24_000
_USUAL_GROWTH_IN_MEMORY = 2
_DESCRIBER = Describer()


@dataclass(frozen=True)
class Source:
    """All that a front end needs to put data before a model: open a sandbox with `symbols`, and run `setup` in it.

    `describe` gives what the model is told of it. `inputs` is the reader's record of the files.
    """

    inputs: Inputs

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
        return self._description.text(private, room, question, describer, without)

    @cached_property
    def _description(self) -> Description:
        from codeagent.analysis.description import Description

        return Description(self.inputs)

    def others(self, symbols: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `symbols` that are not this source's."""
        return {name: value for name, value in symbols.items() if self.symbols.get(name, self) is not value}

    def variable(self, symbol: str) -> str:
        """The name under which the model's code finds the symbol's data."""
        return self.inputs.read_as.get(symbol, symbol)


def start_for(files: Sequence[object], runtime: Runtime | None) -> None:
    """Let the sandbox load pandas in the background, with the limits that files of this size usually need."""
    if files:
        with suppress(SandboxError):  # The first sandbox reports it.
            _warm(_with_room(runtime, _likely_needs(files, runtime)))


def open_source(
    sources: Sequence[Given], options: ReadOptions | None, runtime: Runtime | None
) -> tuple[Source, Runtime | None]:
    """Read the sources while the sandbox starts. Also gives the runtime, with room for them."""
    return open_with(partial(load_inputs, sources, options, memory_mb=memory_of(runtime)), sources, runtime)


def open_with(
    read: Callable[[], Inputs], files: Sequence[Given], runtime: Runtime | None
) -> tuple[Source, Runtime | None]:
    """The same, for a caller that reads them in its own way."""
    start_for(files, runtime)
    inputs = read()
    runtime = _with_room(runtime, _Needs(*map(max, _likely_needs(files, runtime), _needs(inputs))))
    if inputs.symbols:
        _warm(runtime)
    return Source(inputs), runtime


def memory_of(runtime: Runtime | None) -> int:
    return (runtime.limits if runtime else SandboxLimits()).memory_mb


class _Needs(NamedTuple):
    memory_mb: int
    seconds: int
    disk_mb: int


def _needs(inputs: Inputs) -> _Needs:
    """Never less than the usual limits. Docker copies files in, and DuckDB spills to disk what it cannot hold."""
    usual = SandboxLimits()
    disk_mb = (inputs.bytes_on_disk + inputs.bytes_queried) // 2**20 + usual.disk_mb // 2
    return _Needs(
        max(inputs.memory_mb, usual.memory_mb), max(inputs.seconds, int(usual.seconds)), max(disk_mb, usual.disk_mb)
    )


def _likely_needs(sources: Sequence[object], runtime: Runtime | None) -> _Needs:
    sizes = [os.path.getsize(each) for each in sources if isinstance(each, str | os.PathLike) and os.path.isfile(each)]
    large = sum(size for size in sizes if size > large_above(memory_of(runtime)))
    in_memory = _USUAL_GROWTH_IN_MEMORY * (sum(sizes) - large)
    return _needs(Inputs(bytes_in_memory=in_memory, bytes_on_disk=large, bytes_queried=large))


@lru_cache(maxsize=1)  # So that the runtime that was started early is the one that is used.
def _with_room(runtime: Runtime | None, needs: _Needs) -> Runtime | None:
    """Only the limits that are at their defaults are raised."""
    usual = SandboxLimits()
    given = runtime.limits if runtime else usual
    raised = {name: need for name, need in needs._asdict().items() if getattr(given, name) == getattr(usual, name)}
    if (limits := replace(given, **raised)) == given:
        return runtime
    runtime = runtime or default_runtime()
    settings: dict[str, Any] = runtime.__getstate__() | {"limits": limits}
    return type(runtime)(**settings)


@lru_cache(maxsize=1)
def _warm(runtime: Runtime | None) -> None:
    (runtime.warm_up if runtime else warm_up_default)("pandas")
