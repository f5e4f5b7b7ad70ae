"""The runtimes for languages other than Python. Their engines run in the same confined worker."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from codeagent.core.errors import ConfigurationError
from codeagent.sandbox.default import default_runtime
from codeagent.sandbox.docker.runtime import DockerRuntime
from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.runtime import Runtime
from codeagent.sandbox.worker import Worker


class _EngineRuntime(Runtime):
    def __init__(
        self, on: Runtime | None = None, *, limits: SandboxLimits | None = None, max_sandboxes: int | None = None
    ) -> None:
        """Its workers are like those of `on`, whose settings it copies. Left out, that is the default runtime."""
        if not isinstance(on, LandlockRuntime | DockerRuntime | None):
            given = type(on).__name__ if isinstance(on, Runtime) else repr(on)
            raise ConfigurationError(f"{type(self).__name__} needs a LandlockRuntime or a DockerRuntime, not {given}.")
        most = getattr(on, "max_sandboxes", None) if max_sandboxes is None else max_sandboxes
        super().__init__(limits=limits or (on.limits if on else None), max_sandboxes=most)
        self.on = on

    @cached_property
    def _workers(self) -> Runtime:
        like = self.on or default_runtime()
        settings: dict[str, Any] = like.__getstate__() | {"limits": self.limits}
        return type(like)(**settings)

    @property
    def libraries(self) -> Mapping[str, str]:
        return {}

    def _start(self) -> None:
        with self._lock:  # Two threads must not each make their own.
            workers = self._workers
        workers._start()

    def _worker(self, preloads: tuple[str, ...], paths: Mapping[str, Path], *, wait: bool) -> Worker | None:
        tables = ("tables",) if "tables" in preloads or self.language == "sql" else ()
        return self._workers._worker((*tables, self.language), paths, wait=wait)

    def _path_inside(self, path: Path) -> PurePath:
        return self._workers._path_inside(path)

    def _path_outside(self, paths: Mapping[str, Path], inside: str) -> PurePosixPath:
        return self._workers._path_outside(paths, inside)

    def _check_paths(self, paths: Mapping[str, Path]) -> None:
        self._start()
        self._workers._check_paths(paths)

    def _stop(self) -> None:
        if "_workers" in vars(self):
            self._workers.close()


class JavaScriptRuntime(_EngineRuntime):
    """Runs JavaScript in QuickJS. The answer is `result`."""

    language = "javascript"
    advice = (
        "There are no modules, files, timers or Intl. Functions take their arguments by position. In the data, a "
        'missing value is null, a time is a text such as "2025-01-31T00:00:00", a duration is in milliseconds, and an '
        "integer past 2**53 is a BigInt."
    )


class SqlRuntime(_EngineRuntime):
    """Runs DuckDB's SQL on a database in memory. The answer is the last query's rows."""

    language = "sql"
    advice = "The dialect is DuckDB's."


def in_language(language: str, runtime: Runtime | None) -> Runtime:
    """A runtime for the language that confines code as `runtime` does."""
    if runtime and runtime.language not in (language, "python"):
        raise ConfigurationError(f"The code is {language}, and this runtime runs {runtime.language}.")
    if language == (runtime.language if runtime else "python"):
        return runtime or default_runtime()
    return _shared(language, runtime)


@lru_cache(maxsize=4)  # Or each run of a program would start its own templates.
def _shared(language: str, on: Runtime | None) -> Runtime:
    return JavaScriptRuntime(on) if language == JavaScriptRuntime.language else SqlRuntime(on)
