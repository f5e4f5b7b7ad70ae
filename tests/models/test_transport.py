import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ErrorCode, ModelError
from codeagent.core.messages import Message
from codeagent.core.model import ModelRequest
from codeagent.models import get_model, receiver, transport
from tests.models.calling import HELLO, complete, complete_async, options, stream, stream_async
from tests.support.model_server import HTML, Cut, ModelServer, Raw, Reset, Stall, Status, Trickle
from tests.support.windows import ON_WINDOWS, windows_lacks


def echo(request):
    return request.body["messages"][-1]["content"]


def saying(text):
    return ModelRequest((Message.user(text),))


@pytest.mark.parametrize("fault", [Reset(), Cut(), HTML, Status(200, b""), Status(200, {}), Status(502, b"<html>")])
def test_a_broken_reply_is_retryable_and_the_next_call_works(provider, call, fault):
    with ModelServer(fault, "Hello") as server:
        model = server.model(provider)
        with pytest.raises(ModelError) as caught:
            call(model)
        assert caught.value.retryable
        assert call(model).text == "Hello"
        assert len(server.requests) == 2


@pytest.mark.parametrize("fault", [Stall(), Stall("Half a reply"), Trickle()])
def test_the_deadline_bounds_the_whole_call(call, fault):
    with ModelServer(fault) as server:
        with pytest.raises(ModelError) as caught:
            call(server.model(), seconds=0.15)
        assert (caught.value.code, caught.value.retryable) == (ErrorCode.LLM_TIMEOUT, True)
        server.wait_for_hangups(len(server.requests))


def test_the_timeout_option_ends_a_stall(call):
    with ModelServer(Stall("Half a reply")) as server, pytest.raises(ModelError) as caught:
        call(server.model(timeout=0.1), seconds=float("inf"))
    assert caught.value.code == ErrorCode.LLM_TIMEOUT


def test_cancelling_from_another_thread_hangs_up(call):
    cancel = CancelSignal()
    with ModelServer(Stall()) as server, ThreadPoolExecutor() as threads:
        result = threads.submit(call, server.model(), cancel=cancel, seconds=600)
        server.wait_for_requests()
        cancel.set()
        with pytest.raises(ModelError, match="cancelled"):
            result.result(60)
        server.wait_for_hangups()


def test_a_call_that_is_already_cancelled_sends_nothing(call):
    cancel = CancelSignal()
    cancel.set()
    with ModelServer() as server:
        call(server.model())
        with pytest.raises(ModelError, match="cancelled"):
            call(server.model(), cancel=cancel)
        assert len(server.requests) == 1


def test_cancelling_a_task_hangs_up():
    async def main(server):
        task = asyncio.create_task(server.model().complete_async(HELLO, options(600)))
        await asyncio.to_thread(server.wait_for_requests)
        task.cancel()
        await asyncio.to_thread(server.wait_for_hangups)
        assert task.cancelled()

    with ModelServer(Stall()) as server:
        asyncio.run(main(server))


def test_ctrl_c_hangs_up(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with ModelServer(Stall()) as server:
        main = threading.get_ident()
        interrupt = signal.raise_signal if ON_WINDOWS else lambda number: signal.pthread_kill(main, number)
        threading.Thread(target=lambda: (server.wait_for_requests(), interrupt(signal.SIGINT))).start()
        with pytest.raises(KeyboardInterrupt):
            complete(server.model(), seconds=600)
        server.wait_for_hangups()


def test_closing_a_stream_hangs_up(provider):
    async def read_one(model):
        deltas = model.stream_async(HELLO, options(600))
        assert (await anext(deltas)).text == "Half"
        await deltas.aclose()
        await asyncio.to_thread(server.wait_for_hangups, 2)

    with ModelServer(Stall("Half a reply")) as server:
        deltas = server.model(provider).stream(HELLO, options(600))
        assert next(deltas).text == "Half"
        deltas.close()
        server.wait_for_hangups()
        asyncio.run(read_one(server.model(provider)))


def test_a_server_that_is_down_is_named(call):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelError, match=url) as caught:
            call(get_model("ollama:x", base_url=url))
    assert caught.value.retryable


