"""Teams and plans as agent files."""

import json

import pytest

from codeagent import ConfigurationError, load_agent
from codeagent.testing import ScriptedModel, calls
from tests.config.test_files import CHAT, EXAMPLES, ROOT, refusal, write
from tests.support.cli import codeagent
from tests.support.model_replies import Say
from tests.support.model_server import ModelServer

TEAM, PLAN = "version: 1\nkind: team\n", "version: 1\nkind: plan\n"


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "a.yaml", CHAT)
    write(tmp_path / "deep/b.yaml", f"{CHAT}model: ollama:own")
    return tmp_path


def run(monkeypatch, *arguments, replies):
    with ModelServer(*replies) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return codeagent("run", *arguments)


def test_version_1_opens():
    fixtures = ROOT / "tests/config/fixtures/version_1"
    team, plan = (load_agent(fixtures / name) for name in ("team.yaml", "plan.yaml"))
    assert [(each.name, each.role) for each in team.members] == [("member", "reviewer"), ("member_2", "worker")]
    assert (team.strategy, team.max_rounds, plan.limit) == ("review", 2, 3)
    last = plan.tasks[1]
    assert (last.agent.name, last.after, last.priority, last.instructions) == ("team", ("first",), "high", "Sum up.")


def test_the_team_example(monkeypatch):
    replies = Say(calls=(("transfer_to_rides", {}),)), "```python\nresult = len(df) / 1\n```"
    ended = run(monkeypatch, EXAMPLES / "desk.yaml", "How many?", "--var", "company=Acme", "--json", replies=replies)
    assert json.loads(ended.out) == 120


def test_the_plan_example(monkeypatch):
    invoice = {"number": "0042", "seller": "Acme", "total": 12.5}
    replies = json.dumps(invoice), "It has arrived."
    ended = run(monkeypatch, EXAMPLES / "reply.yaml", "Invoice", "--var", "company=Acme", replies=replies)
    assert json.loads(ended.out) == {"invoice": invoice, "reply": "It has arrived."}


def test_a_members_model_is_the_callers_then_its_own_then_the_groups(folder):
    path = write(folder / "t.yaml", f"{TEAM}model: ollama:shared\nmembers: [a.yaml, deep/b.yaml]")
    assert [each.agent.model.name for each in load_agent(path).members] == ["shared", "own"]
    model = ScriptedModel([calls(("transfer_to_b", {})), "Hi."])
    assert load_agent(path, model=model).answer("Hi.") == "Hi."


def test_a_group_needs_no_model_of_its_own(folder):
    assert load_agent(write(folder / "t.yaml", f"{TEAM}members: [deep/b.yaml, deep/b.yaml]")).name == "t"


def test_a_planner_writes_the_tasks(folder):
    path = write(folder / "p.yaml", f"{PLAN}prompt: Be thrifty.\nplanner: {{agents: [a.yaml], max_tasks: 2}}")
    task = {"name": "only", "agent": "a", "instructions": "Do it.", "after": []}
    model = ScriptedModel([json.dumps({"tasks": [task]}), "Done."])
    assert load_agent(path, model=model).answer("Go.") == {"only": "Done."}
    assert "Be thrifty." in model.requests[0].messages[0].text


def test_a_members_found_project_is_not_trusted(folder):
    backend = "{provider: compatible, base_url: 'http://127.0.0.1:1/v1', api_key_env: KEY}"
    write(
        folder / "deep/codeagent.yaml", f"version: 1\nbackends: {{far: {backend}}}\nagents: {{b: {{model: 'far:x'}}}}"
    )
    with pytest.raises(ConfigurationError, match="found, and not named"):
        load_agent(write(folder / "t.yaml", f"{TEAM}members: [deep/b.yaml, deep/b.yaml]"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{TEAM}members: [a.yaml, gone.yaml]", "t.yaml:3: members[1]: "),
        (f"{TEAM}members: [a.yaml, deep/../t.yaml]", "would be a part of itself"),
        (f"{TEAM}members: [a.yaml]", "two or more"),
        (f"{TEAM}members: [a.yaml, {EXAMPLES}/reviews.yaml]", "A proxy"),
        (f"{TEAM}members: [a.yaml, {EXAMPLES}/support.yaml]", "company has no value"),
        (f"{TEAM}members: [a.yaml, a.yaml]\nsampling: {{seed: 1}}", "t.yaml:4: sampling: This key belongs in"),
        (f"{PLAN}tasks: [{{name: x, agent: a.yaml, after: [x]}}]", "wait for each other"),
        (f"{PLAN}tasks: [{{name: x, agent: a.yaml}}]\nprompt: Hi", "is for its planner"),
        (PLAN, "either `tasks` or a `planner`"),
    ],
)
def test_a_mistake_is_named(folder, text, words):
    assert words in refusal(write(folder / "t.yaml", text))
