"""A runtime's containers, and the threads that talk to the relay in each. Nothing that a relay says is trusted."""

from __future__ import annotations

import io
import itertools
import json
import struct
import threading
import zipfile
from collections import defaultdict, deque
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue

import codeagent_guest
from codeagent.core.errors import SandboxError
from codeagent.core.text import printable
from codeagent.sandbox.docker.engine import DockerEngine, Stream
from codeagent.sandbox.docker.worker import TIMEOUT_SECONDS, ContainerWorker, Copy
from codeagent.sandbox.libraries import libraries_among
from codeagent.sandbox.limits import MB
from codeagent.sandbox.worker import crashed, unforkable
from codeagent_guest.container.messages import CHUNK, HEADER, HOME, MessageKind, Splitter

_ENGINE_FRAME, _STDOUT = struct.Struct(">BxxxI"), 1

# This reads only the guest's archive from standard input, and leaves the rest for the relay.
_BOOTSTRAP = f"""\
import io, json, os, sys, zipfile
if sys.version_info < (3, 11):
    sys.exit("The image has Python %d.%d, and needs 3.11 or later." % sys.version_info[:2])
size, archive = int(sys.argv[1]), b""
while len(archive) < size:
    archive += os.read(0, size - len(archive)) or sys.exit()
zipfile.ZipFile(io.BytesIO(archive)).extractall("{HOME}/guest")
sys.path.insert(0, "{HOME}/guest")
from codeagent_guest.container.relay import main
main(json.loads(sys.argv[2]))
"""

SHARED_CAPACITY = 16  # Sandboxes in a shared container. Its caps are sized for this many.
_SPARES = 2


class Container:
    """A container that starts in the background. With a capacity over one, it serves only confined workers."""

    def __init__(self, engine: DockerEngine, image: str, capacity: int) -> None:
        self.workers: dict[int, ContainerWorker] = {}
        self.libraries: dict[str, str] = {}
        self.confines = False
        self._engine = engine
        self._capacity = capacity
        self._numbers = itertools.count(1)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._streams: list[Stream] = []
        self._is_ready = threading.Event()
        self._ending: str | None = None
        self._errors = b""
        self._thread = threading.Thread(target=self._run, args=(image,), name="codeagent-container", daemon=True)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return not self._ending and len(self.workers) < self._capacity

    @property
    def is_gone(self) -> bool:
        return not self._thread.is_alive()

    def wait_until_ready(self) -> None:
        if not self._is_ready.wait(TIMEOUT_SECONDS):
            self.close(f"The container did not answer within {TIMEOUT_SECONDS} seconds.")
        if self._ending:
            raise SandboxError(self._ending)

    def open(self, preloads: tuple[str, ...]) -> ContainerWorker:
        return self._open(MessageKind.OPEN, " ".join(preloads))

    def close(self, reason: str = "The sandbox's runtime was closed.") -> None:
        """End the workers and have the container removed, without waiting."""
        self._ending = self._ending or reason
        self._outbox.put(None)
        self._is_ready.set()
        for worker in self.workers.copy().values():
            worker.end(crashed(self._ending))

    def wait_until_gone(self) -> None:
        if self._thread is not threading.current_thread():  # The garbage collector may call from any thread.
            self._thread.join(30)

    def disown(self) -> None:
        """Let go of a container that was inherited through a fork, so that it still ends with its real host."""
        for stream in self._streams:
            stream.close()

    def _open(self, kind: MessageKind, details: str) -> ContainerWorker:
        number = next(self._numbers)
        release, open_fork = partial(self._release, number), partial(self._open_fork, number)
        self.workers[number] = worker = ContainerWorker(
            number, self._outbox.put, release, open_fork, self._engine.limits
        )
        worker.send(kind, details.encode())
        if self._ending:
            worker.end(crashed(self._ending))
        return worker

    def _open_fork(self, parent: int, ticket: int) -> ContainerWorker:
        if self._capacity == 1:
            raise unforkable("it has a container to itself, where nothing could keep a fork apart from it")
        return self._open(MessageKind.FORK, f"{parent} f{ticket:x}")

    def _release(self, number: int) -> None:
        self.workers.pop(number, None)
        if self._capacity == 1:
            self.close()

    def _run(self, image: str) -> None:
        with ExitStack() as stack:
            try:
                container = self._engine.create(image, self._command(), self._capacity)
                stack.callback(self._engine.remove, container)
                for names in (["stdin"], ["stdout", "stderr"]):  # Before the start, or the first bytes could be lost.
                    self._streams.append(stack.enter_context(closing(self._engine.attach(container, *names))))
                self._engine.start(container)
                threading.Thread(target=self._write, args=(container,), name="codeagent-relay", daemon=True).start()
                self._read()
                self.close(self._ending or self._why_it_stopped())
            except SandboxError as error:
                self.close(error.message)
            except Exception as error:
                self.close(f"The container sent a message that the host cannot read ({type(error).__name__}).")

    def _command(self) -> list[str]:
        settings = {
            "alone_in_container": self._capacity == 1,
            "dialect": "codeagent_guest.executor:PythonDialect",
            "requirements": self._engine.spec.packages,
            "memory_bytes": self._engine.limits.memory_mb * MB,
            "disk_bytes": self._engine.limits.disk_mb * MB,
        }
        return ["python3", "-c", _BOOTSTRAP, str(len(_guest_archive())), json.dumps(settings)]

    def _write(self, container: str) -> None:
        with suppress(Exception):  # The reading thread reports the failure.
            self._streams[0].socket.sendall(_guest_archive())
            while None not in (batch := [self._outbox.get() for _ in range(self._outbox.qsize() or 1)]):
                self._streams[0].socket.sendall(b"".join(filter(None, batch)))
        self._engine.remove(container)

    def _read(self) -> None:
        frames, messages = Splitter(_ENGINE_FRAME), Splitter(HEADER)
        self._streams[1].socket.settimeout(None)
        while data := self._receive():
            for stream, piece in frames.feed(data):
                if stream != _STDOUT:
                    self._errors = (self._errors + piece)[-1000:]
                    continue
                for kind, number, payload in messages.feed(piece):
                    if kind == MessageKind.HELLO and not self._is_ready.is_set():
                        self._take_hello(*json.loads(payload))
                    elif worker := self.workers.get(number):
                        worker.receive(kind, payload)

    def _receive(self) -> bytes:
        with suppress(Exception):  # Each transport has its own way to say that the connection is lost.
            return bytes(self._streams[1].socket.recv(CHUNK))
        return b""

    def _take_hello(self, confines: object, metadata_folders: list[str], added: dict[str, str]) -> None:
        self.confines, self.libraries = confines is True, libraries_among(metadata_folders) | added
        self._is_ready.set()

    def _why_it_stopped(self) -> str:
        if not self._engine.answers():
            return "The Docker engine stopped or restarted, and the sandbox's container with it."
        if self._is_ready.is_set():
            return "The sandbox's container was killed."
        return f"The container stopped as it started. {printable(self._errors.decode(errors='replace'))}".strip()


