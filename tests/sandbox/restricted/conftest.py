import pytest

from codeagent.sandbox import RestrictedPythonRuntime
from tests.support.runtimes import started
from tests.support.windows import ON_WINDOWS


@pytest.fixture(scope="session")
def plain():
    """Plain Python, as the oracle."""
    with started("docker" if ON_WINDOWS else "landlock") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def unconfined():
    with started("unconfined") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def confined():
    with started("landlock"), RestrictedPythonRuntime(confined=True) as runtime:
        yield runtime


@pytest.fixture(params=["confined", "unconfined"])
def restricted(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "canary"
    path.write_text("canary-51c9")
    return path
