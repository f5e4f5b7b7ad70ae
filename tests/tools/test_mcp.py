import gc
import json
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from codeagent import ChatAgent, CodeAgent, ConfigurationError, ErrorCode, Limits, ToolError
from codeagent.core.model import ToolSpec
from codeagent.store import Store
from codeagent.testing import ScriptedModel
from codeagent.tools.mcp import McpServer
from tests.support.mcp_process import COMMAND, http_process, url_of
from tests.support.model_server import ModelServer, Status
from tests.support.pdfs import picture
from tests.support.tool_runs import calling, results


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener, http_process(listener) as url:
        yield url


@pytest.fixture(scope="module", params=["stdio", "http"])
def server(request, url):
    token = {"env": {"TOKEN": "hunter2"}} if request.param == "stdio" else {"headers": {"X-Token": "hunter2"}}
    with McpServer(COMMAND if request.param == "stdio" else url, **token) as server:
        yield server


def told(server, name, **arguments):
    return results(calling([server], (name, arguments)).run("Go"))[0]


def test_a_command_may_quote_its_paths():
    with McpServer(" ".join(f'"{word}"' for word in COMMAND)) as server:
        assert told(server, "add", a=2) == "3"


def test_an_image_in_a_result_is_shown(server):
    response = calling([server], ("photo", {})).run("Go")
    result, image = response.messages[-2].parts
    assert json.loads(result.content) == [
        "The gate:",
        "[Image 1, of 3 x 2 pixels.]",
        "[image/png content that cannot be shown]",
    ]
    assert picture(image).size == (3, 2)


