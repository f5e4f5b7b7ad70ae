import contextlib
import json
import os
import pickle
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from codeagent import ConfigurationError, load_agent
from codeagent.config.parts import fill
from codeagent.config.published import json_schemas
from codeagent.learning import Prompts
from codeagent.testing import ScriptedModel, calls
from tests.support.docker_engine import BASE_IMAGE, docker_runtime
from tests.support.mcp_process import http_process
from tests.support.model_server import ModelServer

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "agents"
CHAT = "version: 1\nkind: chat\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def refusal(path, **options):
    with pytest.raises(ConfigurationError) as raised:
        load_agent(path, **{"model": "ollama:x"} | options)
    return raised.value.message


def test_version_1_opens(monkeypatch):
    monkeypatch.setenv("LAB_KEY", "canary")
    agent = load_agent(Path(__file__).parent / "fixtures/version_1/agent.yaml")
    settings = agent.model.settings
    assert (agent.model.id, agent.fallback_model.id, agent.prompt) == ("compatible:small", "ollama:other", "NO 1.10")
    assert (settings.temperature, settings.top_p, settings.stop, settings.api_key) == (0.25, 0.5, ["012"], "canary")
    assert (agent.limits.model_calls, agent.limits.tokens) == (4, 900)
    assert agent.output.json_schema["properties"]["code"]["enum"] == ["no", "012", 7]
    assert agent.example_messages()[0].text == "yes"
    assert [(tool.name, tool.requires_approval) for tool in agent.tools] == [("tidy", True)]


