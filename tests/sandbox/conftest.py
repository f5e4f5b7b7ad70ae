"""One test runs this folder as another user, without the conftest above it."""

import pytest

from codeagent.sandbox import SandboxLimits
from tests.support.runtime_fixtures import pytest_collection_modifyitems, runtime, runtime_name  # noqa: F401
from tests.support.runtimes import started
from tests.support.windows import ON_WINDOWS

# These test Linux's own guards, with names that Windows lacks.
collect_ignore = ["test_confinement.py", "test_landlock.py"] if ON_WINDOWS else []


@pytest.fixture
def limited(runtime_name):  # noqa: F811
    """Makes a runtime with the given limits."""
    made = []

    def make(**limits):
        made.append(started(runtime_name, SandboxLimits(**limits)))
        return made[-1]

    yield make
    for each in made:
        each.close()
