"""Runs a test on every runtime that it applies to."""

import os
from collections import defaultdict

import pytest

from tests.support.restricted import applies
from tests.support.runtimes import RUNTIMES, started


@pytest.hookimpl(trylast=True)  # After -k has chosen.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if applies(item)]
    if os.environ.get("CODEAGENT_TWO_CASES"):
        items[:] = _first_and_last_cases(items)


def _first_and_last_cases(items):
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    kept = {item for each in cases.values() for item in (each[0], each[-1])}
    return [item for item in items if item in kept]


@pytest.fixture(scope="session", params=[*RUNTIMES, "fork"])
def runtime_name(request):
    return request.param


@pytest.fixture(scope="session")
def runtime(runtime_name):
    with started(runtime_name) as runtime:
        yield runtime
