"""A real Podman, and a stand-in for a Docker engine that lacks the cpu controller."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import docker
import pytest

from codeagent.core.errors import ErrorCode, SandboxError
from codeagent.sandbox import DockerRuntime, SandboxLimits
from tests.support.docker_engine import CACHE, ROOT_IMAGE
from tests.support.runtimes import run, value_of, wait_until

CONTAINER = "import os\nos.uname().nodename"
# crun does not run on mixed cgroup versions, and Podman's default ulimits are above those of some machines.
PODMAN_SETTINGS = """
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
"""


def is_listening(path):
    """The socket's file appears before that."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


@pytest.fixture(scope="module")
def podman():
    """The address of a Podman of the tests' own, and a client of it."""
    if not (CACHE / "root.tar").exists() or not shutil.which("podman") or os.geteuid() != 0:
        pytest.skip("needs root, and the Podman that .ci/docker installs")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "conf").write_text(PODMAN_SETTINGS)
        env, address = os.environ | {"CONTAINERS_CONF": f"{folder}/conf"}, f"unix://{folder}/socket"
        command = ["podman", "--root", f"{folder}/data", "--runroot", f"{folder}/run", "--tmpdir", f"{folder}/tmp"]
        subprocess.run([*command, "import", "-q", CACHE / "root.tar", ROOT_IMAGE], env=env, check=True)
        with subprocess.Popen([*command, "system", "service", "--time=120", address], env=env) as service:
            try:
                wait_until(lambda: is_listening(f"{folder}/socket"), 60)
                with closing(docker.APIClient(address)) as client:
                    yield address, client
            finally:
                service.terminate()
                subprocess.run([*command, "rm", "--all", "--force", "--time=0"], env=env, check=False)


def test_podman_runs_sandboxes_that_are_locked_down(podman, tmp_path):
    address, client = podman
    (shared := tmp_path / "note").write_text("hello")
    with DockerRuntime(engine=address, image=ROOT_IMAGE, cpus=1, limits=SandboxLimits(memory_mb=64)) as runtime:
        assert runtime.shares_containers
        with runtime.open({"note": shared}) as sandbox:
            assert sandbox.run("open('own', 'w').write(note.read_text())").value == 5
            facts = client.inspect_container(sandbox.run(CONTAINER).value)
        relay = Path(f"/proc/{facts['State']['Pid']}")
        status = dict(line.split(":\t", 1) for line in (relay / "status").read_text().splitlines())
        mounts = {line.split()[1]: line.split()[3] for line in (relay / "mounts").read_text().splitlines()}
        assert (status["Uid"].split()[0], int(status["CapBnd"], 16), status["NoNewPrivs"]) == ("65534", 0, "1")
        assert mounts["/"].startswith("ro,") and "size=" in mounts["/codeagent"]
        assert run(runtime, "open('/var/tmp/new', 'w')").error.type == "PermissionError"  # Podman makes it writable.
        settings = facts["HostConfig"]
        assert (settings["NetworkMode"], settings["NanoCpus"]) == ("none", 10**9)
        assert settings["Memory"] == settings["MemorySwap"] > 0 and settings["PidsLimit"] > 0
        assert run(runtime, "x = b'x' * 2**28").error.code == ErrorCode.SANDBOX_OOM
        assert value_of(runtime, "1 + 1") == 2
    assert not client.containers(all=True)


def test_no_container_of_podmans_outlives_a_killed_host(podman):
    address, client = podman
    script = f"""
import sys
from codeagent.sandbox import DockerRuntime
runtime = DockerRuntime(image={ROOT_IMAGE!r}, engine={address!r})
print(runtime.open().run("1").value, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() == b"1\n" and client.containers()
        host.kill()

    def are_gone():
        with suppress(docker.errors.APIError):  # It may fail to list a container that is being removed.
            return not client.containers(all=True)

    wait_until(are_gone, 30)


class _WithoutCpuController(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, [] if "/containers/" in self.path else {"ApiVersion": "1.44", "OSType": "linux", "NCPU": 16})

    def do_POST(self):
        settings = json.loads(self.rfile.read(int(self.headers["content-length"])))["HostConfig"]
        self.server.asked.append(settings)
        words = "NanoCPUs can not be set, as your kernel does not support CPU CFS scheduler"
        self._send(*(400, {"message": words}) if settings.get("NanoCpus") else (201, {"Id": "made"}))

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def rootless():
    with HTTPServer(("127.0.0.1", 0), _WithoutCpuController) as server:
        server.asked, server.address = [], f"tcp://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("cpus", "caps", "warnings"), [(None, [4e9, None, None], 1), (math.inf, [None, None], 0)])
def test_the_default_cap_gives_way_aloud(rootless, caplog, cpus, caps, warnings):
    with closing(DockerRuntime(engine=rootless.address, cpus=cpus)._engine()) as engine:
        assert [engine.create("image", ["true"], 1) for _ in range(2)] == ["made", "made"]
    assert [each.get("NanoCpus") for each in rootless.asked] == caps
    assert all(each["Memory"] and each["PidsLimit"] for each in rootless.asked)
    assert caplog.text.count("cannot cap a container at 4 CPUs") == warnings


def test_a_cap_that_was_asked_for_is_kept_or_nothing_runs(rootless):
    with pytest.raises(SandboxError, match="cannot cap a container at 2 CPUs"):
        DockerRuntime(engine=rootless.address, image="any", cpus=2).open()
    assert len(rootless.asked) == 1
