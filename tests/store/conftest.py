from tests.support.databases import postgres_url, store, store_url  # noqa: F401
from tests.support.threads import history, keeper, redis_url  # noqa: F401
