import socket

import pytest

from codeagent.agents.images.drawing import ImageGenerationAgent
from codeagent.models import download
from codeagent.models.download import is_public
from codeagent.testing import ScriptedModel
from tests.support.images import RED, ImageServer, b64, openai_drawing, png_file, saved, solid
from tests.support.model_server import Stall, Status, Trickle

LINK = openai_drawing(url="/files/a.png?signature=SECRET%3D")


def painter(server, **options):
    model = server.model(api_key="sk-test-0123456789", headers={"x-team": "blue"}, **options)
    return ImageGenerationAgent(ScriptedModel(["A fox."]), image_model=model, width=32, height=32)


def redirect(url):
    return Status(302, b"", {"location": url})


def test_the_servers_own_url_is_fetched_without_the_key(driver):
    def link(_):
        return openai_drawing(url=f"{server.url}/a.png?signature=SECRET%3D")

    with ImageServer(link, redirect("b.png"), png_file()) as server:
        assert driver.answer(painter(server), "fox").image.getpixel((0, 0)) == RED
    assert [request.path for request in server.requests[1:]] == ["/a.png?signature=SECRET%3D", "/b.png"]
    assert not any({"authorization", "x-team"} & request.headers.keys() for request in server.requests[1:])


def test_the_server_may_call_itself_by_its_address():
    with ImageServer(lambda _: openai_drawing(url=f"{server.url}/a.png"), png_file()) as server:
        assert painter(server, base_url=f"http://localhost:{server.port}/v1").answer("fox").generated


def test_a_data_url_needs_no_fetch():
    with ImageServer(openai_drawing(url=f"data:image/png;base64,{b64(saved(solid()))}")) as server:
        assert painter(server).answer("fox").image.getpixel((0, 0)) == RED


def test_a_failed_fetch_is_retried_without_paying_for_another_image(driver):
    with ImageServer(LINK, Status(503), png_file()) as server:
        assert driver.answer(painter(server), "fox").generated
    assert [request.body is None for request in server.requests] == [False, True, True]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
@pytest.mark.parametrize("redirected", [False, True])
def test_another_private_address_gets_no_connection(host, redirected):
    with ImageServer(png_file()) as other:
        url = f"http://{host}:{other.port}/a.png"
        with ImageServer(*([LINK, redirect(url)] if redirected else [openai_drawing(url=url)])) as server:
            assert "a private address" in painter(server).run("fox").error.message
        assert other.connections == 0


def test_a_public_name_is_looked_up_once(driver, monkeypatch):
    """The second listener stands for a public host."""
    names, look_up = [], socket.getaddrinfo

    def resolver(host, *args, **options):
        names.append(host)
        return look_up("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    monkeypatch.setattr(download, "is_public", lambda ip: True)
    with ImageServer(png_file()) as other, ImageServer(openai_drawing(url=f"http://cdn.test:{other.port}/a")) as server:
        assert driver.answer(painter(server), "fox").generated
    assert names.count("cdn.test") == 1
    assert other.requests[0].headers["host"] == f"cdn.test:{other.port}"


def test_a_file_url_is_not_read(tmp_path):
    (canary := tmp_path / "a.png").write_bytes(saved(solid()))
    with ImageServer(openai_drawing(url=canary.as_uri())) as server:
        assert "not a plain http" in painter(server).run("fox").error.message


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (png_file(b"x" * 5000), "more than 4,000 bytes"),
        (redirect("/again"), "redirects more"),
        (Status(404), "HTTP 404"),
    ],
)
def test_a_fetch_that_cannot_end_well_is_refused(step, why, monkeypatch):
    monkeypatch.setattr(download, "LARGEST_DOWNLOAD", 4000)
    with ImageServer(LINK, step) as server:
        message = painter(server).run("fox").error.message
    assert why in message
    assert "SECRET" not in message


@pytest.mark.parametrize("step", [Stall(), Trickle()])
def test_a_fetch_has_a_deadline(driver, step, monkeypatch):
    monkeypatch.setattr(download, "LONGEST_DOWNLOAD", 0.1)
    with ImageServer(LINK, step) as server:
        assert driver.run(painter(server, retries=0), "fox").error.code == "LLM_TIMEOUT"


PRIVATE = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255 :: ::1
fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 2002:a00:1:: 64:ff9b::a00:1 64:ff9b:1::1"""


def test_which_addresses_are_public():
    assert [ip for ip in PRIVATE.split() if is_public(ip)] == []
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]))
