import pytest

from tests.support.docker_engine import shared_engine


@pytest.fixture
def client():
    return shared_engine().client
