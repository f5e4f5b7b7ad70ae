"""Happy eyeballs (RFC 8305). The standard library has none for blocking calls, and uvloop has none at all."""

from __future__ import annotations

import asyncio
import socket
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import chain, zip_longest

import httpcore2

from codeagent.core.background import in_thread

HEAD_START_SECONDS = 0.25


def connect(host: str, port: int, seconds: float) -> httpcore2.NetworkStream:
    """Connect to whichever of the host's addresses answers first. Each has a head start on the next."""
    deadline = time.monotonic() + seconds
    attempt = partial(httpcore2.SyncBackend().connect_tcp, port=port, timeout=seconds)
    waiting = _addresses(host, port)
    if len(waiting) == 1:
        return attempt(waiting[0])
    running: set[Future[httpcore2.NetworkStream]] = set()
    try:
        while (left := deadline - time.monotonic()) > 0:
            if waiting:
                running.add(in_thread(partial(attempt, waiting.pop(0))))
            for ended in wait(running, min(left, HEAD_START_SECONDS), FIRST_COMPLETED).done:
                running.remove(ended)
                if ended.exception() is None or not (running or waiting):
                    return ended.result()
        raise TimeoutError
    finally:
        for loser in running:
            loser.add_done_callback(_close)


async def connect_async(host: str, port: int) -> socket.socket:
    from aiohappyeyeballs import start_connection

    # The loop's own lookup would queue behind whatever the program runs with `asyncio.to_thread`.
    addresses = await asyncio.wrap_future(in_thread(partial(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)))
    return await start_connection(addresses, happy_eyeballs_delay=HEAD_START_SECONDS)


def _addresses(host: str, port: int) -> list[str]:
    """IPv6 and IPv4 take turns, since it is usually all of one that is broken."""
    by_family: dict[int, list[str]] = {}
    for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        numeric = socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
        by_family.setdefault(family, []).append(numeric[0])
    return list(filter(None, chain(*zip_longest(*by_family.values()))))


def _close(attempt: Future[httpcore2.NetworkStream]) -> None:
    if attempt.exception() is None:
        attempt.result().close()
