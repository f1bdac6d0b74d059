"""What every model API must do. A new API adds its server to `API_SERVERS`."""

import asyncio
import itertools
import json
import random
import re
import socket
import time

import pytest

from codriver.bridge.models.protocol import (
    ContextOverflow,
    Message,
    ModelError,
    ToolCall,
    ToolsUnsupported,
)
from tests.support.model_clients import MESSAGES, TOOLS
from tests.support.provider_servers import AnthropicServer
from tests.support.scripted import (
    RawResponse,
    ScriptedModel,
    TruncatedResponse,
    make_error_response,
    make_shell_call,
    make_tool_call,
)

KEY = "key-that-must-stay-secret"


def get_sent_key(model):
    headers = model.request_log[-1][1]
    if isinstance(model, AnthropicServer):
        return headers["x-api-key"]
    return headers["authorization"] and headers["authorization"].partition("Bearer ")[2]


def get_output_limit(body):
    options = get_sampling_options(body)
    return options.get("num_predict") or body.get("max_tokens") or body.get("max_output_tokens")


def get_sampling_options(body):
    return body.get("options", body)


def repeat_chunk(chunk, interval=0.01):
    while True:
        yield chunk
        time.sleep(interval)


async def test_text_is_streamed_unchanged(model, client):
    text, chunks = "naïve \u2028 lines \x85 stay\nwhole ✓", []
    model.add_replies(text)
    response = await client.generate_response(MESSAGES, on_text=chunks.append)
    assert (
        response.text,
        response.is_truncated,
        response.prompt_tokens,
        response.reply_tokens,
    ) == (
        text,
        False,
        11,
        7,
    )
    assert len(chunks) == 2 and "".join(chunks) == text


async def test_calls_are_repaired_and_get_distinct_ids(model, client):
    model.add_replies(
        [
            "First.",
            make_shell_call({"type": "string", "text": "id"}),
            make_tool_call("make_dir", path="x"),
        ]
    )
    response = await client.generate_response(MESSAGES, tools=TOOLS)
    assert [(c.name, c.arguments) for c in response.tool_calls] == [
        ("run_shell", {"command": "id"}),
        ("make_dir", {"path": "x"}),
    ]
    assert len({c.id for c in response.tool_calls} - {""}) == 2
    tool = model.requests[0]["tools"][0]
    assert tool.get("function", tool)["name"] == "run_shell"


async def test_tool_result_refers_to_its_call(model, client):
    call = ToolCall("run_shell", {"command": "id"}, "abc")
    model.add_replies("ok")
    await client.generate_response(
        [*MESSAGES, Message("assistant", "", (call,)), Message("tool", "uid=0", answers=call)]
    )
    [body] = model.requests
    _, assistant, result = map(json.dumps, body.get("messages") or body["input"])
    assert '"abc"' in assistant and '"abc"' in result and "uid=0" in result


async def test_truncated_response_has_no_calls(model, client):
    model.add_replies(TruncatedResponse(["so", make_shell_call("rm -r /tmp")]))
    response = await client.generate_response(MESSAGES, tools=TOOLS)
    assert (response.is_truncated, response.tool_calls) == (True, ())


async def test_stop_sequences_apply_if_the_server_ignores_them(model, client):
    model.add_replies("ls\n```\nmore")
    assert (await client.generate_response(MESSAGES, stop=["\n```"])).text == "ls"


async def test_reasoning_is_stripped(model, client):
    for reasoning in (
        "<think>maybe\n```bash\nrm -r x\n```\n</think>\n",
        "maybe\n```bash\nrm -r x\n```\n</think>\n",
        "也许\n```bash\nrm -r x\n```</think>",
        "first</think>```bash\nrm -r x\n```</think>",
        "[THINK]peut-être\n```bash\nrm -r x\n```[/THINK]",
    ):
        model.add_replies(f"{reasoning}No need.")
        assert (await client.generate_response(MESSAGES)).text == "No need."


async def test_quoted_reasoning_tag_is_content(model, client):
    response = "```bash\ngrep -c '</think>' log\n```"
    model.add_replies(response, f"```bash\nrm -r x\n```</think>{response}")
    assert [(await client.generate_response(MESSAGES)).text for _ in range(2)] == [
        response,
        response,
    ]


