import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from codeagent.core.errors import ConfigurationError, ErrorCode, ModelError
from codeagent.core.usage import Usage
from codeagent.models import get_model, provider_statuses
from codeagent.models.endpoint import Endpoint
from codeagent.models.providers import PROVIDERS, Settings
from codeagent.models.registry import model_identity
from codeagent.testing import ScriptedModel
from tests.models.calling import complete
from tests.support.model_server import ModelServer, Status

KEY = "sk-very-secret-key"
VENDORS = ("openai", "anthropic", "google")


def test_a_string_names_one_shared_model(monkeypatch):
    model = get_model("ollama:llama3:8b")
    assert (model.provider, model.name) == ("ollama", "llama3:8b")
    monkeypatch.setenv("CODEAGENT_MODEL", "ollama:llama3:8b")
    assert get_model() is get_model(model) is get_model("ollama:llama3:8b", temperature=None) is model
    assert get_model("ollama:llama3:8b", retries=7).policy.retries == 7


@pytest.mark.parametrize(
    ("spec", "options", "advice"),
    [
        (None, {}, "set CODEAGENT_MODEL"),
        ("gpt-6-luna", {}, "openai:NAME"),
        (42, {}, "not int"),
        ("openai", {}, "openai:NAME"),
        ("openai:x", {"temprature": 1}, "temperature"),
        ("openai:x", {"seed": 1}, "openai has no option 'seed'"),
        ("local", {"base_url": "http://localhost"}, "local has no option"),
        ("ollama:x", {"temperature": "hot"}, "not 'hot'"),
        ("ollama:x", {"timeout": 0}, "positive"),
        ("compatible:x", {"base_url": "localhost:8000"}, "http://"),
        ("compatible:x", {"base_url": "http://localhost:port"}, "malformed"),
        ("compatible:x", {"base_url": f"http://me:{KEY}@localhost"}, "login"),
        ("compatible:x", {"headers": {"x-key": f"{KEY}\r\nhost: other"}}, "one line"),
    ],
)
def test_a_mistake_says_what_to_do(spec, options, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        get_model(spec, **options)
    assert KEY not in str(caught.value)


def test_building_a_model_imports_nothing_heavy():
    code = """import sys
from codeagent.models import get_model
for provider in "openai anthropic google ollama compatible local instructor".split():
    get_model(provider + ":a/b")
print({"httpcore2", "httpx2", "genai_prices", "instructor", "mistralrs", "huggingface_hub"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("box", "http://box:11434"),
        ("0.0.0.0:1234", "http://0.0.0.0:1234"),
        (":1234", "http://127.0.0.1:1234"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box/v1/", "https://box"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, expected):
    monkeypatch.setenv("OLLAMA_HOST", host)
    address = Endpoint(PROVIDERS["ollama"], Settings()).address()
    assert address.origin + address.path == expected


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_key_from_the_environment_goes_to_its_vendor_only(monkeypatch, vendor):
    provider = PROVIDERS[vendor]
    with pytest.raises(ConfigurationError, match=provider.key_variables[0]):
        Endpoint(provider, Settings()).address()
    monkeypatch.setenv(provider.key_variables[0], f"{KEY}\n")
    with ModelServer() as own, ModelServer(Status(401)) as other:
        monkeypatch.setitem(PROVIDERS, vendor, replace(provider, url=own.url))
        model = get_model(f"{vendor}:x", retries=0)
        complete(model)
        assert own.requests[0].headers[provider.key_header].endswith(KEY)
        assert KEY.encode() not in pickle.dumps(model) + repr(vars(model)).encode()

        with pytest.raises(ModelError, match="No API key was sent"):
            complete(other.model(vendor))
        monkeypatch.setenv(provider.url_variable, other.url)
        with pytest.raises(ModelError, match="No API key was sent"):
            complete(model)
        assert KEY not in repr(other.requests)


def test_a_compatible_server_and_its_key_can_come_from_the_environment(monkeypatch):
    with pytest.raises(ConfigurationError, match="CODEAGENT_BASE_URL"):
        complete(get_model("compatible:x"))
    with ModelServer() as server, ModelServer() as other:
        monkeypatch.setenv("CODEAGENT_BASE_URL", f"{server.url}/v1/?api-version=7")
        monkeypatch.setenv("CODEAGENT_API_KEY", KEY)
        complete(get_model("compatible:x"))
        complete(other.model())
    assert server.requests[0].path == "/v1/chat/completions?api-version=7"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "authorization" not in other.requests[0].headers


def test_a_redirect_is_not_followed(call):
    with ModelServer() as other, ModelServer(Status(307, b"", {"location": other.url})) as server:
        with pytest.raises(ModelError, match="Redirects are not followed"):
            call(server.model(api_key=KEY))
        assert not other.requests


@pytest.mark.parametrize("status", [200, 401, 500])
@pytest.mark.parametrize("body", [{"error": {"message": f"Bad: {KEY} or gateway-token"}}, f"<p>{KEY}</p>".encode()])
def test_a_key_that_the_server_repeats_is_hidden(status, body):
    with ModelServer(Status(status, body)) as server, pytest.raises(ModelError, match="hidden") as caught:
        complete(server.model(api_key=KEY, headers={"X-Gateway": "Bearer gateway-token"}))
    assert KEY not in str(caught.value)
    assert "gateway-token" not in str(caught.value)
    assert caught.value.__cause__ is None
    assert (caught.value.code == ErrorCode.LLM_AUTHENTICATION_FAILED) == (status == 401)


def test_a_used_model_pickles(provider):
    with ModelServer() as server:
        model = server.model(provider, retries=9)
        complete(model)
        copy = pickle.loads(pickle.dumps(model))
        assert (complete(copy).text, copy.policy.retries) == ("Hello", 9)


def test_statuses_follow_the_environment(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    statuses = {status.name: status for status in provider_statuses()}
    assert statuses.keys() == PROVIDERS.keys()
    assert statuses["google"].configured
    assert not statuses["openai"].configured
    assert "OPENAI_API_KEY" in statuses["openai"].detail
    assert KEY not in repr(statuses)


def test_cost_counts_cached_tokens_and_tiers():
    model = get_model("openai:gpt-6-luna")
    assert model.cost(Usage(100_000, 10_000, cached_tokens=50_000, reasoning_tokens=5000)) == pytest.approx(0.0105)
    assert model.cost(Usage(300_000, 10_000)) == pytest.approx(0.0675)
    priority = get_model("openai:gpt-6-luna", extra_body={"service_tier": "priority"})
    assert priority.cost(Usage(100_000, 10_000)) == pytest.approx(0.03)
    claude = get_model("anthropic:claude-haiku-4-5")
    assert claude.cost(Usage(3000, 1000, cached_tokens=1000, cache_write_tokens=1000)) == pytest.approx(0.00735)


def test_an_unknown_cost_is_none():
    for spec in ("openai:no-such-model", "compatible:gpt-6-luna", "ollama:gpt-6-luna", "instructor:ollama/gpt-6-luna"):
        assert get_model(spec).cost(Usage(10, 10)) is None
    assert get_model("openai:gpt-6-luna").cost(Usage()) is None


def test_a_vendors_context_window_comes_from_the_tables_unless_it_is_given():
    assert get_model("openai:gpt-6-luna").context_window > 100_000
    assert get_model("openai:gpt-6-luna", context_window=9000).context_window == 9000
    assert get_model("ollama:gpt-6-luna").context_window is None


def test_a_models_identity_is_what_stored_evaluation_keys_were_made_from(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "elsewhere/v1")
    settings = (
        "Settings(timeout=5, temperature=1, max_tokens=None, top_p=0.5, seed=None, stop=['x'], "
        "reasoning_effort=None, context_window=None, extra_body={'a': (1,)})"
    )
    model = get_model(
        "ollama:m", api_key="secret", timeout=5, temperature=1, top_p=0.5, stop="x", extra_body={"a": (1,)}
    )
    assert model_identity(model) == ["ollama:m", settings, "http://elsewhere:11434"]
    assert model_identity(get_model("local:m"))[::2] == ["local:m", None]
    assert model_identity(ScriptedModel([])) == ["scripted:model"]
