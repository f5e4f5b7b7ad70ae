import pytest

from codeagent.sandbox import SandboxLimits
from tests.support.runtimes import started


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