async def test_capabilities_are_fetched_once(model, open_client, url):
    model.tools, model.context = isinstance(model, AnthropicServer), 2048
    client = open_client(None, url, 9999)
    first, second = await asyncio.gather(client.get_capabilities(), client.get_capabilities())
    assert first is second
    assert (client.name, first.supports_tools, first.context_tokens) == (
        "scripted",
        model.tools,
        2048,
    )
    assert first.model_name == "scripted"
    assert len({path for path, _ in model.request_log}) == len(model.request_log)


async def test_small_model_uses_temperature_zero_until_a_retry(model, client):
    model.size = 10**9
    model.add_replies("", "second try")
    assert (await client.generate_response(MESSAGES)).text == "second try"
    first, second = (get_sampling_options(body)["temperature"] for body in model.requests)
    assert first == 0 < second


async def test_large_models_keep_their_own_sampling(model, client):
    model.add_replies("ok")
    client.http_client.is_loopback = False
    await client.generate_response(MESSAGES)
    assert "temperature" not in get_sampling_options(model.requests[0])


async def test_second_empty_response_is_returned(model, client):
    model.add_replies("", "", "unused")
    assert (await client.generate_response(MESSAGES)).text == ""


async def test_transient_errors_are_retried(model, client):
    model.add_replies(
        make_error_response(500, "the runner crashed"),
        RawResponse(model.encode_text_chunk("broken off")),
        "fine",
    )
    assert (await client.generate_response(MESSAGES)).text == "fine"


@pytest.mark.parametrize(
    "body", [b"", b"<html>\x1b[2J", b"\xff\xfe", b"[]", b"data: 7\n", b"data: " + b"[" * 99999]
)
async def test_invalid_response_gives_a_printable_error_after_three_attempts(model, client, body):
    model.add_replies(*[RawResponse(body)] * 9)
    with pytest.raises(ModelError, match="--model-url") as raised:
        await client.generate_response(MESSAGES)
    assert str(raised.value).isprintable()
    assert len(model.requests) == 3


async def test_an_error_inside_a_stream_is_reported(model, client):
    failure = model.encode_stream_error({"message": "out of memory"})
    model.add_replies(*[RawResponse(model.encode_text_chunk("half") + failure)] * 3)
    with pytest.raises(ModelError, match="said: out of memory"):
        await client.generate_response(MESSAGES)


@pytest.mark.parametrize("status", [429, 503, 529])
async def test_unavailable_server_is_retried_for_two_minutes(model, client, open_client, status):
    model.size = 10**9
    busy = make_error_response(status, "busy")
    overloaded = RawResponse(model.encode_stream_error({"type": "overloaded_error"}))
    model.add_replies(*[busy] * 6, overloaded, "fine", *[busy] * 9)
    assert (await client.generate_response(MESSAGES)).text == "fine"
    assert sum(open_client.retry_delays) == 120
    assert get_sampling_options(model.requests[-1])["temperature"] == 0
    with pytest.raises(ModelError, match="busy"):
        await client.generate_response(MESSAGES)
    assert len(model.replies) == 1


async def test_exhausted_quota_is_not_retried(model, client):
    model.add_replies(make_error_response(429, {"code": "insufficient_quota", "message": "none"}))
    with pytest.raises(ModelError, match="add credit"):
        await client.generate_response(MESSAGES)


async def test_remote_server_is_retried_after_a_connection_error(model, client, open_client):
    await client.get_capabilities()
    client.http_client.is_loopback = False
    model.__exit__()
    with pytest.raises(ModelError, match="cannot reach"):
        await client.generate_response(MESSAGES)
    assert sum(open_client.retry_delays) == 120


async def test_too_large_a_request_is_an_overflow(model, client):
    model.add_replies(make_error_response(413, {"code": "rate_limit_exceeded", "message": "TPM"}))
    with pytest.raises(ContextOverflow):
        await client.generate_response(MESSAGES)


