import pytest

from codeagent.sandbox import SandboxLimits
from tests.support.restricted import applies
from tests.support.runtimes import RUNTIMES, started


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if applies(item)]


@pytest.fixture(scope="session", params=[*RUNTIMES, "fork"])
def runtime_name(request):
    return request.param


@pytest.fixture(scope="session")
def runtime(runtime_name):
    with started(runtime_name) as runtime:
        yield runtime


@pytest.fixture
def limited(runtime_name):
    """Makes a runtime with the given limits."""
    made = []

    def make(**limits):
        made.append(started(runtime_name, SandboxLimits(**limits)))
        return made[-1]

    yield make
    for runtime in made:
        runtime.close()
