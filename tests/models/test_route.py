"""TLS and proxies. 127.1 is a spelling of the loopback address that is not exempt from a proxy."""

import shutil
import ssl
import subprocess

import pytest

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ModelError
from tests.models.calling import complete
from tests.support.model_server import ModelServer, Stall
from tests.support.tunnels import tunnelling


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:127.1"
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


@pytest.fixture
def set_proxy(certificate, monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("SSL_CERT_FILE", certificate[1])
    return lambda url: monkeypatch.setenv("all_proxy", url)


@pytest.mark.parametrize(
    ("kind", "scheme"), [("http", "https"), ("https", "https"), ("socks5", "https"), ("socks5h", "http")]
)
def test_a_tunnel_is_made_once_and_the_server_sees_no_login(call, certificate, set_proxy, kind, scheme):
    context, text = certificate[0], "é" * 10_000
    with (
        ModelServer(text, tls=context if scheme == "https" else None) as server,
        tunnelling(kind, server.port, context) as (port, asked),
    ):
        model = server.model(base_url=f"{scheme}://127.1:{server.port}")
        set_proxy(f"{kind}://me:wrong-word@127.0.0.1:{port}")
        with pytest.raises(ModelError, match=r"proxy answered 407|proxy refused the login") as caught:
            call(model)
        assert "wrong-word" not in str(caught.value) and not server.requests
        set_proxy(f"{kind}://me:p%40ss@127.0.0.1:{port}")
        assert call(model).text == complete(model).text == complete(model).text == text
    assert set(asked) == {f"127.1:{server.port}"} and len(asked) <= 2
    assert all(
        each.path == "/chat/completions" and "proxy-authorization" not in each.headers for each in server.requests
    )


@pytest.mark.parametrize("kind", ["http", "socks5"])
def test_a_server_behind_a_tunnel_must_be_trusted(call, certificate, set_proxy, monkeypatch, kind):
    monkeypatch.delenv("SSL_CERT_FILE")
    with ModelServer(tls=certificate[0]) as server, tunnelling(kind, server.port) as (port, _):
        set_proxy(f"{kind}://me:p%40ss@127.0.0.1:{port}")
        with pytest.raises(ModelError, match="not trusted"):
            call(server.model(base_url=f"https://127.1:{server.port}"))


@pytest.mark.parametrize("url", ["ftp://me:secret@127.0.0.1:1", "http://me:secret@127.0.0.1:port", "http://:1"])
def test_a_malformed_proxy_is_refused_without_its_password(call, set_proxy, url):
    set_proxy(url)
    with ModelServer() as server, pytest.raises(ConfigurationError, match="SCHEME://HOST:PORT") as caught:
        call(server.model(base_url=f"http://127.1:{server.port}"))
    assert "secret" not in str(caught.value)