def test_an_endless_reply_is_refused(call, monkeypatch):
    monkeypatch.setattr(receiver, "LARGEST_REPLY", 1000)
    with ModelServer("x" * 2000) as server, pytest.raises(ModelError, match="max_tokens"):
        call(server.model())


def test_a_large_request_and_reply_arrive_whole():
    text = "é😀\u2028\ud800" * 100_000
    with ModelServer(echo) as server:
        assert complete(server.model(), saying(text)).text == complete_async(server.model(), saying(text)).text == text


def test_connections_are_reused_and_one_that_the_server_closed_is_replaced():
    async def three_calls(model):
        for _ in range(2):
            await model.complete_async(HELLO, options())
        server.drop_connections()
        await asyncio.sleep(0.05)
        await model.complete_async(HELLO, options())

    with ModelServer() as server:
        complete(server.model())
        stream(server.model("anthropic"))
        server.drop_connections()
        complete(server.model())
        asyncio.run(three_calls(server.model()))
    ports = [request.client_port for request in server.requests]
    assert ports[0] == ports[1] != ports[2]
    assert ports[3] == ports[4] != ports[5]


def test_each_request_on_a_connection_has_its_own_key_path_and_length():
    asked = [("ada", "/v1", "Hi"), ("ada", "/v1", "Hi again"), ("bob", "/v1", "Hi"), ("bob", "/other/v1", "Hi")]
    with ModelServer(echo) as server:
        for key, path, text in asked:
            model = server.model(api_key=key, base_url=server.url + path, headers={"Content-Length": "1"})
            assert model.complete(saying(text), options()).text == text
    assert len({request.client_port for request in server.requests}) == 1
    assert [(request.headers["authorization"], request.path) for request in server.requests] == [
        (f"Bearer {key}", f"{path}/chat/completions") for key, path, _ in asked
    ]


def test_a_connection_that_the_request_asked_to_close_is_not_kept():
    with ModelServer() as server:
        complete(server.model(headers={"Connection": "close"}))
        assert not transport._blocking_connections._idle.get(server.url)


@windows_lacks("uvloop")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_model_is_called_on_uvloop(host):
    async def two_calls(model):
        return [(await model.complete_async(saying(text), options())).text for text in "ab"]

    with ModelServer(echo) as server:
        model = server.model(base_url=f"http://{host}:{server.port}/v1")
        assert pytest.importorskip("uvloop").run(two_calls(model)) == ["a", "b"]
    assert len({request.client_port for request in server.requests}) == 1


def test_connecting_does_not_wait_for_the_loops_own_threads():
    async def call(model):
        loop, done = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, done.wait)
        try:
            return await model.complete_async(saying("a"), options())
        finally:
            done.set()

    with ModelServer(echo) as server:
        assert asyncio.run(call(server.model())).text == "a"


def test_a_connection_that_has_been_idle_too_long_is_not_reused(monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 0)
    with ModelServer() as server:
        complete(server.model())
        complete(server.model())
    first, second = (request.client_port for request in server.requests)
    assert first != second


def test_threads_and_their_loops_get_their_own_replies():
    def ask(number):
        return (complete, complete_async, stream, stream_async)[number % 4](model, saying(str(number))).text

    with ModelServer(echo) as server, ThreadPoolExecutor(16) as threads:
        model = server.model()
        assert list(threads.map(ask, range(200))) == [str(number) for number in range(200)]


def test_a_finished_loop_leaves_no_connection():
    with ModelServer() as server:
        for _ in range(3):
            complete_async(server.model())
        assert not [
            each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == server.port
        ]


