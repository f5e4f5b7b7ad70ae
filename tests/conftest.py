import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.drivers import DRIVERS
from tests.support.runtime_fixtures import pytest_collection_modifyitems, runtime, runtime_name  # noqa: F401
from tests.support.windows import EXCUSE, ON_WINDOWS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=20 if ON_WINDOWS else 100,  # Wine is slow.
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["sync", "stream_async"] if ON_WINDOWS else DRIVERS)
def driver(request):
    """Runs one test body through the sync and the async driver, streamed and not. Wine is slow, so it gets two."""
    return DRIVERS[request.param]


@pytest.fixture(autouse=True)
def _no_default_model(monkeypatch):
    monkeypatch.delenv("CODEAGENT_MODEL", raising=False)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a timeout or a server."""
    return os.cpu_count() + 1


def pytest_collection_finish():
    gc.freeze()  # Or each full garbage collection would spend a second on the tests and the libraries they import.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """CI installs every real component, so a skip there hides a gap. Only two reasons are accepted."""
    is_excused = report.skipped and any(reason in str(report.longrepr) for reason in ("outside cases", EXCUSE))
    if report.skipped and os.environ.get("CODEAGENT_TESTS_MUST_RUN") and not is_excused:
        report.outcome, report.longrepr = "failed", f"This test must not be skipped here: {report.longrepr}"
    return report
