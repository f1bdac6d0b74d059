"""Conversations of several turns, against servers that enforce each provider's rules."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from codriver.bridge.models.protocol import Message, ProviderData, ToolCall
from codriver.bridge.room.redaction import redact_value
from codriver.sandbox.redaction import Redactor
from tests.support import provider_servers as servers
from tests.support.model_clients import MESSAGES, TOOLS
from tests.support.provider_servers import PROVIDER_SERVERS, THOUGHT, compute_signature
from tests.support.scripted import make_shell_call

pytestmark = pytest.mark.parametrize("model", PROVIDER_SERVERS, indirect=True)

# What the second request must contain.
EXPECTED_REASONING = {
    servers.OllamaServer: THOUGHT,
    servers.AnthropicServer: THOUGHT,
    servers.ResponsesServer: compute_signature("rs_1"),
    servers.GeminiServer: compute_signature(THOUGHT),
    servers.DeepSeekServer: THOUGHT,
    servers.OpenRouterServer: compute_signature(THOUGHT),
}


async def run_turn(model, client, messages, text="Looking."):
    """Return `messages`, a reply with two calls, and their results."""
    model.add_replies([text, make_shell_call("ls"), make_shell_call("id")])
    response = await client.generate_response(messages, tools=TOOLS)
    assert (response.text, len(response.tool_calls)) == (text, 2)
    reply = Message("assistant", text, response.tool_calls, provider_data=response.provider_data)
    results = [Message("tool", f"ran {c.arguments['command']}", answers=c) for c in reply.calls]
    return [*messages, reply, *results]


async def test_reasoning_returns_after_storage_and_redaction(model, client):
    messages = await run_turn(model, client, [Message("system", "Be brief."), *MESSAGES])
    # A short secret can occur in a signature by chance.
    redactor = Redactor({"A": compute_signature(THOUGHT)[:5], "B": compute_signature("rs_1")[:5]})
    stored = msgspec.json.encode(redact_value(messages, redactor))
    messages = msgspec.json.decode(stored, type=list[Message])
    await run_turn(model, client, await run_turn(model, client, messages, ""))
    assert model.violations == []
    second_request = json.dumps(model.requests[1])
    assert EXPECTED_REASONING.get(type(model), "ran ls") in second_request
    assert "Looking." in second_request and "ran id" in second_request


async def test_reasoning_that_quotes_a_secret_is_dropped(model, client):
    messages = await run_turn(model, client, MESSAGES)
    messages = redact_value(messages, Redactor({"PASSWORD": "look first"}))
    await run_turn(model, client, messages)
    assert b"look first" not in msgspec.json.encode([messages, model.requests[-1]])


async def test_history_from_another_model_is_accepted(model, client):
    data = ProviderData("openai-chat other", {"reasoning_content": "foreign"})
    call = ToolCall("run_shell", {"command": "ls"}, "functions.run_shell:0", data)
    turn = [
        Message("assistant", "", (call,), provider_data=data),
        Message("tool", "", answers=call),
    ]
    await run_turn(model, client, [*MESSAGES, *turn, *turn])
    assert "foreign" not in json.dumps(model.requests)


async def test_irregular_history_is_accepted(model, client):
    task, reply, first_result, second_result = await run_turn(model, client, MESSAGES)
    order, empty_reply = Message("user", "Leave that host alone."), Message("assistant", " ")
    leaked_call = Message("assistant", "", (ToolCall("run_shell", {"command": "pwd"}),))
    histories = [
        [task, reply, first_result, order, order],
        [task, reply, first_result, order, second_result],
        [task, replace(reply, calls=reply.calls[:1]), first_result, empty_reply, order],
        [task, replace(reply, calls=()), order],
        [task, replace(reply, content="", calls=()), order],
        [task, leaked_call, order],
        [task, second_result, order],
    ]
    for history in histories:
        await run_turn(model, client, history)
        assert order.content in json.dumps(model.requests[-1])
    # Each rule is learned once.
    assert len(model.violations) <= 1


async def test_conversation_continues_after_compaction(model, client):
    _, *turn = await run_turn(model, client, MESSAGES)
    messages = await run_turn(model, client, [Message("user", "go, with a summary"), *turn])
    await run_turn(model, client, messages)
    is_prefix_signed = isinstance(model, servers.AnthropicServer)
    assert len(model.violations) == is_prefix_signed
    if is_prefix_signed:  # Only the block from before the compaction is omitted.
        assert json.dumps(model.requests[-1]).count(THOUGHT) == 1


async def test_usage_has_cached_tokens_apart(model, client):
    model.add_replies("ok")
    response = await client.generate_response(MESSAGES)
    assert (response.prompt_tokens, response.cached_tokens, response.reply_tokens) == (11, 5, 7)
