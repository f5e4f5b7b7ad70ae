"""The wheel, and an install straight from git, each run `ask` far from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.model_server import ModelServer
from tests.support.real_models import SMALL_MODEL, small_model_folder

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_two_packages_and_their_data(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"codeagent", "codeagent_guest"}
    assert {"codeagent/py.typed", "codeagent/__init__.pyi", "codeagent/agents/code/report/report.html"} <= set(names)
    assert any(name.endswith("Dockerfile") for name in names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_ask_outside_the_checkout(source, wheel, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    venv.create(home := tmp_path / "venv", symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    target = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", packages, target], check=True)
    # The dependencies are borrowed. A folder named in a .pth file has its own .pth files ignored, the checkout's too.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "sales.csv").write_text("shop,amount\nnorth,3\nsouth,4\n")

    def run(*arguments, env=None):
        command = [home / "bin/python", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run("-c", "import codeagent_guest as guest; print(guest.__file__)").startswith(str(packages))
    with ModelServer("```python\nresult = df.amount.sum()\n```") as server:
        answer = run(packages / "bin/codeagent", "ask", "Total?", "sales.csv", "--json", env=os.environ | server.env)
    assert json.loads(answer) == 7


@pytest.mark.timeout(600)
def test_the_demo_is_answered_rightly_by_the_real_model():
    import pandas as pd

    small_model_folder()
    done = subprocess.run(
        ["make", "--no-print-directory", "demo"], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    assert "toy-sized" in done.stdout
    assert SMALL_MODEL in done.stdout
    assert float(done.stdout.split()[-1]) == pytest.approx(pd.read_csv(ROOT / "examples/rides.csv").price.mean())
