"""RestrictedPython's policy, in a confined worker where the kernel has one to offer."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.core.errors import ConfigurationError, SandboxError
from codeagent.sandbox.landlock import LandlockRuntime
from codeagent.sandbox.libraries import installed_libraries
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.runtime import Runtime
from codeagent.sandbox.sandbox import Sandbox
from codeagent.sandbox.worker import Worker
from codeagent_guest.wire import LIBRARIES

if TYPE_CHECKING:
    from codeagent.sandbox.restricted.spawning import Spawner

# No language policy can vet these: each has some way to a file, a program or `eval`.
_ONLY_WHEN_CONFINED = (
    *("PIL", "matplotlib", "mpl_toolkits", "numpy", "pandas", "pyarrow", "scipy", "seaborn", "sklearn", "statsmodels"),
    *("argparse", "asyncio", "collections", "concurrent.futures", "contextlib", "dataclasses", "dateutil", "enum"),
    *("functools", "glob", "gzip", "inspect.signature", "logging", "os.getenv", "os.scandir", "pprint", "pytz"),
    *("shutil", "sqlite3", "tempfile", "threading", "timeit", "typing", "unittest", "warnings", "weakref", "xml"),
    *("zipfile", "altair", "duckdb", "plotly", "polars", "multiprocessing.dummy", "multiprocessing.pool.ThreadPool"),
    "codeagent_guest.queries.LargeTables",
)
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_LANDLOCK_CREATE_RULESET, _ASK_VERSION = 444, 1


class RestrictedPythonRuntime(Runtime):
    """Code may use only vetted syntax, attributes and imports. `imports` adds modules or names, which go unchecked.

    Where the kernel has Landlock, the worker is confined as in `LandlockRuntime`. Elsewhere, or with `confined=False`,
    it is a plain process, and the policy is the only guard. `confined=True` raises where Landlock is missing.
    """

    def __init__(
        self,
        *,
        limits: SandboxLimits | None = None,
        imports: Iterable[str] = (),
        confined: bool | None = None,
        max_sandboxes: int | None = None,
    ) -> None:
        super().__init__(limits=limits, max_sandboxes=max_sandboxes)
        self.imports = _checked(imports)
        self.confined = confined
        self._landlock = LandlockRuntime(limits=self.limits)
        self._landlock._dialect = " ".join(
            ["codeagent_guest.restricted.dialect:RestrictedDialect", *_ONLY_WHEN_CONFINED, *self.imports]
        )
        self._spawner: Spawner | None = None
        if confined is None and sys.platform == "linux" and not self.is_confined:
            warnings.warn("This kernel has no Landlock, so only the language policy holds the code.", stacklevel=2)

    @property
    def is_confined(self) -> bool:
        return _kernel_has_landlock() if self.confined is None else self.confined

    @property
    def libraries(self) -> Mapping[str, str]:
        return {name: version for name, version in installed_libraries().items() if self._allows(name)}

    @property
    def advice(self) -> str:
        extras = "".join(f", {name}" for name in dict.fromkeys([*self.libraries, *self.imports]))
        return (
            "Do not use eval, exec, globals, locals or a library's private attributes. "
            f"Import only standard modules that compute (such as math, re, json, datetime){extras}."
        )

    def open(self, symbols: Mapping[str, Any] | None = None, *, seed: int | None = None) -> Sandbox:
        sandbox = super().open(symbols, seed=seed)
        for library, (tag, _) in self._withheld().items():
            if sandbox._symbols and b'{"$":["%s.' % tag.encode() in sandbox._symbols.data:
                raise ConfigurationError(
                    f"A symbol holds a {library} value, whose methods no language policy can hold, and here the kernel "
                    "does not confine the code. Use DockerRuntime, or pass plain lists and dicts."
                )
        return sandbox

    def _start(self) -> None:
        if not self.is_confined:
            self._spawning()
            return
        try:
            self._landlock._start()
        except SandboxError as error:
            advice = "RestrictedPythonRuntime(confined=False) does without the kernel, and isolates much less."
            raise SandboxError(f"{error.message} {advice}") from error

    def _worker(self, preloads: tuple[str, ...], paths: Mapping[str, Path], *, wait: bool) -> Worker | None:
        if self.is_confined:
            return self._landlock._worker(preloads, paths, wait=wait)
        return self._spawning().take() if wait else None

    def _stop(self) -> None:
        self._landlock.close()
        with self._lock:
            spawner, self._spawner = self._spawner, None
        if spawner:
            spawner.close()

    def _forget_parent(self) -> None:
        if self._spawner:
            self._spawner.disown()
        self._spawner = None

    def _spawning(self) -> Spawner:
        from codeagent.sandbox.restricted.spawning import Spawner

        with self._lock:
            if self._spawner is None or not self._spawner.is_alive:
                withheld = [module for _, module in self._withheld().values()]
                self._spawner = Spawner(self.limits, {"trusted": self.imports, "withheld": withheld})
            return self._spawner

    def _allows(self, library: str) -> bool:
        has_tables = "pandas" in self.imports or "polars" in self.imports
        return self.is_confined or library in self.imports or (library == "numpy" and has_tables)

    def _withheld(self) -> dict[str, tuple[str, str]]:
        return {library: values for library, values in LIBRARIES.items() if not self._allows(library)}


def _checked(imports: Iterable[str]) -> tuple[str, ...]:
    names = tuple(imports) if isinstance(imports, Iterable) and not isinstance(imports, str) else None
    if names is None or not all(isinstance(name, str) and _DOTTED_NAME.fullmatch(name) for name in names):
        raise ConfigurationError(f'imports must list dotted names, as in ["sympy", "os.cpu_count"], not {imports!r}.')
    return names


@cache
def _kernel_has_landlock() -> bool:
    """Asks the kernel, so that a template which fails to start never leads to running unconfined."""
    import ctypes

    if sys.platform != "linux":
        return False
    return int(ctypes.CDLL(None).syscall(_LANDLOCK_CREATE_RULESET, None, 0, _ASK_VERSION)) > 0
