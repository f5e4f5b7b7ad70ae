"""`Path` symbols, which DockerRuntime copies into the container."""

import os
import random

import pytest

from codeagent.core.errors import ConfigurationError
from codeagent.sandbox import SandboxLimits
from tests.support.docker_engine import docker_runtime
from tests.support.runtimes import run, value_of


@pytest.fixture(scope="module")
def docker():
    with docker_runtime(image="slim", limits=SandboxLimits(disk_mb=8)) as runtime:
        yield runtime


def test_a_folder_arrives_whole_without_what_lies_outside(docker, tmp_path):
    folder = tmp_path / "my data é"
    (folder / "empty").mkdir(parents=True)
    files = {"big": random.Random(0).randbytes(3 * 2**20 + 1), "nothing": b"", "new\nline": b"x"}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (tmp_path / "beside").write_text("secret")
    for name, target in {"alias": folder / "big", "up": folder, "out": tmp_path / "beside", "loop": "loop"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    code = "folder.name, {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}"
    assert value_of(docker, code, folder=folder) == (
        "my data é",
        files | {"alias": files["big"], "up": True, "empty": True},
    )


def test_a_path_keeps_its_own_name(docker, tmp_path):
    (tmp_path / "blob").write_text("a,b")
    (tmp_path / "table.csv").symlink_to("blob")
    (tmp_path / "inner").mkdir()
    code = "file.name, file.read_text(), (parent / 'blob').read_text()"
    symbols = {"file": tmp_path / "table.csv", "parent": tmp_path / "inner" / ".."}
    assert value_of(docker, code, **symbols) == ("table.csv", "a,b", "a,b")


def test_a_copy_is_closed_to_the_other_sandboxes_in_the_container(docker, tmp_path):
    (file := tmp_path / "file").write_text("secret")
    with docker.open({"file": file}) as sandbox:
        inside = sandbox.run("str(file)").value
        for code in ("open(inside)", "import os; os.listdir('/codeagent/shared')"):
            assert run(docker, code, inside=inside).error.type == "PermissionError"


def test_too_much_to_copy_is_refused_at_open(docker, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(5 * 2**20))
    for shared in (tmp_path, [tmp_path / "a", tmp_path / "b"]):
        with pytest.raises(ConfigurationError, match=r"more than 8 MB.*disk_mb"):
            docker.open({"shared": shared})


def test_a_file_that_has_gone_by_the_first_run_is_named(docker, tmp_path):
    (file := tmp_path / "gone.csv").touch()
    with docker.open({"file": file}) as sandbox:
        file.unlink()
        with pytest.raises(ConfigurationError, match=r"gone\.csv"):
            sandbox.run("1")
