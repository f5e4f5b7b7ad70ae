"""Connections that say nothing or read nothing are dropped, and no others."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from codeagent import ChatAgent, Limits
from codeagent.serve import connections
from codeagent.testing import ScriptedModel
from tests.support.runtimes import wait_until
from tests.support.serving import HeldModel, ag_ui_body, mounted, talking

LARGE = 8_000_000  # More than the kernel's buffers hold.


@pytest.fixture(autouse=True)
def _quick_sweeps(monkeypatch):
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.02)


class OnePiece(ScriptedModel):
    async def stream_async(self, request, options):
        yield self.complete(request, options)


def large_replies():
    return ChatAgent(OnePiece(lambda _: "x" * LARGE), limits=Limits(tokens=10**9))


def connected(client):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", client.base_url.port))
    return connection


def post(path, body):
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
    return f"{head}\r\n\r\n{text}".encode()


def send_run(connection, transport):
    if transport != "websocket":
        connection.sendall(post("/run", {"input": "x"}) if transport == "post" else post("/ag-ui", ag_ui_body("x")))
        return
    upgrade = "upgrade: websocket\r\nconnection: upgrade\r\nsec-websocket-version: 13\r\nsec-websocket-key: "
    connection.sendall(f"GET /ws HTTP/1.1\r\nhost: a\r\n{upgrade}{'A' * 22}==\r\n\r\n".encode())
    assert connection.recv(1000).startswith(b"HTTP/1.1 101")
    text = json.dumps({"type": "run", "input": "x"}).encode()
    connection.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text)  # One text frame, with a mask of zeros.


def was_reset(connection):
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


@pytest.mark.parametrize("said", [b"", b"POST /run HT", b"GET / HTTP/1.1\r\nhost: a\r\n\r\nG"])
def test_a_connection_without_a_whole_request_is_closed(monkeypatch, said):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 0.2)
    with mounted(ChatAgent(HeldModel())) as client, connected(client) as connection:
        connection.sendall(said)
        connection.settimeout(0.02)

        def is_closed():
            try:
                connection.sendall(b"T" if said else b"")  # It does not help to send a head slowly.
                return connection.recv(1000) == b""
            except OSError as error:
                return isinstance(error, ConnectionError)

        wait_until(is_closed)


def test_a_long_run_and_a_websocket_are_not_silent(monkeypatch):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 0.5)
    model = HeldModel()
    with mounted(ChatAgent(model)) as client, talking(client) as talk, connected(client) as patient:
        send_run(patient, "post")
        with connected(client) as silent:
            assert silent.recv(1) == b""
        model.go.set()
        assert patient.recv(12) == b"HTTP/1.1 200"
        assert talk.run("x")[-1]["result"]["output"] == "done"


@pytest.mark.parametrize("transport", ["post", "sse", "websocket"])
def test_a_reply_that_nobody_reads_is_dropped(monkeypatch, transport):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.1)
    with mounted(large_replies()) as client, connected(client) as connection:
        send_run(connection, transport)
        wait_until(lambda: was_reset(connection))


def test_too_many_unread_bytes_drop_the_stalled_and_spare_a_slow_reader(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 3600)
    monkeypatch.setattr(connections, "MOST_UNREAD_BYTES", 1)
    with mounted(large_replies()) as client, ExitStack() as stack:
        *stalled, slow = [stack.enter_context(connected(client)) for _ in range(4)]
        for connection in (*stalled, slow):
            send_run(connection, "post")
        received = 0
        while received < LARGE:
            piece = slow.recv(65_536)
            assert piece
            received += len(piece)
            time.sleep(0.005)
        for connection in stalled:
            wait_until(lambda connection=connection: was_reset(connection))
