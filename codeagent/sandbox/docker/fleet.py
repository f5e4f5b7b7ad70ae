"""A runtime's containers, and which of them a sandbox goes into."""

from __future__ import annotations

import threading
from collections import defaultdict, deque

from codeagent.core.errors import SandboxError
from codeagent.sandbox.docker.container import Container
from codeagent.sandbox.docker.copies import Copy
from codeagent.sandbox.docker.engine import Engine
from codeagent.sandbox.docker.worker import ContainerWorker

PLACES = 16  # In a shared container, whose caps are sized for so many sandboxes.
_SPARES = 2


class Fleet:
    """Sandboxes share containers if the first one proves its confinement. Otherwise each gets one, started ahead."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._containers: list[Container] = []
        self._spares: defaultdict[tuple[str, ...], deque[ContainerWorker]] = defaultdict(deque)
        self._is_closed = False
        try:
            first = self._launch(PLACES)
            engine.remove_abandoned()
            first.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self.libraries, self.shares_containers = first.libraries, first.confines
        if not self.shares_containers:
            first.close()

    def worker(self, preloads: tuple[str, ...], copies: list[Copy]) -> ContainerWorker:
        # A container that has died is found out by asking it, and replaced by asking again.
        for _ in range(3):
            with self._lock:
                worker = self._in_shared_container(preloads) if self.shares_containers else self._alone(preloads)
            try:
                if worker.prepare(copies):
                    self._start_spares(preloads)
                    return worker
            except BaseException:
                worker.close()
                raise
            worker.close()
            self._drop_spares()
        raise SandboxError(f"No sandbox could be started. {worker.cause_of_death().message}", retryable=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for container in self._containers:
            container.close()
        for container in self._containers:
            container.wait_until_gone()
        self._engine.close()

    def disown(self) -> None:
        for container in self._containers:
            container.disown()

    def _in_shared_container(self, preloads: tuple[str, ...]) -> ContainerWorker:
        with_room = [container for container in self._containers if container.has_room]
        for container in with_room[2:]:  # Left over from a burst.
            if not container.workers:
                container.close()
        return (with_room[0] if with_room else self._launch(PLACES)).open(preloads)

    def _alone(self, preloads: tuple[str, ...]) -> ContainerWorker:
        spares = self._spares[preloads]
        return spares.popleft() if spares else self._launch(1).open(preloads)

    def _start_spares(self, preloads: tuple[str, ...]) -> None:
        if not self.shares_containers:
            with self._lock:
                while len(self._spares[preloads]) < _SPARES:
                    self._spares[preloads].append(self._launch(1).open(preloads))

    def _drop_spares(self) -> None:
        """What ended one of them, such as a restart of the engine, has probably ended them all."""
        with self._lock:
            while self._spares:
                for spare in self._spares.popitem()[1]:
                    spare.close()

    def _launch(self, places: int) -> Container:
        if self._is_closed:
            raise SandboxError("The runtime was closed while a sandbox was starting.", retryable=True)
        container = Container(self._engine, self._engine.obtain_image(), places)
        self._containers = [*(each for each in self._containers if not each.is_gone), container]
        return container
