"""The runtime for Linux."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codeagent.core.errors import SandboxError
from codeagent.sandbox.libraries import installed_libraries
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.runtime import Runtime
from codeagent.sandbox.worker import Worker

if TYPE_CHECKING:
    if sys.platform == "linux":
        from codeagent.sandbox.forked import TemplateClient
    else:
        TemplateClient = Any


class LandlockRuntime(Runtime):
    """Each sandbox is a fresh fork of a warm template, confined by Landlock and seccomp. Needs Linux 5.13 or later."""

    _dialect = "codeagent_guest.executor:PythonDialect"

    def __init__(self, *, limits: SandboxLimits | None = None, max_sandboxes: int | None = None) -> None:
        super().__init__(limits=limits, max_sandboxes=max_sandboxes)
        self._templates: dict[tuple[str, ...], TemplateClient] = {}

    @property
    def libraries(self) -> Mapping[str, str]:
        return dict(installed_libraries())

    def _start(self) -> None:
        templates = self._templates.copy()
        if not any(template.is_ready for template in templates.values()):
            self._template(next(iter(templates), ())).wait_until_ready()  # Any template proves confinement.

    def _warm_up(self, preloads: tuple[str, ...]) -> None:
        self._template(preloads)

    def _worker(self, preloads: tuple[str, ...], paths: Mapping[str, Path], *, wait: bool) -> Worker | None:
        if not wait:
            template = self._templates.get(preloads)
            return template.take(wait=False) if template else None
        # A dead template is noticed only when `take` fails. The second try starts a new one.
        for _ in range(2):
            worker: Worker | None = self._template(preloads).take(wait=True)
            if worker:
                return worker
        raise SandboxError("The sandbox's template process keeps dying. Is the machine out of memory?")

    def _stop(self) -> None:
        with self._lock:
            templates, self._templates = self._templates, {}
        for template in templates.values():
            template.close()

    def _template(self, preloads: tuple[str, ...]) -> TemplateClient:
        if sys.platform == "linux":
            from codeagent.sandbox.forked import TemplateClient
        else:
            raise SandboxError(f"LandlockRuntime needs Linux, and this is {sys.platform}. Use DockerRuntime.")

        with self._lock:
            template = self._templates.get(preloads)
            if template is None or template.is_closed:
                template = self._templates[preloads] = TemplateClient(self.limits, preloads, self._dialect)
            return template

    def _forget_parent(self) -> None:
        for template in self._templates.values():
            template.disown()
        self._templates = {}
