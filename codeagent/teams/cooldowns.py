"""Who has had an intervention lately: in a store, which processes share, or else in memory."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from codeagent.store import Store

_OWNER = "(cooldowns)"


class Cooldowns:
    def __init__(self, seconds: float, store: Store | None) -> None:
        self.seconds = seconds
        self._store = store
        self._running: dict[tuple[str | None, str], tuple[float, int]] = {}  # Its end and rank, the soonest end first.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cooldowns, (self.seconds, self._store)

    def start(self, scope: str | None, name: str, rank: int) -> bool:
        """False if one of this rank or a higher one is running."""
        if self._store and self.seconds:
            return self._start_in(self._store, scope, name, rank)
        with self._lock:
            key, now = (scope, name), time.monotonic()
            while self._running and self._running[oldest := next(iter(self._running))][0] <= now:
                del self._running[oldest]
            if key in self._running and self._running[key][1] >= rank:
                return False
            self._running.pop(key, None)
            self._running[key] = now + self.seconds, rank
            return True

    def _start_in(self, store: Store, scope: str | None, name: str, rank: int) -> bool:
        """A cooldown is a named state with no calls. Its two numbers are its rank, and its start in milliseconds."""
        from codeagent.store.tables import scope_key, states

        database, key = store.database, {"scope": scope_key(scope), "proxy": _OWNER, "name": name}
        now, ranks, starts = database.now * 1000, states.c.answered, states.c.tickets
        started = {"answered": rank, "tickets": now.cast(starts.type)}
        start = database.insert(states).values(key | started)
        start = start.on_conflict_do_update(
            index_elements=list(key), set_=started, where=(ranks < rank) | (starts <= now - self.seconds * 1000)
        )
        with database.connect() as connection:
            return connection.execute(start.execution_options(preserve_rowcount=True)).rowcount > 0
