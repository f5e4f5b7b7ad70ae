"""A stateful proxy whose model works out the stock from the calls that it is shown. As a program, it serves that."""

import json
import socket
import sys
from typing import Protocol

from codeagent import ProxyAgent
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from tests.support.proxies import answer


class Stock(Protocol):
    def receive(self, count: int) -> int:
        """Gives how many are in stock now."""

    def take(self) -> int:
        """Gives how many were in stock before. With 0, nothing is taken."""


def simulate(request):
    stock = result = 0
    for call in (json.loads(message.text) for message in request.messages if message.role == "user"):
        if call["method"] == "receive":
            result = stock = stock + call["arguments"]["count"]
        else:
            result, stock = stock, max(stock - 1, 0)
    return answer(result)


def stock(store, reply=simulate, **options):
    return ProxyAgent(Stock, ScriptedModel(reply), stateful=True, store=store, **options)


def _stall(request):
    print("asked", flush=True)
    sys.stdin.readline()
    return simulate(request)


if __name__ == "__main__":
    store = Store(sys.argv[2], lease_seconds=1)
    if sys.argv[1] == "stall":
        stock(store, _stall).state().create().take()
    else:
        import uvicorn
        from fastapi import FastAPI

        from codeagent.serve import agent_router
        from tests.support.serving import user_header

        app = FastAPI()
        app.include_router(agent_router(stock(store), identity=user_header))
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
