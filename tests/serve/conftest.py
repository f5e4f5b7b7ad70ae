import pytest

from tests.support.databases import postgres_url, store, store_url  # noqa: F401
from tests.support.serving import TRANSPORTS


@pytest.fixture(params=TRANSPORTS.values(), ids=TRANSPORTS.keys())
def ask(request):
    return request.param
