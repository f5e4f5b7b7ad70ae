import asyncio
import os
import shutil
import signal
import socket
import ssl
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
from tests.support.model_server import HTML, Cut, ModelServer, Reset, Stall, Status, Trickle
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


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {names}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return context, str(folder / "cert")


def test_tls_is_verified_and_can_be_cancelled(call, certificate, monkeypatch):
    context, authority = certificate
    cancel = CancelSignal()
    with ModelServer("Hello", lambda _: cancel.set() or Stall(), tls=context) as server:
        with pytest.raises(ModelError, match="not trusted") as caught:
            call(server.model())
        assert not caught.value.retryable
        monkeypatch.setenv("SSL_CERT_FILE", authority)
        with pytest.raises(ModelError, match="not trusted"):
            call(server.model(base_url=f"https://localhost:{server.port}"))
        assert call(server.model()).text == "Hello"
        with pytest.raises(ModelError, match="cancelled"):
            call(server.model(), cancel=cancel)
        server.wait_for_hangups()


def test_the_proxy_in_the_environment_is_used(call, monkeypatch):
    with ModelServer("by proxy") as proxy, ModelServer("direct") as server:
        monkeypatch.setenv("http_proxy", f"http://me:p%40ss@127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        assert call(server.model()).text == "direct"
        # A spelling of the same loopback server that is not exempt from the proxy.
        url = f"http://127.1:{server.port}"
        assert call(server.model(base_url=url)).text == "by proxy"
    assert proxy.requests[0].path == f"{url}/chat/completions"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="


def test_no_proxy_is_obeyed(monkeypatch):
    with ModelServer("by proxy") as proxy, ModelServer("direct") as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.1")
        assert complete(server.model(base_url=f"http://127.1:{server.port}")).text == "direct"


def test_the_systems_proxy_is_used(call, monkeypatch):
    """On macOS and Windows, this one call also reads the system's settings."""
    with ModelServer("by proxy") as proxy, ModelServer("direct") as server:
        monkeypatch.setattr("urllib.request.getproxies", lambda: {"http": proxy.url})
        monkeypatch.setenv("no_proxy", "")
        assert call(server.model(base_url=f"http://127.1:{server.port}")).text == "by proxy"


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
