from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated, Protocol

import PIL.Image
import pytest
from pydantic import AfterValidator, BaseModel, Field

from codeagent import ConfigurationError, ImageAndText, ProxyAgent
from codeagent.serve import agent_router
from codeagent.testing import ScriptedModel
from tests.support.proxies import answers, sent
from tests.support.serving import mounted, user_header


class Shop(Protocol):
    def price(
        self, sku: Annotated[str, AfterValidator(lambda sku: f"#{sku}")], /, schema: date, tax: bool = ...
    ) -> float:
        """The price on a day."""

    def search(self, *words: str, limit: int = Field(5, le=10)) -> Iterator[str]: ...


class Notes(Protocol):
    def add(self, text: str) -> int: ...


class Upload(BaseModel):
    files: list[Path]


def test_each_method_is_an_endpoint():
    model = answers(2.5, ["a", "b"])
    with mounted(ProxyAgent(Shop, model)) as client:
        assert client.post("/price", json={"sku": "x", "schema": "2027-01-02"}).json() == 2.5
        assert sent(model) == {"sku": "#x", "schema": "2027-01-02"}
        assert client.post("/search", json={"words": ["tea"]}).json() == ["a", "b"]
        assert sent(model) == {"words": ["tea"], "limit": 5}
        refused = client.post("/search", json={"limit": 11})
        assert (refused.status_code, refused.json()["error"]["message"][:6]) == (422, "limit:")
        assert client.post("/search", json={"field_1": 1}).status_code == 422
        assert client.get("/openapi.json").json()["paths"]["/price"]["post"]["description"] == "The price on a day."


def test_each_caller_has_a_state_of_its_own():
    proxy = ProxyAgent(
        Notes, ScriptedModel(lambda request: f'{{"answer": {len(request.messages) // 2}}}'), stateful=True
    )
    with pytest.raises(ConfigurationError, match="identity="):
        agent_router(proxy)
    with mounted(proxy, identity=user_header) as client:
        counts = [client.post("/add", json={"text": "x"}, headers={"x-user": user}).json() for user in "aaba"]
    assert counts == [1, 2, 1, 3]


@pytest.mark.parametrize("kind", [Path, Path | str, Upload, ImageAndText, PIL.Image.Image])
def test_a_method_that_takes_a_path_or_an_object_is_not_served(kind):
    class Files(Protocol):
        def size(self, file: kind) -> int: ...

    with pytest.raises(ConfigurationError, match=r"Files\.size cannot be served"):
        agent_router(ProxyAgent(Files, answers()))


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        ("/bin/uvicorn app:app --workers 4", {}),
        ("/lib/gunicorn/__main__.py -w4 app:app", {"WEB_CONCURRENCY": "1"}),
        ("fastapi run --workers=4", {}),
        ("gunicorn app:app", {"GUNICORN_CMD_ARGS": "--workers=4"}),
        ("main.py", {"WEB_CONCURRENCY": "4"}),
    ],
)
def test_several_workers_need_a_store(monkeypatch, tmp_path, command, variables):
    monkeypatch.setattr("sys.argv", command.split())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for store in (None, ":memory:"):
        with pytest.raises(ConfigurationError, match=r"4 workers would have its own state\. Give Notes store="):
            agent_router(ProxyAgent(Notes, answers(), stateful=True, store=store), identity=user_header)
    agent_router(ProxyAgent(Notes, answers(), stateful=True, store=tmp_path / "a.db"), identity=user_header)
    agent_router(ProxyAgent(Notes, answers()))


def test_a_state_in_memory_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr("sys.argv", ["main.py", "-w", "4"])
    with mounted(ProxyAgent(Notes, answers(1, 1), stateful=True), identity=user_header) as client:
        for user in "ab":
            client.post("/add", json={"text": "x"}, headers={"x-user": user})
    assert caplog.text.count("workers do not share it") == 1
