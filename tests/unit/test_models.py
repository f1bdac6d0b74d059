"""What is specific to one model API. tests/conformance/model has the shared behaviour."""

import json
import random

import pytest

from codriver.bridge.models import http_client
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.ollama import DEFAULT_MODEL, SMOLLM2_MODEL
from codriver.bridge.models.protocol import (
    ContextOverflow,
    Message,
    ModelError,
    ToolCall,
)
from codriver.bridge.models.server_address import resolve_server_url
from codriver.errors import UsageError
from tests.support import model_clients
from tests.support.model_clients import MESSAGES, TOOLS
from tests.support.provider_servers import AnthropicServer, ResponsesServer, encode_named_events
from tests.support.scripted import (
    RawResponse,
    make_error_response,
    make_event_stream,
    make_shell_call,
)

open_client = model_clients.open_client


@pytest.fixture
def ollama(open_client, model):
    return open_client("scripted", model.url)


@pytest.fixture
def openai(open_client, model):
    return open_client("scripted", model.url + "/v1")


async def test_lines_do_not_depend_on_chunk_boundaries():
    rng = random.Random(2)

    async def split_randomly(data):
        while data:
            size = rng.randint(1, 7)
            yield data[:size]
            data = data[size:]

    for _ in range(300):
        data = bytes(rng.choices(b"ab\n\r \xe2", k=40))
        expected = [line.strip() for line in data.split(b"\n") if line.strip()]
        assert [line async for line in http_client.iter_lines(split_randomly(data))] == expected


# Ollama


async def test_ollama_may_never_truncate(model, ollama):
    model.add_replies("ok")
    await ollama.warm_up(MESSAGES, TOOLS)
    await ollama.generate_response(MESSAGES)
    [warm_up], [body] = model.warm_ups, model.requests
    assert (body["truncate"], body["shift"]) == (False, False)
    assert not {"think", "format", "tools"} & body.keys()
    # A different context window would reload the model.
    assert warm_up["options"]["num_ctx"] == body["options"]["num_ctx"] == 16384


async def test_local_servers_get_an_output_limit(model, ollama, openai):
    model.size = 10**9
    model.add_replies("ok", "ok")
    for client in (ollama, openai):
        await client.generate_response(MESSAGES)
    options = model.requests[0]["options"]
    assert (options["num_predict"], options["presence_penalty"]) == (8192, 0)
    assert model.requests[1]["max_tokens"] == model.context // 4


async def test_thinking_is_disabled_for_a_small_model(model, ollama):
    model.thinking, model.size = True, 4 * 10**9
    model.add_replies("but I must\n</think>\n\nHello.")
    assert (await ollama.generate_response(MESSAGES, max_tokens=50)).text == "Hello."
    assert model.requests[0]["think"] is False
    assert model.requests[0]["options"]["num_predict"] > 1000


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ([{"name": "a"}, {"name": SMOLLM2_MODEL}, {"name": DEFAULT_MODEL}], DEFAULT_MODEL),
        ([{"name": "a"}, {"name": SMOLLM2_MODEL}], SMOLLM2_MODEL),
        ([{"name": "a"}], "a"),
        ([{"name": "a"}, {"name": "b"}], None),
        ([{"name": "a:cloud", "remote_host": "https://example.org"}], None),
        ([], None),
    ],
)
async def test_the_default_model(model, open_client, tags, expected):
    model.routes = {"/api/tags": {"models": tags}, "/api/show": {}}
    client = open_client(None, model.url)
    if expected:
        await client.get_capabilities()
        assert client.name == expected
    else:
        with pytest.raises(ModelError, match="codriver setup"):
            await client.get_capabilities()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", "http://127.0.0.1:11434"),
        ("box", "http://box:11434"),
        (' "box:1" ', "http://box:1"),
        (":1234", "http://127.0.0.1:1234"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::", "http://[::1]:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("[::]:5", "http://[::1]:5"),
        ("http://box", "http://box"),
        ("HTTPS://Box/ollama/", "https://box/ollama"),
        ("box:1/v1/chat/completions", "http://box:1/v1/chat/completions"),
    ],
)
def test_every_form_of_ollama_host(monkeypatch, value, expected):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert resolve_server_url() == expected


