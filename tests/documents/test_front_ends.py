"""Documents as a proxy's arguments, over HTTP, and in `codeagent extract`."""

import base64
import json
from typing import Protocol

import pytest

from codeagent import ChatAgent, ConfigurationError, Document, ParsedAgent, ProxyAgent
from codeagent.testing import ScriptedModel
from tests.support.cli import codeagent
from tests.support.pdfs import Invoice, invoice, pdf, reader
from tests.support.serving import ag_ui_body, mounted

PAGES, LINES = invoice(20)
RENT = base64.b64encode(pdf(["Rent is 900"])).decode()


class Clerk(Protocol):
    def read(self, file: Document) -> Invoice: ...
    def read_bytes(self, file: bytes) -> Invoice: ...
    def read_text(self, text: str) -> Invoice: ...


@pytest.mark.parametrize(
    ("method", "argument"),
    [("read", Document(pdf(*PAGES))), ("read_bytes", pdf(*PAGES)), ("read_text", "\n".join(map("\n".join, PAGES)))],
    ids=["document", "bytes", "text"],
)
def test_a_proxy_reads_a_long_argument_in_parts(method, argument, tmp_path):
    clerk = ProxyAgent(Clerk, reader(2500), store=tmp_path / "runs.db").create()
    expected = [(line, 1 if method == "read_text" else page) for line, page in LINES]
    assert [(each.value, each.page) for each in getattr(clerk, method)(argument).lines] == expected


def test_a_method_that_cites_is_not_compiled(tmp_path):
    with pytest.raises(ConfigurationError, match="would not be checked"):
        ProxyAgent(Clerk, ScriptedModel([])).compile("read_text", directory=tmp_path)


@pytest.mark.parametrize("has_store", [False, True])
def test_a_server_takes_documents_as_data(has_store, tmp_path):
    model = ScriptedModel(lambda request: str("Rent is 900" in request.messages[-1].text))
    part = {"type": "document", "source": {"type": "data", "value": RENT, "mimeType": "application/pdf"}}
    with mounted(ChatAgent(model, store=tmp_path / "runs.db" if has_store else None)) as client:
        assert client.post("/run", json={"input": "Rent?", "documents": [RENT]}).json()["output"] == "True"
        body = ag_ui_body("Rent?") | {"messages": [{"id": "1", "role": "user", "content": [part]}]}
        assert '"delta":"True"' in client.post("/ag-ui", json=body).text
        damaged = client.post("/run", json={"input": "Rent?", "documents": [RENT[:200]]})
        assert damaged.status_code == 422 and "A PDF must be whole" in damaged.text


def test_a_document_over_the_servers_limit_is_told_the_setting():
    with mounted(ChatAgent(ScriptedModel([]))) as client:
        response = client.post("/run", json={"input": "Rent?", "documents": [RENT + "A" * 3_000_000]})
    assert response.status_code == 413 and "max_body_bytes" in response.text


def test_a_caller_cannot_name_a_file(tmp_path):
    (canary := tmp_path / "canary.pdf").write_bytes(pdf(["Canary"]))
    model = ScriptedModel([])
    forms = [str(canary), canary.as_uri(), {"source": str(canary)}, base64.b64encode(bytes(canary)).decode()]
    with mounted(ParsedAgent(int, model)) as client:
        assert {client.post("/run", json={"input": "?", "documents": [each]}).status_code for each in forms} == {422}
        part = {"type": "document", "source": {"type": "url", "value": canary.as_uri()}}
        body = ag_ui_body("?") | {"messages": [{"id": "1", "role": "user", "content": [part]}]}
        assert "opens no URL or file" in client.post("/ag-ui", json=body).text
    assert not model.requests
    with mounted(ProxyAgent(Clerk, reader(2500))) as client:
        assert {client.post("/read", json={"file": each}).status_code for each in forms} == {422}
        assert client.post("/read", json={"file": base64.b64encode(pdf(*PAGES)).decode()}).json()["total"] == 99.5


def test_extract_reads_a_pdf(tmp_path):
    (path := tmp_path / "lease.PDF").write_bytes(base64.b64decode(RENT))

    def reply(request):
        return "900" if "Rent is 900" in json.dumps(request.body) else "0"

    assert json.loads(codeagent("extract", "--type", "int", str(path), replies=[reply]).out)["value"] == 900