@cache
def _guest_archive() -> bytes:
    package, archive = Path(codeagent_guest.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as files:
        for path in (*package.rglob("*.py"), *package.rglob("*.js")):
            files.write(path, path.relative_to(package.parent))
    return archive.getvalue()


class ContainerPool:
    """Sandboxes share containers if the first one proves its confinement. Otherwise each gets one, started ahead."""

    def __init__(self, engine: DockerEngine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._containers: list[Container] = []
        self._spares: defaultdict[tuple[str, ...], deque[ContainerWorker]] = defaultdict(deque)
        self._is_closed = False
        try:
            first = self._launch(SHARED_CAPACITY)
            engine.remove_abandoned()
            first.wait_until_ready()
        except BaseException:
            self.close()
            raise
        self.libraries, self.shares_containers = first.libraries, first.confines
        if not self.shares_containers:
            first.close()

    def worker(self, preloads: tuple[str, ...], copies: list[Copy]) -> ContainerWorker:
        # A dead container is noticed only when its worker does not answer. The next try starts a new one.
        for _ in range(3):
            with self._lock:
                worker = (
                    self._in_shared_container(preloads) if self.shares_containers else self._in_own_container(preloads)
                )
            try:
                if worker.copy_in(copies):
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
        for container in with_room[2:]:  # These are left over from a burst of sandboxes.
            if not container.workers:
                container.close()
        return (with_room[0] if with_room else self._launch(SHARED_CAPACITY)).open(preloads)

    def _in_own_container(self, preloads: tuple[str, ...]) -> ContainerWorker:
        spares = self._spares[preloads]
        return spares.popleft() if spares else self._launch(1).open(preloads)

    def _start_spares(self, preloads: tuple[str, ...]) -> None:
        if not self.shares_containers:
            with self._lock:
                while len(self._spares[preloads]) < _SPARES:
                    self._spares[preloads].append(self._launch(1).open(preloads))

    def _drop_spares(self) -> None:
        """Whatever ended one container, such as a restart of the engine, has probably ended the spares too."""
        with self._lock:
            while self._spares:
                for spare in self._spares.popitem()[1]:
                    spare.close()

    def _launch(self, capacity: int) -> Container:
        if self._is_closed:
            raise SandboxError("The runtime was closed while a sandbox was starting.", retryable=True)
        container = Container(self._engine, self._engine.obtain_image(), capacity)
        self._containers = [*(each for each in self._containers if not each.is_gone), container]
        return container