@pytest.mark.parametrize(
    "url", ["ftp://box", "box:port", "box:99999", "http://[", "a b", "a..b", "http://1.2.3.999"]
)
def test_a_bad_address_is_a_usage_error(url):
    with pytest.raises(UsageError, match="--model-url"):
        create_model("any", url)


# OpenAI-compatible


def make_delta(arguments, name=None, id=None, index=0):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return {"choices": [{"delta": {"tool_calls": [call]}}]}


A, B = '{"command": "a"}', '{"command": "b"}'


@pytest.mark.parametrize(
    "chunks",
    [
        [make_delta(A, "run_shell", "1"), make_delta(B, "run_shell", "2")],
        [make_delta(A, "run_shell"), make_delta(B, "run_shell")],
        [
            make_delta(A[:5], "run_shell", "1"),
            make_delta(A[5:], id="2"),
            make_delta(B, "run_shell", "3", 1),
        ],
        [
            make_delta(A[:5], "run_shell", "1"),
            make_delta(A[5:], "run_shell", "1"),
            make_delta(B, "run_shell", "2"),
        ],
        [make_delta("", "run_shell", "1"), make_delta(B, "run_shell", "2", 1), make_delta(A)],
        [
            make_delta(json.loads(A), "run_shell", "1"),
            make_delta(json.dumps(B), "run_shell", "1", 1),
        ],
        [make_delta(A + B, "run_shell", "1")],
        [make_delta("{}", "run_shell", "1"), make_delta(f"{A},\n{B} ")],
    ],
    ids=[
        "one index",
        "no ids",
        "new ids",
        "name repeated",
        "interleaved",
        "object, twice encoded",
        "concatenated",
        "concatenated after an empty object",
    ],
)
async def test_call_deltas_are_assembled(model, openai, chunks):
    model.add_replies(
        RawResponse(b": keep-alive\r\n\r\nevent: x\n" + make_event_stream(*chunks).body)
    )
    calls = (await openai.generate_response(MESSAGES, tools=TOOLS)).tool_calls
    assert [c.arguments for c in calls] == [{"command": "a"}, {"command": "b"}]
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize("prefix", ["", A])
async def test_broken_arguments_are_never_completed(model, openai, prefix):
    model.add_replies(
        make_event_stream(make_delta(prefix + '{"command": "rm -r /tmp', "run_shell", "1"))
    )
    assert (await openai.generate_response(MESSAGES, tools=TOOLS)).tool_calls[0].arguments == {}


