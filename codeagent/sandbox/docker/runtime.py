"""The runtime for any machine that reaches a Docker engine."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING

from codeagent.core.errors import ConfigurationError
from codeagent.sandbox.docker.worker import list_copies
from codeagent.sandbox.limits import SandboxLimits
from codeagent.sandbox.runtime import Runtime
from codeagent.sandbox.worker import Worker
from codeagent_guest.container.messages import COPIES

if TYPE_CHECKING:
    from codeagent.sandbox.docker.container import ContainerPool
    from codeagent.sandbox.docker.engine import DockerEngine


class DockerRuntime(Runtime):
    """Each sandbox is a fresh fork of a warm template, in a container with no network and a read-only root.

    `image` is "data" or "slim", which are built at first use with `build_args`, or any image with Python 3.11 or later.
    `packages` are pip requirements to add to it. `cpus` caps each container; left out, it is 4 if the engine can.
    `oci_runtime` names one that the engine knows, such as gVisor's "runsc". `engine` is an address like `DOCKER_HOST`;
    left out, it is the docker command's.
    """

    def __init__(
        self,
        *,
        image: str = "data",
        packages: Sequence[str] = (),
        build_args: Mapping[str, str] | None = None,
        cpus: float | None = None,
        oci_runtime: str | None = None,
        engine: str | None = None,
        limits: SandboxLimits | None = None,
        max_sandboxes: int | None = None,
    ) -> None:
        super().__init__(limits=limits, max_sandboxes=max_sandboxes)
        _check(image, packages, build_args, cpus)
        self.image = image
        self.packages = tuple(packages)
        self.build_args = dict(build_args or {})
        self.cpus = cpus
        self.oci_runtime = oci_runtime
        self.engine = engine
        self._pool: ContainerPool | None = None

    @property
    def libraries(self) -> Mapping[str, str]:
        return dict(self._started().libraries)

    @property
    def advice(self) -> str:
        return f"Also installed: {', '.join(self.packages)}." if self.packages else ""

    @property
    def shares_containers(self) -> bool:
        """Whether sandboxes are proved to be confined from each other. If not, each gets a container of its own."""
        return self._started().shares_containers

    def has_image(self) -> bool:
        """Whether the engine holds `image` already. Nothing is pulled or built. Raises if no engine answers."""
        with closing(self._engine()) as engine:
            return engine.has_image()

    def _start(self) -> None:
        self._started()

    def _path_inside(self, path: Path) -> PurePath:
        name = path.resolve().name if path.name == ".." else path.name
        return PurePosixPath(COPIES, os.urandom(8).hex(), name)

    def _path_outside(self, paths: Mapping[str, Path], inside: str) -> PurePosixPath:
        parts, depth = inside.split("/"), COPIES.count("/") + 3
        source = paths.get("/".join(parts[:depth]))
        return PurePosixPath(source.as_posix(), *parts[depth:]) if source else PurePosixPath(inside)

    def _check_paths(self, paths: Mapping[str, Path]) -> None:
        list_copies(paths, self.limits.disk_mb)

    def _worker(self, preloads: tuple[str, ...], paths: Mapping[str, Path], *, wait: bool) -> Worker | None:
        # Checking that the container is alive takes a round trip, so no worker can be had without waiting.
        return self._started().worker(preloads, list_copies(paths, self.limits.disk_mb)) if wait else None

    def _stop(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
            if pool:
                self._close_pool()

    def _forget_parent(self) -> None:
        if self._pool:
            self._close_pool.detach()
            self._pool.disown()
        self._pool = None

    def _engine(self) -> DockerEngine:
        from codeagent.sandbox.docker.engine import DockerEngine, ImageSpec

        spec = ImageSpec(self.image, self.packages, self.build_args)
        return DockerEngine(self.engine, spec, self.limits, self.cpus, self.oci_runtime)

    def _started(self) -> ContainerPool:
        from codeagent.sandbox.docker.container import ContainerPool

        with self._lock:
            if self._pool is None:
                self._pool = ContainerPool(self._engine())
                self._close_pool = weakref.finalize(self, self._pool.close)
            return self._pool


def _check(image: object, packages: object, build_args: object, cpus: object) -> None:
    if not (isinstance(image, str) and image.split() == [image]):
        raise ConfigurationError(f'image must be "data", "slim" or the name of an image, not {image!r}.')
    if not isinstance(packages, list | tuple) or not all(isinstance(p, str) and p[:1].isalnum() for p in packages):
        raise ConfigurationError(f"packages must be a list of requirements, such as ['polars>=1'], not {packages!r}.")
    arguments = build_args or {}
    if not isinstance(arguments, Mapping) or not all(
        isinstance(name, str) and name.isidentifier() and isinstance(value, str) for name, value in arguments.items()
    ):
        raise ConfigurationError("build_args must map names to strings, as in {'BASE': 'python:3.12-slim'}.")
    if cpus is not None and (isinstance(cpus, bool) or not isinstance(cpus, int | float) or not cpus >= 0.01):
        raise ConfigurationError(f"cpus must be a number from 0.01 up, not {cpus!r}.")
