"""However a request ends, its work is cancelled once, so that it can clean up."""

import asyncio

import anyio
import pytest
from starlette.requests import ClientDisconnect

from codeagent.serve import http


async def slow_to_clean_up(cleaned):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.05)
        cleaned.set()


def test_work_cleans_up_under_a_middleware_that_cancels_with_anyio():
    async def request():
        cleaned = asyncio.Event()
        with anyio.move_on_after(0.01):
            await http.while_connected(asyncio.Queue().get, slow_to_clean_up(cleaned))
        await asyncio.wait_for(cleaned.wait(), 5)

    asyncio.run(request())


def test_work_cleans_up_if_the_client_leaves_and_a_sign_of_life_then_fails(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE_SECONDS", 0.01)

    async def receive():
        return {"type": "http.disconnect"}

    async def keep_alive():
        raise ConnectionResetError

    async def request():
        cleaned = asyncio.Event()
        with pytest.raises(ClientDisconnect):
            await http.while_connected(receive, slow_to_clean_up(cleaned), keep_alive)
        assert cleaned.is_set()

    asyncio.run(request())