async def test_every_call_in_the_history_is_answered(model, openai):
    leaked, skipped = (
        ToolCall("run_shell", {"command": "a"}),
        ToolCall("run_shell", {"command": "b"}),
    )
    model.add_replies("ok")
    history = [Message("assistant", "", (leaked, skipped)), Message("tool", "0", answers=leaked)]
    await openai.generate_response([*MESSAGES, *history, *MESSAGES])
    _, assistant, first, second, _ = model.requests[0]["messages"]
    ids = [call["id"] for call in assistant["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]] and ids[0] != ids[1]
    assert (first["content"], second["content"]) == ("0", "[not run]")


async def test_rejected_parameters_are_omitted_afterwards(model, openai):
    def reject_parameters(body):
        refused = [key for key in ("max_tokens", "stop", "temperature") if key in body]
        return (
            make_error_response(400, f"Unsupported parameter: '{refused[0]}'")
            if refused
            else "a END b"
        )

    model.size = None
    model.add_replies(*[reject_parameters] * 9)
    for _ in range(2):
        assert (await openai.generate_response(MESSAGES, stop=[" END"], max_tokens=9)).text == "a"
    assert len(model.requests) == 5
    assert model.requests[-1]["max_completion_tokens"] > 9


@pytest.mark.parametrize("status", [404, 502])
async def test_a_server_with_no_list_and_no_streaming(model, openai, status):
    body = json.dumps({"choices": [{"message": {"content": "ok"}}]}, indent=2).encode()
    model.routes["/v1/models"] = RawResponse(b"", status)
    model.add_replies(RawResponse(body, headers={"content-type": "application/json"}))
    assert (await openai.generate_response(MESSAGES)).text == "ok"


async def test_an_empty_success_for_a_long_prompt_is_an_overflow(model, openai):
    model.context = 1000
    model.add_replies(make_event_stream())
    with pytest.raises(ContextOverflow):
        await openai.generate_response([Message("user", "word " * 2000)])


async def test_warm_up_sends_no_request_to_a_hosted_server(model, openai):
    await openai.warm_up(MESSAGES)
    assert model.warm_ups == model.requests == []


async def test_llama_cpp_context_window_comes_from_props(model, openai):
    model.routes["/v1/models"] = {"data": [{"id": "a.gguf", "owned_by": "llamacpp"}]}
    model.routes["/props"] = {
        "default_generation_settings": {"n_ctx": 2048},
        "chat_template_caps": {"supports_tool_calls": False},
    }
    capabilities = await openai.get_capabilities()
    assert (capabilities.context_tokens, capabilities.supports_tools) == (2048, False)


async def test_ollama_behind_v1_is_reached_by_its_own_api(model, openai):
    """Its /v1 silently drops the oldest messages."""
    model.routes["/v1/models"] = {"data": [{"id": "scripted", "owned_by": "library"}]}
    model.add_replies("ok")
    assert (await openai.generate_response(MESSAGES)).text == "ok"
    assert model.requests[0]["truncate"] is False


# Anthropic and Responses


async def test_anthropic_request_has_cache_breakpoints_and_ordered_blocks(open_client):
    with AnthropicServer([["Looking.", make_shell_call("ls")], "ok"], thinking=True) as server:
        client = open_client("scripted", server.url, api="anthropic")
        messages = [Message("system", "Be brief."), *MESSAGES]
        await client.warm_up(messages, TOOLS)
        response = await client.generate_response(messages, tools=TOOLS)
        messages += [
            Message("assistant", response.text, response.tool_calls, None, response.provider_data),
            Message("tool", "a.txt", answers=response.tool_calls[0]),
        ]
        await client.generate_response(messages, tools=TOOLS)
    body = server.requests[1]
    task, reply, result = (message["content"] for message in body["messages"])
    for blocks in (body["system"], task, result):
        assert blocks[-1]["cache_control"] == {"type": "ephemeral"}
    assert [b["type"] for b in reply] == ["thinking", "text", "redacted_thinking", "tool_use"]
    assert (body["thinking"], body["max_tokens"]) == ({"type": "adaptive"}, 20000)
    assert server.warm_ups == server.violations == []


@pytest.mark.parametrize("server_class", [AnthropicServer, ResponsesServer])
async def test_refusal_is_an_error_and_is_not_retried(open_client, server_class):
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    events = {
        AnthropicServer: [{"type": "message_delta", "delta": {"stop_reason": "refusal"}}],
        ResponsesServer: [
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed"},
        ],
    }
    with server_class([encode_named_events(*events[server_class])]) as server:
        client = open_client("scripted", server.url + server.endpoint)
        with pytest.raises(ModelError, match="refused the request"):
            await client.generate_response(MESSAGES)


async def test_responses_model_without_reasoning_keeps_its_message_phase(open_client):
    rejection = make_error_response(400, "Encrypted content is not supported with this model.")
    with ResponsesServer([rejection, "one", "two"]) as server:
        client = open_client("scripted", server.url, api="openai-responses")
        response = await client.generate_response(MESSAGES)
        reply = Message("assistant", response.text, provider_data=response.provider_data)
        await client.generate_response([*MESSAGES, reply, *MESSAGES])
    expected = {"role": "assistant", "content": "one", "phase": "commentary"}
    assert server.requests[-1]["input"][1] == expected