async def test_malformed_call_is_reported_to_the_model(model, client):
    problem = "XML syntax error on line 8: element <function> closed by </parameter>"
    in_stream = RawResponse(model.encode_stream_error({"message": problem}))
    rejection = make_error_response(400, {"code": "tool_use_failed", "message": "Failed to call"})
    model.add_replies(in_stream, rejection, make_shell_call("ls"), *[in_stream] * 3)
    assert (await client.generate_response(MESSAGES, tools=TOOLS)).tool_calls
    assert problem in json.dumps(model.requests[1])
    assert "Failed to call" in json.dumps(model.requests[2])
    with pytest.raises(ToolsUnsupported):
        await client.generate_response(MESSAGES, tools=TOOLS)
    assert not (await client.get_capabilities()).supports_tools


async def test_greedy_repetition_is_retried_with_sampling(model, client):
    model.size = 10**9
    model.add_replies(TruncatedResponse("Let me check again. " * 200), "fine")
    response = await client.generate_response(MESSAGES)
    assert (response.text, response.reply_tokens) == ("fine", 14)
    assert get_sampling_options(model.requests[1])["temperature"] > 0


async def test_limit_spent_on_hidden_reasoning_is_raised(model, client):
    model.add_replies(TruncatedResponse(""), "answer", "next")
    for expected in ("answer", "next"):
        assert (await client.generate_response(MESSAGES, max_tokens=100)).text == expected
    assert [get_output_limit(body) for body in model.requests] == [100, 4196, 4196]


async def test_log_probability_is_summed_on_request(model, client):
    model.add_replies("one", "two", "three")
    assert (await client.generate_response(MESSAGES)).log_probability is None
    response = await client.generate_response(MESSAGES, with_log_probability=True, temperature=0.7)
    assert response.log_probability == (-0.1 if model.has_log_probability else None)
    assert get_sampling_options(model.requests[1])["temperature"] == 0.7
    model.log_probability = None
    response = await client.generate_response(MESSAGES, with_log_probability=True)
    assert response.log_probability is None


async def test_retry_after_is_honoured_up_to_a_limit(model, client, open_client):
    model.add_replies(
        make_error_response(429, "busy", retry_after="7.5"),
        make_error_response(429, "quota", retry_after="3600"),
    )
    with pytest.raises(ModelError, match="quota"):
        await client.generate_response(MESSAGES)
    assert open_client.retry_delays == [7.5]
    assert len(model.requests) == 2


@pytest.mark.parametrize(
    "error_body",
    [
        "the input length exceeds the context length",
        {"type": "exceed_context_size_error", "message": "too much"},
        {"message": "prompt is too long: 200001 tokens > 200000 maximum"},
        {"message": "The input token count (9) exceeds the maximum number of tokens allowed (8)"},
        {"message": "This model's maximum context length is 4096 tokens"},
    ],
)
async def test_overflow_raises_context_overflow(model, client, error_body):
    model.add_replies(make_error_response(400, error_body))
    with pytest.raises(ContextOverflow):
        await client.generate_response(MESSAGES)


async def test_rejected_tools_update_the_capabilities(model, client):
    model.add_replies(
        make_error_response(400, '"auto" tool choice requires --enable-auto-tool-choice')
    )
    with pytest.raises(ToolsUnsupported):
        await client.generate_response(MESSAGES, tools=TOOLS)
    assert not (await client.get_capabilities()).supports_tools


async def test_an_unknown_model_is_named(open_client, url):
    with pytest.raises(ModelError, match="nonesuch.*--model"):
        await open_client("nonesuch", url).generate_response(MESSAGES)


