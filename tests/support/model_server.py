"""A model server on loopback that speaks every dialect, follows a script, and notices when a client hangs up.

    with ModelServer(Status(500), "Hello") as server:
        assert ChatAgent(model=server.model()).answer("Hi") == "Hello"

Each request takes the next step of the script, and the last step repeats. A step is a string, a `Say`, one of the
faults below, or a function from the `Received` request to one of those. For a child process, pass `server.env`.
"""

import json
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from codeagent.models import get_model
from tests.support import model_replies
from tests.support.model_replies import Say

HTTP_PROVIDERS = ("compatible", "ollama", "openai", "anthropic", "google")
PATIENCE = 60
_DIALECTS = {
    "/chat/completions": model_replies.chat,
    "/api/chat": model_replies.ollama,
    "/responses": model_replies.responses,
    "/messages": model_replies.anthropic,
    "enerateContent": model_replies.gemini,
}


@dataclass(frozen=True)
class Status:
    """Any status and body. A body that is not bytes is sent as JSON."""

    status: int
    body: object = field(default_factory=lambda: {"error": {"message": "Scripted failure."}})
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Events:
    """These events exactly, framed as the dialect's stream."""

    events: list


@dataclass
class Raw:
    """These bytes in place of a reply."""

    data: bytes
    hangs_up: bool = True


@dataclass(frozen=True)
class Reset:
    """Reset the connection without a reply."""


@dataclass(frozen=True)
class Stall:
    """Say nothing until the client hangs up. A stream first gets `text`, if any."""

    text: str = ""


@dataclass(frozen=True)
class Trickle:
    """Send white space for ever."""


@dataclass(frozen=True)
class Cut:
    """Send half of the reply, and then end the body as if it were whole."""

    text: str = "This reply will be cut off before its end."


HTML = Status(200, b"<html><h1>Sign in to this network</h1></html>", {"content-type": "text/html"})


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict
    body: dict
    client_port: int


class ModelServer:
    def __init__(self, *script, tls=None):
        self.requests = []
        self.hangups = 0
        self._script = script or ("Hello",)
        self._changed = threading.Condition()
        self._connections = []
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.port = self._http.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.env = {"CODEAGENT_MODEL": "compatible:test", "CODEAGENT_BASE_URL": f"{self.url}/v1"}

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self.drop_connections()

    def model(self, provider="compatible", name="test", **options):
        """A model that calls this server, and retries without a pause."""
        url = self.url if provider in ("ollama", "anthropic", "google") else f"{self.url}/v1"
        return get_model(f"{provider}:{name}", **{"base_url": url, "backoff": 0, **options})

    def drop_connections(self):
        for connection in self._connections:
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def say_unasked(self, data):
        self._connections[-1].sendall(data)

    def wait_for_requests(self, count=1):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.requests) >= count, PATIENCE), "no request came"

    def wait_for_hangups(self, count=1):
        """Wait until that many clients have left a `Stall` or a `Trickle`."""
        with self._changed:
            assert self._changed.wait_for(lambda: self.hangups >= count, PATIENCE), "the client is still connected"

    def _next_step(self, request):
        with self._changed:
            step = self._script[min(len(self.requests), len(self._script) - 1)]
            self.requests.append(request)
            self._changed.notify_all()
        step = step(request) if callable(step) else step
        return Say(step) if isinstance(step, str) else step

    def _note_hangup(self):
        with self._changed:
            self.hangups += 1
            self._changed.notify_all()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.owner._connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.model = body.get("model", "test")
        self.streaming = body.get("stream") or "streamGenerateContent" in self.path
        self._perform(self.server.owner._next_step(Received(self.path, headers, body, self.client_address[1])))

    def _perform(self, step):
        match step:
            case Say() if self.streaming:
                self._stream(self._render(step)[1])
            case Say():
                self._send(Status(200, self._render(step)[0]))
            case Status():
                self._send(step)
            case Events():
                self._stream(step.events)
            case Cut():
                whole, events = self._render(Say(step.text))
                if self.streaming:
                    self._stream(events[: len(events) // 2])
                else:
                    self._send(Status(200, json.dumps(whole).encode()[:100]))
            case Raw():
                self.wfile.write(step.data)
                self.close_connection = step.hangs_up
            case Reset():
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.rfile.close()
                self.connection.close()
                self.close_connection = True
            case Stall() | Trickle():
                with suppress(OSError):
                    self._hold(step)
                self.close_connection = True
                self.server.owner._note_hangup()

    def _hold(self, step):
        if isinstance(step, Trickle):
            self._stream([], end=False)
            while not threading.Event().wait(0.01):
                self._chunk(b" \n")
        if self.streaming and step.text:
            self._stream(self._render(Say(step.text))[1][:-2], end=False)
        self.connection.recv(1)

    def _render(self, say):
        return next(render for path, render in _DIALECTS.items() if path in self.path)(say, self.model)

    def _send(self, step):
        body = step.body if isinstance(step.body, bytes) else json.dumps(step.body).encode()
        self._head(step.status, {"content-type": "application/json", "content-length": len(body), **step.headers})
        self.wfile.write(body)

    def _stream(self, events, end=True):
        by_line = self.path.endswith("/api/chat")
        content_type = "application/x-ndjson" if by_line else "text/event-stream"
        self._head(200, {"content-type": content_type, "transfer-encoding": "chunked"})
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = json.dumps(event, ensure_ascii=False)
            self._chunk((f"{data}\n" if by_line else f"{name}data: {data}\n\n").encode())
        if end:
            if self.path.endswith("/chat/completions"):
                self._chunk(b"data: [DONE]\n\n")
            self._chunk(b"")

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