@windows_lacks("fork")
def test_a_fork_makes_its_own_connection():
    code = """import os
from codeagent.models import get_model
from tests.models.calling import complete
complete(get_model())
if os.fork() == 0:
    os._exit(complete(get_model()).text != "Hello")
assert os.wait()[1] == 0
complete(get_model())"""
    with ModelServer() as server:
        subprocess.run([sys.executable, "-c", code], env=os.environ | server.env, check=True)
    before, child, after = (request.client_port for request in server.requests)
    assert before == after != child


REPLY = b'{"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}'
SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(REPLY), REPLY)


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + SIZED,
        b"HTTP/1.0 200 OK\n\n" + REPLY,
        SIZED.replace(b"OK", b"OK\r\nConnection: close"),
        SIZED + SIZED.replace(b"Hello", b"Stale"),
    ],
    ids=["hints", "ends with the connection", "asks to close", "two replies"],
)
def test_an_unusual_reply_is_read_and_leaves_nothing_for_the_next_call(reply):
    async def twice(model):
        first = await model.complete_async(HELLO, options())
        return [first.text, (await model.complete_async(HELLO, options())).text]

    with ModelServer(Raw(reply, hangs_up=b"Length" not in reply)) as server:
        assert asyncio.run(twice(server.model())) == ["Hello", "Hello"]
        assert [complete(server.model()).text for _ in range(2)] == ["Hello", "Hello"]


@pytest.mark.parametrize(
    "reply",
    [b"", b"SSH-2.0\r\n\r\n", SIZED[:-1], b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 50_000],
    ids=["nothing", "another protocol", "cut", "endless head"],
)
def test_what_is_no_whole_reply_is_a_failed_connection(call, reply):
    with ModelServer(Raw(reply)) as server, pytest.raises(ModelError, match="The connection to") as caught:
        call(server.model())
    assert caught.value.retryable


@contextmanager
def dead_address(host, port):
    """Once its queue is full, a listener drops new connections in silence, as a broken route does."""
    with socket.create_server((host, port), backlog=0) as listener, socket.create_connection(listener.getsockname()):
        yield listener.getsockname()[1]


def resolving(monkeypatch, *hosts):
    real = socket.getaddrinfo

    def getaddrinfo(host, *more, **options):
        return [found for each in (hosts if host == "localhost" else [host]) for found in real(each, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.skipif(sys.platform == "darwin", reason="needs several loopback addresses")
def test_a_dead_first_address_is_passed_over(call, monkeypatch):
    monkeypatch.setattr(transport, "CONNECT_SECONDS", 1000)  # To wait for the dead one would use up the call's time.
    with ModelServer() as server, dead_address("127.0.0.2", server.port), socket.socket() as refusing:
        refusing.bind(("127.0.0.3", server.port))
        resolving(monkeypatch, "127.0.0.2", "127.0.0.3", "127.0.0.1")
        assert call(server.model(base_url=f"http://localhost:{server.port}"), seconds=20).text == "Hello"


@pytest.mark.skipif(sys.platform == "darwin", reason="needs several loopback addresses")
def test_when_no_address_works(call, monkeypatch):
    resolving(monkeypatch, "127.0.0.2", "127.0.0.3")
    with dead_address("127.0.0.2", 0) as port, dead_address("127.0.0.3", port):
        model = get_model("compatible:test", base_url=f"http://localhost:{port}")
        with pytest.raises(ModelError) as caught:
            call(model, seconds=0.3)
        assert caught.value.code == ErrorCode.LLM_TIMEOUT
    with pytest.raises(ModelError, match="Is the server running"):
        call(model)


def test_what_comes_on_an_idle_connection_is_not_the_next_reply():
    async def twice(model):
        await model.complete_async(HELLO, options())
        server.say_unasked(SIZED.replace(b"Hello", b"Stale"))
        await asyncio.sleep(0.2)
        return (await model.complete_async(HELLO, options())).text

    with ModelServer() as server:
        assert asyncio.run(twice(server.model())) == "Hello"