@pytest.mark.parametrize("path", ["", "/v1"])
async def test_connection_error_omits_the_password(open_client, path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{closed_port.getsockname()[1]}{path}"
        with pytest.raises(ModelError, match=f"reach a model server at http://{endpoint}.*setup"):
            await open_client("any", f"http://me:hunter2@{endpoint}").generate_response(MESSAGES)


@pytest.mark.parametrize("interval", [0.01, 5])
async def test_idle_or_slow_stream_times_out(model, open_client, url, interval):
    client = open_client("scripted", url)
    await client.get_capabilities()
    client.http_client._timeout = 0.2
    model.add_replies(RawResponse(repeat_chunk(b"\n", interval)))
    with pytest.raises(ModelError, match="--model-timeout"):
        await client.generate_response(MESSAGES)


async def test_oversized_response_is_rejected(model, client):
    model.add_replies(RawResponse(itertools.repeat(b"x" * 2**20)))
    with pytest.raises(ModelError, match="more than 32 MB"):
        await client.generate_response(MESSAGES)


async def test_cancellation_disconnects_and_releases_the_lock(model, client):
    model.add_replies(RawResponse(repeat_chunk(model.encode_text_chunk("on"))), "next")
    is_streaming = asyncio.Event()
    request = asyncio.create_task(
        client.generate_response(MESSAGES, on_text=lambda _: is_streaming.set())
    )
    await is_streaming.wait()
    request.cancel()
    assert await asyncio.to_thread(model.client_disconnected.wait, 20)
    assert (await client.generate_response(MESSAGES)).text == "next"


async def test_requests_to_one_server_run_in_fifo_order(model, open_client, url):
    clients = [open_client("scripted", url) for _ in range(4)]
    for client in clients:
        await client.get_capabilities()
    log = []

    def respond_slowly(body):
        log.append(re.search(r"request (\d)", json.dumps(body))[1])
        time.sleep(0.03)
        log.append("end")
        return "ok"

    model.add_replies(*[respond_slowly] * 4)
    await asyncio.gather(
        *(c.generate_response([Message("user", f"request {n}")]) for n, c in enumerate(clients))
    )
    assert log == ["0", "end", "1", "end", "2", "end", "3", "end"]


async def test_the_key_is_sent_and_never_shown(model, open_client, url, monkeypatch):
    monkeypatch.setenv("CODRIVER_API_KEY", KEY + "\r\n")
    model.add_replies(make_error_response(401, f"{KEY} is wrong"))
    with pytest.raises(ModelError, match="CODRIVER_API_KEY") as raised:
        await open_client("scripted", url).generate_response(MESSAGES)
    assert KEY not in str(raised.value)
    assert get_sent_key(model) == KEY


@pytest.mark.parametrize("provider", ["OPENAI", "ANTHROPIC"])
async def test_keys_are_sent_only_to_their_server(model, open_client, url, monkeypatch, provider):
    async def fetch_sent_key(url):
        await open_client("scripted", url).get_capabilities()
        return get_sent_key(model)

    monkeypatch.setenv(f"{provider}_API_KEY", KEY)
    assert await fetch_sent_key(url) is None
    monkeypatch.setenv(f"{provider}_BASE_URL", model.url[:-1])
    assert await fetch_sent_key(url) is None
    monkeypatch.setenv(f"{provider}_BASE_URL", model.url + "/")
    assert await fetch_sent_key(url) == KEY
    monkeypatch.setenv("CODRIVER_API_KEY", KEY)
    monkeypatch.setenv("OLLAMA_HOST", model.url)
    await fetch_sent_key(None)
    assert KEY not in str(model.request_log[-1][1])


async def test_redirects_and_proxies_receive_no_request(model, open_client, url, monkeypatch):
    with ScriptedModel() as other:
        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, other.url)
        model.add_replies(RawResponse(b"moved", 307, {"location": other.url + "/api/chat"}))
        with pytest.raises(ModelError, match="307"):
            await open_client("scripted", url).generate_response(MESSAGES)
        assert other.request_log == []


async def test_corrupt_stream_gives_a_response_or_a_model_error(model, client):
    rng = random.Random(1)
    model.add_replies("ok")
    await client.generate_response(MESSAGES)
    model.add_replies(["é text", make_shell_call("ls"), make_tool_call("read_file", path="a")])
    path = model.endpoint
    valid_body = model.handle_request(path, model.requests[0]).body
    mutations = [b"", b"null", b"[]", b"{}", b'"', b"\n", b"7", b"\xff", b"\\ud800", b"true"]
    outcomes = set()
    for _ in range(40):
        index = rng.randrange(len(valid_body))
        damaged = (
            valid_body[:index]
            + rng.choice(mutations)
            + valid_body[index + rng.choice([0, 1, 9, 999]) :]
        )
        model.routes[path] = RawResponse(damaged)
        try:
            response = await client.generate_response(MESSAGES)
            assert all(isinstance(c.arguments, dict) and c.id for c in response.tool_calls)
            outcomes.add("response")
        except ModelError:
            outcomes.add("error")
    assert outcomes == {"response", "error"}
