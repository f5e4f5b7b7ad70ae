"""All that is asked of the Docker engine, and the settings that lock a container down."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import docker

from codeagent.core.errors import SandboxError
from codeagent.core.text import clip, printable
from codeagent.sandbox.docker.images import Recipe
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent.sandbox.worker import GUEST_ENVIRONMENT
from codeagent_guest.container.messages import HOME

LABEL = "codeagent.sandbox"

_NOBODY = 65534
_ABANDONED_SECONDS = 600
# Room for the relay, the templates, and what a sandbox takes before the watchdog stops it.
_SPARE_MB, _SPARE_MB_EACH, _SPARE_PROCESSES_EACH = 512, 64, 32


class Stream:
    """A connection to a container's standard input, or to its output and errors.

    Each direction has its own, since neither TLS nor a named pipe is safe to read and write from two threads. The
    SDK's `attach_socket` gives a different kind of object for each transport; the connection's socket is uniform.
    """

    def __init__(self, api: docker.APIClient, container: str, *names: str) -> None:
        response = api.post(
            f"{api.base_url}/v{api.api_version}/containers/{container}/attach",
            params=dict.fromkeys(["stream", *names], 1),
            headers={"Connection": "Upgrade", "Upgrade": "tcp"},
            stream=True,
            timeout=api.timeout,
        )
        response.raise_for_status()
        self._response = response.raw
        self.socket = response.raw.connection.sock

    def close(self) -> None:
        self._response.close()


class Engine:
    def __init__(
        self, address: str | None, recipe: Recipe, limits: SandboxLimits, cpus: float, oci_runtime: str | None
    ) -> None:
        self.limits = limits
        self.recipe = recipe
        self._oci_runtime = oci_runtime
        with _reporting(
            f"No Docker engine answers{f' at {address}' if address else ''}. Start one, or set DOCKER_HOST"
        ):
            self._api = docker.from_env(environment={**os.environ, **({"DOCKER_HOST": address} if address else {})}).api
            facts = self._api.info()
        if facts["OSType"] != "linux":
            raise SandboxError("The Docker engine runs Windows containers. Switch it to Linux containers.")
        if False in (facts.get("MemoryLimit"), facts.get("PidsLimit")):
            raise SandboxError("The Docker engine cannot limit memory and processes. Give it those cgroup controllers.")
        self._cpus = min(cpus, facts["NCPU"])

    def has_image(self) -> bool:
        with _reporting("The Docker engine could not list its images"):
            return self.recipe.has_base(self._api)

    def obtain_image(self) -> str:
        with _reporting(f"The Docker engine could not provide the image {self.recipe.image}"):
            return self.recipe.obtain(self._api)

    def create(self, image: str, command: list[str], places: int) -> str:
        """A container with room for `places` sandboxes. The engine closes its input when the attached host goes."""
        with _reporting("The Docker engine could not create a container"):
            container = self._api.create_container(
                image,
                entrypoint=command,
                user=f"{_NOBODY}:{_NOBODY}",
                working_dir="/",
                environment=GUEST_ENVIRONMENT,
                use_config_proxy=False,  # A proxy's address may hold a password.
                stdin_open=True,
                labels=[LABEL],
                healthcheck={"test": ["NONE"]},
                stop_signal="SIGKILL",
                host_config=self._host_config(places),
            )
        return str(container["Id"])

    def attach(self, container: str, *names: str) -> Stream:
        with _reporting("The Docker engine could not attach to a container"):
            return Stream(self._api, container, *names)

    def start(self, container: str) -> None:
        with _reporting(f"A container of {self.recipe.image} could not start. It needs python3, 3.11 or later"):
            self._api.start(container)

    def remove(self, container: str) -> None:
        """An engine that is down removes the container when it comes back."""
        with suppress(docker.errors.DockerException, OSError):
            try:
                self._api.remove_container(container, v=True, force=True)
            except docker.errors.APIError:  # It has stopped, and the engine is already at it.
                self._api.wait(container, timeout=self._api.timeout, condition="removed")

    def remove_abandoned(self) -> None:
        """A host that died between creating a container and starting it has left an entry, though no process."""
        with suppress(docker.errors.DockerException, OSError):
            for container in self._api.containers(all=True, filters={"label": LABEL, "status": "created"}):
                if container["Created"] < time.time() - _ABANDONED_SECONDS:
                    self.remove(container["Id"])

    def answers(self) -> bool:
        with suppress(docker.errors.DockerException, OSError):
            return bool(self._api.ping())
        return False

    def close(self) -> None:
        self._api.close()

    def _host_config(self, places: int) -> Any:
        # Each sandbox has its own files and its copies of shared paths, and the kernel counts both as memory.
        scratch_mb = places * (2 * self.limits.disk_mb + _SPARE_MB_EACH)
        memory = (_SPARE_MB + places * self.limits.memory_mb + scratch_mb) * MB
        return self._api.create_host_config(
            network_mode="none",
            ipc_mode="none",
            read_only=True,
            tmpfs={HOME: f"size={scratch_mb}m,mode=700,uid={_NOBODY},gid={_NOBODY}"},
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=int(self._cpus * 1e9),
            pids_limit=min(places * (self.limits.threads + _SPARE_PROCESSES_EACH), 2**22),
            init=False,  # As the first process, the relay cannot be stopped from inside.
            auto_remove=True,
            log_config={"type": "none"},  # The output is users' data.
            runtime=self._oci_runtime,
        )


@contextmanager
def _reporting(problem: str) -> Iterator[None]:
    try:
        yield
    except SandboxError:
        raise
    except Exception as error:  # Each of the SDK's transports has errors of its own.
        detail = getattr(error, "explanation", None) or error
        raise SandboxError(f"{problem}. ({printable(clip(str(detail), 600))})") from error
