"""Runs a test on every runtime that it applies to."""

import pytest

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
