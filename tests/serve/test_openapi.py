"""The OpenAPI document is true: schemathesis makes requests from it, and checks the replies against it."""

import json
import subprocess
import sys
from datetime import date
from decimal import Decimal
from typing import Literal, Protocol

import jsonschema
import pytest
from pydantic import BaseModel, Field, computed_field

from codeagent import ChatAgent, CodeAgent, ParsedAgent, ProxyAgent
from codeagent.serve.app import Access, agents_app
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from tests.support.serving import refunder, running

# AG-UI's own schema allows requests that have no question, so there a valid request may be refused.
SETTINGS = """
hooks = "hooks.py"
suppress-health-check = ["all"]
generation = { max-examples = 10, deterministic = true }

[[operations]]
include-path-regex = "(line|tree|code|help)/ag-ui"
enabled = false

[[operations]]
include-path = "/chat/ag-ui"
phases.coverage.enabled = false
checks.positive_data_acceptance.enabled = false
"""
# No schema can say what a PDF is, so a request that is meant to be valid goes without the made-up ones.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.meta.generation.mode.is_positive and isinstance(case.body, dict) and case.body.get("documents"):
        case.body = case.body | {"documents": []}
"""
STAFF = "s" * 16
TREE = {
    "$ref": "#/definitions/node",
    "definitions": {
        "node": {
            "type": "object",
            "properties": {
                "n": {"type": "integer"},
                "kids": {"type": "array", "items": {"$ref": "#/definitions/node"}},
            },
            "required": ["n"],
        }
    },
}


class Line(BaseModel):
    price: Decimal
    due: date = Field(alias="dueDate")

    @computed_field
    def double(self) -> Decimal:
        return self.price * 2


class Filter(BaseModel):
    kind: Literal["new", "used"]
    words: list[str] = Field([], max_length=3)


class Shop(Protocol):
    def find(self, where: Filter, cheap: bool = False) -> list[Line]: ...


def saying(text):
    return ScriptedModel(lambda _: text)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    line = '{"price": 1.5, "dueDate": "2027-01-31"}'
    agents = {
        "chat": ChatAgent(saying("Hello")),
        "line": ParsedAgent(Line, saying(line)),
        "tree": ParsedAgent(TREE, saying('{"n": 1, "kids": [{"n": 2}]}')),
        "code": CodeAgent(saying("```python\nopen('a.txt', 'w').write('a')\nresult = 1.5\n```"), output_type=float),
        "shop": ProxyAgent(Shop, saying(f'{{"answer": [{line}]}}')),
    }
    with Store(tmp_path_factory.mktemp("store") / "runs.db") as store:
        agents["help"] = refunder([], store=store)
        with running(agents_app(agents, Access(staff_tokens=[STAFF]), callers_approve=True)) as client:
            assert client.post("/help/run", json={"input": "refund 5"}).status_code == 202
            yield client


def test_schemathesis_finds_no_fault(client, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(client.base_url.join("/openapi.json"))]
    command += ["--header", f"Authorization: Bearer {STAFF}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 15" in done.stdout


def test_the_replies_about_a_paused_run_are_as_documented(client):
    document = client.get("/openapi.json").json()

    def checked(verb, path, body=None, **names):
        response = client.request(verb, path.format(**names), json=body, headers={"authorization": f"Bearer {STAFF}"})
        content = document["paths"][path][verb]["responses"][str(response.status_code)]["content"]
        jsonschema.validate(
            response.json(), content["application/json"]["schema"] | {"components": document["components"]}
        )
        return response.json()

    paused = checked("post", "/help/run", {"input": "refund 7"})
    assert checked("get", "/help/runs/{run_id}", **paused) == paused
    assert checked("get", "/help/staff/runs")["runs"]
    assert checked("post", "/help/runs/{run_id}/resume", {"approvals": {"2": True}}, **paused)["output"]
    assert checked("get", "/help/threads/{thread}", **paused)["turns"]


@pytest.mark.parametrize(
    ("path", "wrong"), [("chat", 1), ("line", {"price": "1"}), ("tree", {"n": "x"}), ("code", "x")]
)
def test_the_reply_is_typed(client, path, wrong):
    document = client.get("/openapi.json").json()
    schema = document["paths"][f"/{path}/run"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    reply = client.post(f"/{path}/run", json={"input": "x"}).json()
    assert validator.is_valid(reply)
    assert not validator.is_valid(reply | {"output": wrong})
    assert "#/$defs" not in json.dumps(document)
