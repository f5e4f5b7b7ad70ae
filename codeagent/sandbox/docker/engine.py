"""All that is asked of the Docker engine: images, and containers with the settings that lock them down."""

from __future__ import annotations

import hashlib
import io
import json
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import docker

from codeagent.core.errors import SandboxError
from codeagent.core.text import clip, printable
from codeagent.sandbox.libraries import GUEST_ENVIRONMENT, library_settings
from codeagent.sandbox.limits import MB, SandboxLimits
from codeagent_guest.container.messages import HOME

LABEL = "codeagent.sandbox"
DEFAULT_CPUS = 4

log = logging.getLogger("codeagent")

_NOBODY = 65534
_ABANDONED_SECONDS = 600
# Room for the relay, the templates, and what a sandbox takes before the watchdog stops it.
_SPARE_MB, _SPARE_MB_EACH, _SPARE_PROCESSES_EACH = 512, 64, 32

_SHIPPED = ("data", "slim")
_PROGRESS = ("Step ", "Collecting ", "Processing ", "Installing ", "Pulling from ", "Pull complete")


class ImageSpec(NamedTuple):
    image: str
    packages: tuple[str, ...]
    build_args: dict[str, str]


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


class DockerEngine:
    def __init__(
        self, address: str | None, spec: ImageSpec, limits: SandboxLimits, cpus: float | None, oci_runtime: str | None
    ) -> None:
        self.limits = limits
        self.spec = spec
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
        self._cpus = min(cpus or DEFAULT_CPUS, facts["NCPU"])
        self._caps_cpus = self._cpus < facts["NCPU"]  # Some engines refuse even a cap that would change nothing.
        self._must_cap_cpus = cpus is not None

    def has_image(self) -> bool:
        with _reporting("The Docker engine could not list its images"):
            return self._exists(self._base_name())

    def obtain_image(self) -> str:
        """The image's name. What is built is tagged by a digest of its inputs, and so built once."""
        with _reporting(f"The Docker engine could not provide the image {self.spec.image}"):
            if not self._exists(base := self._base_name()):
                if self.spec.image in _SHIPPED:
                    self._build(base, path=str(_dockerfiles() / self.spec.image))
                else:
                    _follow(f"Pulling the image {base}", self._api.pull(base, stream=True, decode=True))
            return self._with_packages(base) if self.spec.packages else base

    def create(self, image: str, command: list[str], capacity: int) -> str:
        """A container with room for `capacity` sandboxes. The engine closes its input when the attached host goes."""
        try:
            return self._create(image, command, capacity, self._caps_cpus)
        except SandboxError as error:
            if "NanoCPUs can not be set" not in error.message:
                raise
        problem = f"The Docker engine cannot cap a container at {self._cpus:g} CPUs. Give it the cpu cgroup controller"
        if self._must_cap_cpus:
            raise SandboxError(f"{problem}, or leave out cpus=.")
        if self._caps_cpus:
            self._caps_cpus = False
            log.warning("%s. Until then, sandboxes may use all its CPUs for as long as their time limit.", problem)
        return self._create(image, command, capacity, caps_cpus=False)

    def _create(self, image: str, command: list[str], capacity: int, caps_cpus: bool) -> str:
        with _reporting("The Docker engine could not create a container"):
            container = self._api.create_container(
                image,
                entrypoint=command,
                user=f"{_NOBODY}:{_NOBODY}",
                working_dir="/",
                environment=GUEST_ENVIRONMENT
                | library_settings(self.limits.threads, self.limits.memory_mb, self._cpus),
                use_config_proxy=False,  # A proxy's address may hold a password.
                stdin_open=True,
                labels=[LABEL],
                healthcheck={"test": ["NONE"]},
                stop_signal="SIGKILL",
                host_config=self._host_config(capacity, caps_cpus),
            )
        return str(container["Id"])

    def attach(self, container: str, *names: str) -> Stream:
        with _reporting("The Docker engine could not attach to a container"):
            return Stream(self._api, container, *names)

    def start(self, container: str) -> None:
        with _reporting(f"A container of {self.spec.image} could not start. It needs python3, 3.11 or later"):
            self._api.start(container)

    def remove(self, container: str) -> None:
        """An engine that is down removes the container when it comes back."""
        with suppress(docker.errors.DockerException, OSError):
            try:
                self._api.remove_container(container, v=True, force=True)
            except docker.errors.APIError:  # The container has stopped, and the engine is already removing it.
                self._api.wait(container, timeout=self._api.timeout, condition="removed")

    def remove_abandoned(self) -> None:
        """Remove containers that were created but never started, because their host died in between."""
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

    def _base_name(self) -> str:
        if (name := self.spec.image) not in _SHIPPED:
            return name
        return self._tag(name, [file.read_bytes() for file in sorted((_dockerfiles() / name).iterdir())])

    def _with_packages(self, base: str) -> str:
        install = ["python3", "-m", "pip", "install", "--no-cache-dir", *sorted(self.spec.packages)]
        declarations = "".join(f"ARG {name}\n" for name in self.spec.build_args)
        # RUN is given a JSON list, so that no shell reads the requirements.
        dockerfile = f"FROM {base}\n{declarations}USER 0\nRUN {json.dumps(install)}\n".encode()
        tag = self._tag("packages", [dockerfile, self._api.inspect_image(base)["Id"].encode()])
        if not self._exists(tag):
            self._build(tag, fileobj=io.BytesIO(dockerfile))
        return tag

    def _tag(self, name: str, inputs: list[bytes]) -> str:
        digest = hashlib.sha256(repr([inputs, sorted(self.spec.build_args.items())]).encode()).hexdigest()
        return f"codeagent-{name}:{digest[:16]}"

    def _exists(self, image: str) -> bool:
        with suppress(docker.errors.NotFound):
            return bool(self._api.inspect_image(image))
        return False

    def _build(self, tag: str, **source: Any) -> None:
        arguments = dict(self.spec.build_args)
        events = self._api.build(tag=tag, buildargs=arguments, rm=True, forcerm=True, decode=True, **source)
        _follow(f"Building the sandbox image {tag}", events)

    def _host_config(self, capacity: int, caps_cpus: bool) -> Any:
        # Each sandbox has its own files and its copies of shared paths, and the kernel counts both as memory.
        scratch_mb = capacity * (2 * self.limits.disk_mb + _SPARE_MB_EACH)
        memory = (_SPARE_MB + capacity * self.limits.memory_mb + scratch_mb) * MB
        return self._api.create_host_config(
            network_mode="none",
            ipc_mode="none",
            read_only=True,
            tmpfs={HOME: f"size={scratch_mb}m,mode=1777"},  # Podman refuses uid= and gid=. There is no other user.
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            mem_limit=memory,
            memswap_limit=memory,
            nano_cpus=int(self._cpus * 1e9) if caps_cpus else None,
            pids_limit=min(capacity * (self.limits.threads + _SPARE_PROCESSES_EACH), 2**22),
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


def _dockerfiles() -> Path:
    """The shipped images' folder: in the wheel, or else at the top of the checkout."""
    here = Path(__file__).parent
    return here / "dockerfiles" if (here / "dockerfiles").is_dir() else here.parents[2] / "images"


def _follow(work: str, events: Iterable[dict[str, Any]]) -> None:
    """Show the main steps on standard error, and raise with the last of the log if the work fails."""
    print(f"{work}. This happens once, and can take a few minutes.", file=sys.stderr)
    last: deque[str] = deque(maxlen=8)
    for event in events:
        if "error" in event:
            raise SandboxError(printable("\n".join([f"{work} failed: {event['error']}", *last])))
        text = (event.get("stream") or event.get("status") or "").replace("\x1b[91m", "").replace("\x1b[0m", "")
        for line in filter(str.strip, text.splitlines()):
            last.append(line[:300])
            if line.startswith(_PROGRESS):
                print(f"  {printable(line[:100])}", file=sys.stderr)
