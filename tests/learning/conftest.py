from tests.support.databases import postgres_url, store, store_url  # noqa: F401
