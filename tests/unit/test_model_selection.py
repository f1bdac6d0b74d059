"""How a URL selects the API and the key. Hosted URLs are only parsed, never contacted."""

import pytest

from codriver.bridge.models.api_keys import KEY_VARIABLES_BY_HOST, select_key_variable
from codriver.bridge.models.protocol import ModelError
from codriver.errors import UsageError
from tests.support import model_clients
from tests.support.model_clients import MESSAGES, TOOLS
from tests.support.provider_servers import ChatServer, ResponsesServer
from tests.support.scripted import RawResponse, make_error_response

open_client = model_clients.open_client

NEEDS_RESPONSES_API = make_error_response(
    400,
    "Function tools with reasoning_effort are not supported for scripted in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
)


@pytest.mark.parametrize(
    ("url", "override", "expected_api", "expected_url"),
    [
        ("box:11434", None, "ollama", "http://box:11434"),
        ("https://box/ollama", None, "ollama", "https://box/ollama"),
        ("https://api.openai.com", None, "openai-responses", "https://api.openai.com/v1"),
        ("https://api.openai.com/v1/", "openai-chat", "openai-chat", "https://api.openai.com/v1"),
        ("https://api.anthropic.com", None, "anthropic", "https://api.anthropic.com/v1"),
        ("https://api.anthropic.com/v1", None, "anthropic", "https://api.anthropic.com/v1"),
        ("https://api.deepseek.com", None, "openai-chat", "https://api.deepseek.com/v1"),
        ("https://box/anthropic", None, "anthropic", "https://box/anthropic/v1"),
        ("https://box/api/paas/v4", None, "openai-chat", "https://box/api/paas/v4"),
        ("https://box/v1beta/openai/", None, "openai-chat", "https://box/v1beta/openai"),
        ("https://box/chat/completions", None, "openai-chat", "https://box"),
        ("https://box/x/responses?api-version=1", None, "openai-responses", "https://box/x"),
        ("https://box", "anthropic", "anthropic", "https://box/v1"),
    ],
)
async def test_url_selects_the_api(open_client, url, override, expected_api, expected_url):
    client = open_client("any", url, api=override)
    assert (client.api_name, client.http_client.url) == (expected_api, expected_url)


async def test_unknown_api_is_a_usage_error(open_client):
    with pytest.raises(UsageError, match="'gemini'.*openai-responses"):
        open_client("any", "box", api="gemini")


@pytest.mark.parametrize(("host", "variable"), KEY_VARIABLES_BY_HOST.items())
async def test_provider_key_is_selected_only_for_its_host(open_client, monkeypatch, host, variable):
    monkeypatch.setenv(variable, "key")
    assert select_key_variable(f"https://{host}/v1", "CODRIVER_API_KEY") == variable
    for url in (
        f"http://{host}/v1",
        f"https://{host}:8443/v1",
        f"https://{host}.example.org/v1",
        f"https://{host}@example.org/v1",
        f"https://example.org/{host}",
    ):
        assert select_key_variable(url, "CODRIVER_API_KEY") == "CODRIVER_API_KEY"


async def test_other_key_variable_replaces_the_general_one(model, open_client, monkeypatch):
    monkeypatch.setenv("CODRIVER_API_KEY", "key")
    await open_client("scripted", model.url, key_variable="UNSET_KEY").get_capabilities()
    assert model.request_log[-1][1]["authorization"] is None


async def test_azure_receives_its_query_and_its_key_header(open_client, monkeypatch):
    with ChatServer(["ok"]) as server:
        server.endpoint = "/openai/deployments/scripted/chat/completions"
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
        url = f"{server.url}/openai/deployments/scripted?api-version=2024-10-21"
        assert (await open_client("scripted", url).generate_response(MESSAGES)).text == "ok"
    path, headers = server.request_log[-1]
    assert path == f"{server.endpoint}?api-version=2024-10-21"
    assert (headers["api-key"], headers["authorization"]) == ("azure-key", None)


async def test_query_values_are_never_shown(open_client):
    with ChatServer([make_error_response(401, "hunter2 is wrong")]) as server:
        client = open_client("scripted", f"{server.url}/v1?key=hunter2")
        with pytest.raises(ModelError, match="401") as raised:
            await client.generate_response(MESSAGES)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("url_path", "base_path"), [("", "/v1"), ("/gateway", "/gateway")])
async def test_server_without_ollama_api_gets_chat_completions(open_client, url_path, base_path):
    with ChatServer(["ok"]) as server:
        server.endpoint = f"{base_path}/chat/completions"
        server.routes["/api/tags"] = RawResponse(b"Not Found", 404)
        server.routes[f"{base_path}/models"] = {"data": [{"id": "scripted"}]}
        client = open_client(None, server.url + url_path)
        await client.warm_up(MESSAGES)
        assert (await client.generate_response(MESSAGES)).text == "ok"
    assert (client.name, server.warm_ups) == ("scripted", [])


async def test_server_with_no_known_api_is_an_error(model, open_client):
    with pytest.raises(ModelError, match="404.*--model-api"):
        await open_client("scripted", model.url + "/nothing").get_capabilities()


async def test_model_that_needs_the_responses_api_gets_it(open_client):
    with ResponsesServer(["one", "two"]) as server:
        server.routes["/v1/chat/completions"] = NEEDS_RESPONSES_API
        client = open_client("scripted", server.url + "/v1")
        for expected in ("one", "two"):
            assert (await client.generate_response(MESSAGES, tools=TOOLS)).text == expected
    assert [path for path, _ in server.request_log].count("/v1/chat/completions") == 1


@pytest.mark.parametrize("api", [None, "openai-chat"])
async def test_reasoning_is_disabled_without_the_responses_api(model, open_client, api):
    model.add_replies(*[lambda b: "ok" if b.get("reasoning_effort") else NEEDS_RESPONSES_API] * 3)
    client = open_client("scripted", model.url + "/v1", api=api)
    assert (await client.generate_response(MESSAGES, tools=TOOLS)).text == "ok"
    assert model.requests[-1]["reasoning_effort"] == "none"
    assert ("/v1/responses" in [path for path, _ in model.request_log]) == (api is None)
