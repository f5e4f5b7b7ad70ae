"""Where a served proxy keeps the state of each caller."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from codeagent.agents.proxy.agent import ProxyAgent
from codeagent.agents.proxy.method_agents import MethodAgent
from codeagent.core.errors import ConfigurationError
from codeagent.serve.runs import log

_SERVERS = re.compile("uvicorn|gunicorn|hypercorn|granian|fastapi")
_WORKERS_OPTION = re.compile(r"(?:^|\s)(?:--workers[= ]|-w ?)(\d+)")
_WORKERS_VARIABLES = ("UVICORN_WORKERS", "GRANIAN_WORKERS", "WEB_CONCURRENCY")


def agents_by_caller(proxy: ProxyAgent[Any]) -> Callable[[str | None], Mapping[str, MethodAgent]]:
    if proxy.stateful and (proxy.store is None or proxy.store.database.in_memory):
        advice = f'Give {proxy.name} store=Store("codeagent.db"), or a PostgreSQL URL for several machines.'
        if (workers := _workers()) > 1:
            raise ConfigurationError(f"Each of this server's {workers} workers would have its own state. {advice}")
        warn_once = cache(lambda: log.warning("A restart loses this state, and workers do not share it. %s", advice))

        @cache
        def own_agents(caller: str | None) -> Mapping[str, MethodAgent]:
            if caller is not None:  # With None, a router only looks at the methods.
                warn_once()
            return proxy.method_agents()

        return own_agents
    agents = cache(proxy.state().method_agents if proxy.stateful else proxy.method_agents)
    return lambda caller: agents()  # A stored state goes by the scope of the run, which is the caller.


def _workers() -> int:
    """As far as the command line and the environment tell. A worker inherits both from the server."""
    words = sys.argv[1:] if sys.argv and _SERVERS.search(sys.argv[0]) else []
    given = _WORKERS_OPTION.findall(" ".join([os.environ.get("GUNICORN_CMD_ARGS", ""), *words]))
    counts = [*given[-1:], *(os.environ.get(name, "") for name in _WORKERS_VARIABLES)]
    return next((int(count) for count in counts if count.isdecimal()), 1)
