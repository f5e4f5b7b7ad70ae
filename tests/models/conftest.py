import pytest

from codeagent.models.providers import PROVIDERS
from tests.models.calling import CALLS
from tests.support.model_server import HTTP_PROVIDERS


@pytest.fixture(params=CALLS, ids=lambda call: call.__name__)
def call(request):
    return request.param


@pytest.fixture(params=HTTP_PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_real_keys_or_addresses(monkeypatch):
    for each in PROVIDERS.values():
        for variable in filter(None, (each.url_variable, *each.key_variables)):
            monkeypatch.delenv(variable, raising=False)