def test_the_published_schemas_are_current_and_fit_the_examples():
    published = {path.name: json.loads(path.read_text()) for path in (ROOT / "schemas").iterdir()}
    assert published == json_schemas(), "run: python -m codeagent.config.published schemas"
    for path in EXAMPLES.glob("*.yaml"):
        schema = published["project.json" if path.stem == "codeagent" else "agent.json"]
        jsonschema.validate(data := yaml.safe_load(path.read_text()), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(data | {"modle": "x"}, schema)


def test_tools_and_skills_are_read_when_the_model_asks():
    model = ScriptedModel([calls(("load_skill", {"name": "refunds"}), ("order_status", {"order": "A-17"})), "Done"])
    assert load_agent(EXAMPLES / "support.yaml", variables={"company": "Acme"}, model=model).answer("Hi") == "Done"
    first, second = (str(request.messages) for request in model.requests)
    assert "of Acme, in a friendly tone" in first and "wants money back" in first and "30 days" not in first
    assert "30 days" in second and "'shipped'" in second


def test_an_agent_with_skills_can_be_pickled(tmp_path):
    write(tmp_path / "sums.md", "Add them.")
    agent = load_agent(write(tmp_path / "a.yaml", f"{CHAT}skills: [sums.md]"), model="ollama:x")
    assert pickle.loads(pickle.dumps(agent)).tools[0]("sums") == "Add them."


def test_an_mcp_server_starts_beside_the_file(tmp_path):
    write(tmp_path / "server.py", (ROOT / "tests/support/mcp_server.py").read_text())
    file = write(
        tmp_path / "a.yaml", f"{CHAT}mcp_servers:\n- {{command: ['{sys.executable}', server.py], tools: [add]}}"
    )
    agent = load_agent(file, model=(model := ScriptedModel([calls(("add", {"a": 1233})), "Done"])))
    with agent.toolsets[0]:
        agent.answer("Hi")
    assert "1234" in str(model.requests[1].messages[-1])


def test_an_mcp_server_over_http_gets_its_header(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "canary")
    with socket.create_server(("127.0.0.1", 0)) as listener, http_process(listener) as url:
        text = f"{CHAT}mcp_servers:\n- url: {url}\n  headers_env: {{X-Token: LAB_TOKEN}}"
        model = ScriptedModel([calls(("secret", {})), "Done"])
        agent = load_agent(write(tmp_path / "a.yaml", text), model=model)
        with agent.toolsets[0]:
            agent.answer("Hi")
    assert "canary" in str(model.requests[1].messages[-1])


def test_mistakes_come_at_once(tmp_path):
    text = (
        "version: 1\nkind: parsd\nmodle: x\nsampling:\n  temprature: 1\n"
        + "ouput: int\ntools: [json:nope]\nname: a\nname: b"
    )
    lines = refusal(file := write(tmp_path / "a.yaml", text)).splitlines()
    wanted = {2: "'parsed'", 3: "'model'", 5: "'temperature'", 6: "'output'", 7: "nope", 9: "also on line 8"}
    for line, (number, words) in zip(lines[1:], wanted.items(), strict=True):
        assert line.startswith(f"{file}:{number}: ") and words in line


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MISTAKES = [
    ("", "starting with `version: 1`"),
    ("kind: chat", "version: This key is required"),
    ("version: 2\nkind: chat", "upgrade"),
    (CHAT + BOMB, "aliases spelled out"),
    (CHAT + "a: &a [*a]", "anchor"),
    (CHAT + "a: " + "[" * 5000, "nested"),
    (CHAT + f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}", ":4: The file is nested"),
    (CHAT + "sampling: {max_token: 1}", "Did you mean 'max_tokens'"),
    (CHAT + "#" * 500_000, "larger than"),
    (CHAT + "prompt: !!python/name:os.getcwd ''", "tags are not read"),
    (CHAT + "prompt: Order #12", "drops the #"),
    (CHAT + "prompt: {{name}}", "in quotes"),
    (CHAT + "prompt: a: b", ":3: This is not valid YAML"),
    (CHAT + "prompt: \x1b", ":3: YAML does not allow"),
    (CHAT + "prompt: null", "Expected text"),
    (CHAT + "---\n" + CHAT, "second YAML document"),
    (CHAT + "prompt: Hi {{nme}}\nvariables: {required: [name]}", "Did you mean 'name'"),
    (CHAT + "prompt: Hi {{usr}}\nvariables: {required: [USER]}", "Did you mean 'USER'"),
    (CHAT + "prompt: Hi {{name}}\nvariables: {required: [name]}", "name has no value"),
    (CHAT + "prompt: Hi {{name.upper()}}", "not listed"),
    (CHAT + "variables: {required: [name]}", "does not use the variable name"),
    (CHAT + "skills: [gone.md]", "gone.md cannot be read"),
    (CHAT + "tools: [os:sep]", ":3: tools[0]"),
    (CHAT + "memory: true", ":3: memory: Expected a SQLite file"),
    (CHAT + "memory: os:environ", ":3: memory: memory cannot be"),
    (CHAT + "insights: postgresql://ada:pw@localhost/a", "write $VARIABLE"),
    ("version: 1\nkind: plan\ntuning: a.json", ":3: tuning: This key belongs"),
    ("version: 1\nkind: plan\nprompts: a.db", ":3: prompts: This key belongs"),
    (CHAT + "temperature: 0", "goes under `sampling`"),
    ("version: 1\nkind: code\nfiles: [gone.csv]", ":3: files: "),
    ("version: 1\nkind: parsed\noutput:\n  total: {type: number}", "would accept anything"),
    (CHAT + "output: int", "only for these kinds"),
    ("version: 1\nkind: parsed\noutput: {enum: [1.10]}", 'write "1.10"'),
    ("version: 1\nkind: parsed\noutput: int\nexamples:\n- {input: a, output: b}", ":5: examples[0].output"),
    ("version: 1\nkind: proxy\nprotocol: os:sep", "a.yaml:"),
    ("version: 1\nkind: code\nruntime: dokcer", ":3: runtime"),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_named(tmp_path, text, words):
    assert words in refusal(write(tmp_path / "a.yaml", text))


@pytest.mark.parametrize(
    "line",
    [
        "api_key: canary",
        "prompt: Use sk-canary0123456789012345678901234",
        "mcp_servers: [{url: 'http://me:canary@127.0.0.1'}]",
        "mcp_servers: [{url: 'http://127.0.0.1/?api_key=canary'}]",
        "mcp_servers: [{url: 'http://127.0.0.1', api_key_env: canary}]",
        "mcp_servers: [{command: [x], env: {GITHUB_TOKEN: canary}}]",
    ],
)
def test_a_key_is_refused_and_not_repeated(tmp_path, line):
    message = refusal(write(tmp_path / "a.yaml", CHAT + line))
    assert "environment variable" in message and "canary" not in message


def test_a_ready_model_gets_the_temperature():
    load_agent(EXAMPLES / "invoices.yaml", model=(model := ScriptedModel([]))).run("Hi")
    assert model.requests[0].temperature == 0


def test_an_unknown_variable_is_named():
    assert "Did you mean 'tone'" in refusal(EXAMPLES / "support.yaml", variables={"company": "A", "tones": "B"})


@given(st.text("{}\\ab1 "), st.text("{}\\ab1 "))
def test_values_are_never_expanded(a, b):
    assert fill(r"{{a}}|{{ b }}|\{{a}}", {"a": a, "b": b}) == f"{a}|{b}|{{{{a}}}}"


def test_only_a_named_project_sends_a_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-key")
    file = write(tmp_path / "deep/a.yaml", CHAT)
    with ModelServer("Hello") as server:
        text = (
            f"version: 1\ndefault_model: lab:x\nbackends:\n  lab:\n    provider: openai\n    base_url: {server.url}\n"
        )
        project = write(tmp_path / "codeagent.yaml", text)
        assert load_agent(file).answer("Hi") == "Hello"
        write(project, text + "    api_key_env: OPENAI_API_KEY")
        assert "codeagent.yaml:7:" in refusal(file, model=None)
        load_agent(file, project=project).answer("Hi")
    assert [request.headers.get("authorization") for request in server.requests] == [None, "Bearer canary-key"]


def test_only_a_named_project_sends_prompts_to_another_machine(tmp_path):
    backend = "backends:\n  lab:\n    provider: compatible\n    base_url: http://lab.invalid/v1"
    project = write(tmp_path / "codeagent.yaml", f"version: 1\nagents: {{a: {{model: 'lab:x'}}}}\n{backend}")
    file = write(tmp_path / "deep/a.yaml", f"{CHAT}model: ollama:private")
    assert "codeagent.yaml:6: backends.lab.base_url: " in refusal(file, model=None)
    assert load_agent(file, project=project).model.id == "compatible:x"


def test_another_users_project_must_be_named(tmp_path, monkeypatch):
    project, file = write(tmp_path / "codeagent.yaml", "version: 1"), write(tmp_path / "deep/a.yaml", CHAT)
    real = Path.stat

    def stat(path, **options):  # Only root could really give the file away.
        found = real(path, **options)
        return os.stat_result((*found[:4], os.getuid() + 1, *found[5:])) if path == project else found

    monkeypatch.setattr(Path, "stat", stat)
    assert "belongs to another user" in refusal(file)
    assert load_agent(file, project=project, model="ollama:x").name == "a"


def test_on_windows_a_project_outside_the_users_folder_must_be_named(tmp_path, monkeypatch):
    monkeypatch.setattr("codeagent.config.building.sys", SimpleNamespace(platform="win32"))
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "me"))
    text, file = "version: 1\ndefault_model: ollama:x", write(tmp_path / "me/deep/a.yaml", CHAT)
    project = write(tmp_path / "codeagent.yaml", text)
    assert "and your user folder" in refusal(file)
    with contextlib.chdir(tmp_path):
        assert load_agent(file).model.id == "ollama:x"
    assert load_agent(file, project=project).model.id == load_agent(write(tmp_path / "b.yaml", CHAT)).model.id
    write(tmp_path / "me/codeagent.yaml", text)
    assert load_agent(file).model.id == "ollama:x"


