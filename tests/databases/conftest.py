from functools import cache

import pytest

from tests.support.databases import mariadb_url, postgres_url  # noqa: F401
from tests.support.shops import KINDS, new_shop


@pytest.fixture(scope="session")
def shops(request, tmp_path_factory):
    """Gives the shop of a kind. Tests share it, so they leave it as it is."""
    return cache(lambda kind: new_shop(kind, request, tmp_path_factory.mktemp("shop")))


@pytest.fixture(params=KINDS)
def shop(request, shops):
    return shops(request.param)