def wait_until_gone(pid):
    deadline = time.monotonic() + 60
    while psutil.pid_exists(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_model_calls_its_tools(driver, server):
    agent = calling(
        [server],
        ("add", {"a": 2}),
        ("secret", {}),
        ("weather_get_now", {"city": "Oslo"}),
        ("weather_get_now", {"city": "Atlantis"}),
        ("add", {"a": "two"}),
        ("add", {"a": 1, "bb": 2}),
    )
    total, secret, weather, failed, mistyped, misspelt = results(driver.run(agent, "Go"))
    assert (total, secret) == ("3", "hunter2") and json.loads(weather) == {"city": "Oslo", "degrees": 20}
    assert failed.startswith("ToolError: ") and "No such city." in failed
    assert "Bad arguments for add(a, b)" in mistyped and "'two' is not of type 'integer'" in mistyped
    assert "unexpected keyword argument 'bb'" in misspelt
    offered = agent.model.requests[0].tools[0]
    assert (offered.name, offered.description, offered.parameters["required"]) == ("add", "Add two numbers.", ["a"])


def test_code_calls_its_tools_and_gets_data(driver, server):
    model = ScriptedModel(["```python\nresult = add(2, b=3) + weather_get_now('Oslo', 'F')['degrees']\n```"])
    assert driver.answer(CodeAgent(model=model, tools=[server], output_type=float), "Go").value == 73
    prompt = model.requests[0].messages[0].text + model.requests[0].messages[-1].text
    assert "add(a: int, b: int = 1)" in prompt and "Returns an object with: city, degrees." in prompt


def test_runs_share_one_process(server):
    responses = calling([server], ("pid", {})).run_many(["Go"] * 12)
    assert len({results(response)[0] for response in responses}) == 1


def test_no_secret_is_shown(server):
    shown = [server, McpServer("https://me:hunter2@example.test/hunter2?key=hunter2"), McpServer("run --key hunter2")]
    assert "hunter2" not in repr(shown)


def test_prefix_allow_list_approval_and_timeout(driver, url):
    def rule(name, arguments):
        return name == "calc_add" and arguments["b"] > 1

    with McpServer(url, prefix="calc_", tools=["add"], requires_approval=rule) as calc:
        agent = calling([calc], ("calc_add", {"a": 1}), ("calc_add", {"a": 1, "b": 2}), ("calc_pid", {}))
        free, guarded, hidden = results(driver.run(agent, "Go"))
    assert free == "2" and "not approved" in guarded and hidden.endswith("The tools are: calc_add.")
    with McpServer(url, timeout=0.1) as impatient:
        assert results(driver.run(calling([impatient], ("hang", {})), "Go"))[0].startswith("TimeoutError: hang")


def test_a_replay_needs_no_server(tmp_path):
    store = Store(f"sqlite:///{tmp_path}/runs.db")
    with McpServer(COMMAND) as server:
        response = calling([server], ("add", {"a": 2}), store=store).run("Go")
    replayed = calling([McpServer([tmp_path / "missing"])], store=store).replay(response.run_id)
    assert results(replayed) == results(response) == ["3"]


def test_a_name_missing_from_the_server_is_an_error(url):
    with McpServer(url, tools=["sum"]) as server:
        assert "has no tool 'sum'. It has: add, weather.get-now" in calling([server]).run("Go").error.message


def test_a_pickled_copy_has_a_connection_of_its_own(url):
    with McpServer(url, headers={"X-Token": "t"}) as server:
        assert told(server, "secret") == "t"
        copy = pickle.loads(pickle.dumps(server))
    with copy:
        assert told(copy, "secret") == "t"


def test_a_process_that_dies_is_started_again_and_ends_when_dropped():
    server = McpServer(COMMAND)
    first = int(told(server, "pid"))
    assert "Whether it took effect is unknown" in told(server, "die")
    second = int(told(server, "pid"))
    assert second != first
    server.close()
    assert not psutil.pid_exists(second)
    third = int(told(server, "pid"))
    del server
    gc.collect()
    wait_until_gone(third)


def test_a_restarted_http_server_is_found_again():
    with socket.create_server(("127.0.0.1", 0)) as listener, McpServer(url_of(listener)) as server:
        with http_process(listener):
            first = told(server, "pid")
        with http_process(listener):
            assert told(server, "pid") not in (first, "")


def test_the_process_ends_with_the_program_and_nothing_is_printed():
    script = (
        "from codeagent.tools.mcp import McpServer; from tests.support.tool_runs import calling, results\n"
        f"server = McpServer({COMMAND}); print(results(calling([server], ('pid', {{}})).run('Go'))[0])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stderr == "" and not psutil.pid_exists(int(done.stdout))


def test_a_server_that_is_not_there_fails_the_run(driver, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for target in ([tmp_path / "missing"], [sys.executable, "-c", "pass"], url_of(deaf) + "?key=hunter2"):
            error = driver.run(ChatAgent(ScriptedModel([]), tools=[McpServer(target)]), "Go").error
            assert "is not available" in error.message and "hunter2" not in error.message


def test_refused_credentials_are_named():
    with ModelServer(Status(401)) as refusing:
        error = calling([McpServer(refusing.url, headers={"Authorization": "Bearer x"})]).run("Go").error
    assert error.message.endswith("HTTP 401. Check the credentials in headers=.")


def test_the_runs_time_limit_covers_a_silent_server():
    with McpServer([sys.executable, "-c", "import sys; sys.stdin.read()"]) as silent:
        assert calling([silent], limits=Limits(seconds=0.2)).run("Go").error.code == ErrorCode.AGENT_TIMEOUT


@pytest.mark.parametrize(
    ("target", "options"),
    [("", {}), ("run", {"headers": {"A": "b"}}), ("http://x", {"env": {"A": "b"}}), ("run", {"env": {"A": None}})],
)
def test_settings_that_cannot_work_are_refused(target, options):
    with pytest.raises(ConfigurationError):
        McpServer(target, **options)


def test_a_schema_becomes_a_python_signature():
    properties = {
        "max-count": {"type": "integer"},
        "from": {"type": ["string", "null"]},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "default": ["a"]},
        "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    tool = McpServer("unused").tool(ToolSpec("find", "", {"properties": properties, "required": ["from"]}))
    assert str(tool.signature) == (
        "(from_: str | None, max_count: int = None, tags: list[typing.Literal['a', 'b']] = ['a'], "
        "owner: str | None = None)"
    )
    wanted = {"from": "x", "max-count": 2, "tags": ["a"]}
    assert tool.bind(["x", 2], {}) == tool.bind([], {"from_": "x", "max_count": 2}) == tool.bind([], wanted) == wanted
    sent, _ = tool.parameters.to_pass(tool.bind([None, None, ("b",), None], {}), None)
    assert sent == [{"from": None, "tags": ["b"], "owner": None}]
    for args, kwargs in [([], {}), (["x"], {"from": "y"}), ([], {"from": "x", "from_": "y"}), (["x", 1, ["c"]], {})]:
        with pytest.raises(ToolError, match="Bad arguments"):
            tool.bind(args, kwargs)