@pytest.mark.parametrize(
    ("text", "words"),
    [("backends: {openai: {provider: ollama}}", "name of its own"), ("agents: {a: {tools: [os:getcwd]}}", "Unknown")],
)
def test_a_project_cannot_pose_as_a_vendor_or_run_code(tmp_path, text, words):
    write(tmp_path / "codeagent.yaml", f"version: 1\n{text}")
    assert words in refusal(write(tmp_path / "a.yaml", CHAT))


def test_each_folder_has_its_own_modules(tmp_path):
    for name in "ab":
        write(tmp_path / name / "cfg_helper.py", f"NAME = {name!r}")
        for module in ("cfg_tools", "types"):
            write(tmp_path / name / f"{module}.py", f"import cfg_helper\ndef {module}(): return cfg_helper.NAME")
        write(tmp_path / name / "x.yaml", CHAT + "tools: [cfg_tools:cfg_tools, types.py:types]")
    agents = [load_agent(tmp_path / name / "x.yaml", model="ollama:x") for name in "aba"]
    assert ["".join(tool() for tool in agent.tools) for agent in agents] == ["aa", "bb", "aa"]
    assert "No module" in refusal(write(tmp_path / "c/x.yaml", CHAT + "tools: [cfg_tools:cfg_tools]"))


