"""Docker engines of the tests' own, on private sockets. `.ci/docker` prepares what they need.

Run as a module, this makes the images in the shared engine, whose data stays in the cache folder.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import docker
import pytest

from codeagent.sandbox import DockerRuntime
from tests.support.runtimes import wait_until
from tests.support.windows import ON_WINDOWS, from_linux, skip_on_windows_for_lack_of

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "codeagent-ci", "docker")
ROOT_IMAGE, BASE_IMAGE, OTHER_IMAGE = "codeagent-test-root", "codeagent-test-base", "codeagent-test-other"
NO_LANDLOCK = "no-landlock"  # An OCI runtime: runc, with Landlock struck from the seccomp profile.

_DOCKERFILES = {
    "base": "COPY wheels /wheels\nENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PIP_BREAK_SYSTEM_PACKAGES=1\n"
    "RUN ln -s python3 /usr/bin/python",
    "other": "COPY python /opt/python\nENV PATH=/opt/python/bin:$PATH\nRUN python3 -c 'import pandas'",
}
_RUNC_WITHOUT_LANDLOCK = """#!/bin/sh
for argument; do
    [ "$previous" = --bundle ] && sed -i 's/"landlock_[a-z_]*"/"getpid"/g' "$argument/config.json"
    previous=$argument
done
exec runc "$@"
"""
# Runs an engine until nobody holds the lock file, however its users end. Those who come meanwhile wait for it to stop.
_KEEPER = """
import fcntl, subprocess, sys
with open(sys.argv[1]) as users, subprocess.Popen(sys.argv[2:]) as engine:
    fcntl.flock(users, fcntl.LOCK_EX)
    engine.terminate()
"""


class Engine:
    """Processes that start an engine in the same folder share it. It runs until the last has stopped it, or died."""

    def __init__(self, folder):
        skip_on_windows_for_lack_of("dockerd")
        if not (CACHE / "root.tar").exists() or not shutil.which("dockerd") or os.geteuid() != 0:
            pytest.skip("needs root, and the Docker engine that .ci/docker installs")
        self.folder = folder
        self.address = f"unix://{folder}/socket"
        self._keeper = None
        folder.mkdir(exist_ok=True)

    def start(self):
        import fcntl

        self._users = open(self.folder / "users", "a")  # noqa: SIM115
        fcntl.flock(self._users, fcntl.LOCK_SH)
        with open(self.folder / "log", "a") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            if not self._answers():
                command = [sys.executable, "-c", _KEEPER, self._users.name, "dockerd", "--config-file", self._config()]
                self._keeper = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
                wait_until(self._answers, 60)
            fcntl.flock(log, fcntl.LOCK_UN)
        self.client = docker.DockerClient(self.address)

    def stop(self, *, alone=False):
        """`alone` says that the engine has no other user, so that its end can be awaited for certain."""
        import fcntl

        self.client.close()
        self._users.close()
        if alone:
            self._keeper.wait(60)
        time.sleep(0.1)  # If this was the last user, the keeper now takes the lock, and holds it until the end.
        with open(self._users.name) as users:
            fcntl.flock(users, fcntl.LOCK_SH)

    def import_root_image(self):
        self.client.api.import_image_from_file(str(CACHE / "root.tar"), ROOT_IMAGE)

    def _answers(self):
        with suppress(docker.errors.DockerException), closing(docker.APIClient(self.address)):
            return True
        return False

    def _config(self):
        runc = self.folder / NO_LANDLOCK
        runc.write_text(_RUNC_WITHOUT_LANDLOCK)
        runc.chmod(0o755)
        settings = {
            "hosts": [self.address],
            "data-root": f"{self.folder}/data",
            "exec-root": f"{self.folder}/run",
            "pidfile": f"{self.folder}/pid",
            "runtimes": {NO_LANDLOCK: {"path": str(runc)}},
            "bridge": "none",
            **dict.fromkeys(["iptables", "ip6tables", "ip-forward", "ip-masq"], False),
        }
        (self.folder / "config.json").write_text(json.dumps(settings))
        return self.folder / "config.json"


@cache
def shared_engine():
    engine = Engine(CACHE / "engine")
    engine.start()
    atexit.register(engine.stop)
    return engine


def docker_runtime(**options):
    """A runtime on the shared engine. The shipped images are built on the local base, so nothing is pulled."""
    if options.get("image", "data") in ("data", "slim"):
        options["build_args"] = {"BASE": BASE_IMAGE}
    return DockerRuntime(engine=from_linux("DOCKER") if ON_WINDOWS else shared_engine().address, **options)


def service_image():
    """Builds examples/service. Its base has the table libraries already, to save a minute, and wheels for the rest."""
    images = shared_engine().client.images
    with docker_runtime() as runtime, closing(runtime._engine()) as engine:
        (CACHE / "service" / "Dockerfile").write_text(f"FROM {engine.obtain_image()}\nCOPY wheels /wheels\n")
    base, _ = images.build(path=str(CACHE / "service"), tag="codeagent-test-service-base", rm=True)
    options = {"dockerfile": "examples/service/Dockerfile", "buildargs": {"BASE": base.id}, "forcerm": True}
    return images.build(path=str(Path(__file__).parents[2]), tag="codeagent-test-service", rm=True, **options)[0].id


def _make_images():
    engine = shared_engine()
    if not engine.client.images.list(ROOT_IMAGE):
        engine.import_root_image()
    for name, steps in _DOCKERFILES.items():
        tag = f"codeagent-test-{name}"
        if tag == BASE_IMAGE or not engine.client.images.list(tag):  # The base's wheels follow the requirements.
            (CACHE / name / "Dockerfile").write_text(f"FROM {ROOT_IMAGE}\n{steps}\n")
            engine.client.images.build(path=str(CACHE / name), tag=tag, rm=True)
    for image in ("data", "slim"):
        with docker_runtime(image=image) as runtime:
            runtime.open().close()
    service_image()


if __name__ == "__main__":
    _make_images()
