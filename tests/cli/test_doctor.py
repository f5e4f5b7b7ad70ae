import re
import socket
import tomllib
from pathlib import Path

import pytest

from codeagent.cli import doctor
from codeagent.core.errors import SandboxError
from codeagent.sandbox import DockerRuntime, LandlockRuntime
from tests.support.cli import codeagent
from tests.support.docker_engine import docker_runtime, shared_engine
from tests.support.windows import windows_lacks


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    for name in ("CODEAGENT_MODEL", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def rows(text):
    return {name: (mark, detail) for mark, name, detail in re.findall(r"^  (yes|no) +(\S+) +(.*)", text, re.M)}


@windows_lacks("Landlock")
def test_it_says_what_runs_and_how_to_get_the_rest(monkeypatch):
    monkeypatch.setitem(doctor.EXTRAS, "data", ("pandas", "no_such_package"))
    ended = codeagent("doctor")
    found = rows(ended.out)
    assert ended.code == 0 and "the default: landlock" in ended.out
    assert [found[name][0] for name in ("landlock", "restricted", "docker", "store")] == ["yes", "yes", "no", "yes"]
    assert "DOCKER_HOST" in found["docker"][1] and "OPENAI_API_KEY" in found["openai"][1]
    assert found["data"] == ("no", 'Lacks no_such_package. In your clone of codeagent, run: pip install ".[data]"')


@pytest.mark.parametrize(("model", "mark"), [("compatible:m", "yes"), ("anthropic:m", "no"), ("canary-key", "no")])
def test_it_prints_no_key_and_calls_no_model(monkeypatch, model, mark):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("CODEAGENT_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}/canary")
        monkeypatch.setenv("CODEAGENT_MODEL", model)
        monkeypatch.setenv("OPENAI_API_KEY", "canary")
        monkeypatch.setenv("GOOGLE_API_KEY", "canary\nkey")
        ended = codeagent("doctor")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "canary" not in ended.out + ended.err
    assert (rows(ended.out)["default"][0], rows(ended.out)["openai"][0]) == (mark, "yes")


@pytest.fixture
def no_landlock(monkeypatch):
    def fail(_):
        raise SandboxError("No Landlock.")

    monkeypatch.setattr(LandlockRuntime, "_start", fail)
    monkeypatch.setattr("codeagent.sandbox.restricted.runtime._kernel_has_landlock", lambda: False)


def test_without_landlock_the_default_is_docker(no_landlock, monkeypatch):
    monkeypatch.setattr("codeagent.sandbox.DockerRuntime", docker_runtime)
    ended = codeagent("doctor")
    assert ended.code == 0 and "the default: docker" in ended.out
    assert [rows(ended.out)[name][0] for name in ("landlock", "docker", "restricted")] == ["no", "yes", "yes"]


def test_it_fails_where_nothing_isolates(no_landlock):
    ended = codeagent("doctor")
    assert ended.code == 4 and "weaker" in rows(ended.out)["restricted"][1] and "--runtime restricted" in ended.err


def test_it_runs_code_in_docker_but_builds_no_image(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", shared_engine().address)
    assert not DockerRuntime().has_image()  # The tests' own is built on another base.
    assert "built at first use" in rows(codeagent("doctor").out)["docker"][1]
    assert not DockerRuntime().has_image()
    monkeypatch.setattr("codeagent.sandbox.DockerRuntime", docker_runtime)
    assert "no host files" in rows(codeagent("doctor").out)["docker"][1]


def test_every_extra_for_users_is_listed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert doctor.EXTRAS.keys() == project["optional-dependencies"].keys() - {"dev", "bench"}