def test_a_local_model_is_beside_the_file(tmp_path):
    assert load_agent(write(tmp_path / "a.yaml", CHAT + "model: local:./weights")).model.name == f"{tmp_path}/weights"


@pytest.mark.parametrize(("more", "in_prompt"), [("output: int", False), ("output: int\nprivate: true", True)])
def test_code_reads_a_skill_if_it_can(tmp_path, more, in_prompt):
    write(tmp_path / "sums/SKILL.md", "# Adding\nThe secret is 41.")
    file = write(tmp_path / "a.yaml", f"version: 1\nkind: code\nskills: [sums]\n{more}")
    model = ScriptedModel(["```py\nprint(load_skill('sums'))\n```", "```py\nresult = 41\n```"][in_prompt:])
    assert load_agent(file, model=model).answer("Go").value == 41
    assert ("secret is" in str(model.requests[0].messages)) == in_prompt
    assert "secret is" in str(model.requests[-1].messages)


def test_docker_is_named_with_its_image_and_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker_runtime().engine)
    text = f"version: 1\nkind: code\nruntime: {{kind: docker, image: '{BASE_IMAGE}', seconds: 20}}"
    agent = load_agent(write(tmp_path / "a.yaml", text), model=ScriptedModel(["```py\n6 * 7\n```"]))
    with agent.runtime as runtime:
        assert (agent.answer("Go").value, runtime.image, runtime.limits.seconds) == (42, BASE_IMAGE, 20)


def test_a_file_as_windows_saves_it(tmp_path):
    (file := tmp_path / "a.yaml").write_bytes(f"\ufeff{CHAT}prompt: |\n  é\n  b\n".replace("\n", "\r\n").encode())
    assert load_agent(os.fspath(file), model="ollama:x").prompt == "é\nb\n"


@pytest.mark.parametrize("source", ["~/sales.csv", "data/*.csv", "env:SHOP"])
def test_files_are_any_sources_wherever_the_agent_file_lies(source, tmp_path, monkeypatch):
    folder = tmp_path / "agents [new]"
    (folder / "data").mkdir(parents=True)
    for place in (tmp_path, folder / "data"):
        (place / "sales.csv").write_text("total\n5\n")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE sales (total INTEGER)")
    for name, value in {"HOME": tmp_path, "USERPROFILE": tmp_path, "SHOP": tmp_path / "shop.db"}.items():
        monkeypatch.setenv(name, str(value))
    (folder / "a.yaml").write_text(f"version: 1\nkind: code\nfiles: ['{source}']")
    agent = load_agent(folder / "a.yaml", model=ScriptedModel([]))
    assert list(agent.source.profile.values()) in ([{"total": "int64"}], [{"sales.total": "INTEGER"}])


def test_a_file_names_its_memory_insights_and_prompts(tmp_path, monkeypatch):
    monkeypatch.setenv("STORE_URL", str(tmp_path / "kept.db"))
    write(tmp_path / "keeping.py", "from codeagent.learning import Insights\nown = Insights(':memory:', most=7)")
    file = write(tmp_path / "help.yaml", CHAT + "memory: kept.db\nprompts: $STORE_URL\ninsights: keeping.py:own")
    prompts = Prompts(tmp_path / "kept.db", "help")
    prompts.deploy(prompts.add("Be brief."))
    load_agent(file, model=ScriptedModel(["Noted."])).answer("My cat is Tom.", scope="ada")
    agent = load_agent(file, model="ollama:x")
    system = agent.chat_messages("My cat?", scope="ada")[0].text
    assert ("Be brief." in system, "Tom" in system, agent.insights.most) == (True, True, 7)
    assert agent.long_term_memory.store.database.name == prompts.store.database.name
    assert load_agent(file, model="ollama:x", memory=None).long_term_memory is None
