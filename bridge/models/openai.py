"""The chat completions API of OpenAI and of the servers that are compatible with it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from codriver.bridge.models.base_model import (
    MAX_OUTPUT_TOKENS,
    THINKING_TOKENS,
    BaseModel,
    ModelRequest,
)
from codriver.bridge.models.history import Item, get_provider_fields, pair_calls_with_results
from codriver.bridge.models.http_client import HttpClient, RequestRejected, TransientError
from codriver.bridge.models.ollama import OllamaModel
from codriver.bridge.models.openai_catalog import find_model
from codriver.bridge.models.openai_responses import OpenAIResponsesModel
from codriver.bridge.models.openai_stream import Chunk, ReplyAssembler
from codriver.bridge.models.protocol import (
    ContextOverflow,
    Message,
    ModelCapabilities,
    ModelResponse,
    ToolCall,
    ToolDefinition,
)

# Used if the server reports no context window. Too large is safe: an overflow is an error.
DEFAULT_CONTEXT_TOKENS = 32768
# The default context window of an Ollama server that exposes only its /v1.
OLLAMA_CONTEXT_TOKENS = 4096
# The errors by which a server states a rule. The rule then applies to all later requests.
RULE_ERRORS = {
    "alternating_roles": re.compile(r"(?i)after role|roles must alternate|message_order"),
    "signed_calls": re.compile(r"(?i)missing.*thought_signature"),
    "reasoning_content": re.compile(
        r"(?i)reasoning_content.*(must|missing)|missing.*reasoning_content"
    ),
    "no_reasoning": re.compile(r"reasoning_effort"),
}
# Gemini's documented value for a call that it did not generate.
PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class _GenerationSettings(Struct):
    n_ctx: int = 0


class _LlamaCppProperties(Struct):
    default_generation_settings: _GenerationSettings = field(default_factory=_GenerationSettings)
    chat_template_caps: dict[str, Any] = {}


class OpenAIModel(BaseModel):
    api_name = "openai-chat"
    optional_parameters = ("max_tokens", "temperature", "stop", "stream_options", "logprobs")

    def __init__(self, client: HttpClient, name: str | None, context_tokens: int | None) -> None:
        super().__init__(client, name, context_tokens)
        self.may_use_responses_api = True
        self._rules: set[str] = set()
        self._root_client = client.derive_client(client.url.rpartition("/")[0])
        self._is_llama_cpp = False

    async def warm_up(
        self, messages: Sequence[Message] = (), tools: Sequence[ToolDefinition] = ()
    ) -> None:
        await super().warm_up(messages, tools)
        if messages and self._is_llama_cpp:
            await self._fill_cache(messages, tools)

    async def close(self) -> None:
        await self._root_client.close()
        await super().close()

    async def _fetch_capabilities(self) -> ModelCapabilities:
        entry = await find_model(self)
        self.name = self.name or entry.id
        max_tokens, supports_tools = entry.max_tokens, True
        self._is_llama_cpp = entry.owned_by == "llamacpp"
        with suppress(RequestRejected, TransientError):
            if entry.owned_by == "library":
                # Ollama's /v1 silently drops the oldest messages, so use its native API.
                max_tokens = OLLAMA_CONTEXT_TOKENS
                ollama = OllamaModel(self._root_client, self.name, self._requested_context_tokens)
                capabilities, self.delegate = await ollama.get_capabilities(), ollama
                return capabilities
            if self._is_llama_cpp:
                props = await self._root_client.fetch_json("props", _LlamaCppProperties)
                max_tokens = props.default_generation_settings.n_ctx
                supports_tools = bool(props.chat_template_caps.get("supports_tool_calls", True))
        capabilities = entry.to_capabilities(
            self._select_context(max_tokens, DEFAULT_CONTEXT_TOKENS)
        )
        return replace(capabilities, supports_tools=capabilities.supports_tools and supports_tools)

    async def send_request(self, request: ModelRequest) -> ModelResponse:
        try:
            return await super().send_request(request)
        except RequestRejected as error:
            is_missing = error.status in (404, 405)
            if not (is_missing and isinstance(self.delegate, OpenAIResponsesModel)):
                raise
        # A gateway relayed the advice to use /responses, but does not serve that path.
        self.delegate, self.may_use_responses_api = None, False
        return await super().send_request(request)

    def _adapt_to_rejection(self, error: RequestRejected, body: dict[str, Any]) -> bool:
        if "/responses" in error.detail and self.may_use_responses_api:
            self.delegate = OpenAIResponsesModel(self.http_client, self.name, None)
            return True
        rules = {rule for rule, pattern in RULE_ERRORS.items() if pattern.search(error.detail)}
        if new_rules := rules - self._rules:
            self._rules |= new_rules
        return bool(new_rules) or super()._adapt_to_rejection(error, body)

    async def _stream_response(self, body: dict[str, Any], request: ModelRequest) -> ModelResponse:
        assembler, client = ReplyAssembler(request.on_text), self.http_client
        async with client.open_stream("chat/completions", body) as stream:
            async for data in client.iter_event_data(stream):
                if data == b"[DONE]":
                    assembler.finish_reason = assembler.finish_reason or "stop"
                else:
                    assembler.add_chunk(client.decode_json(data, Chunk))
        response = assembler.build_response(self._wrap_fields)
        is_empty = not (response.text or response.tool_calls or response.reply_tokens)
        # LM Studio reports an overflow as a successful empty response.
        if is_empty and len(json.dumps(body)) > 3 * (await self.get_capabilities()).context_tokens:
            raise ContextOverflow("the messages exceed the model's context window; shorten them")
        if assembler.finish_reason in (None, "error"):
            raise client.build_protocol_error("ended its response early")
        return response

    def _build_body(self, request: ModelRequest, capabilities: ModelCapabilities) -> dict[str, Any]:
        messages = pair_calls_with_results(request.messages)
        if "alternating_roles" in self._rules:
            messages = _alternate_roles(messages)
        max_tokens = request.max_tokens
        # Hosted services have their own limit, and some charge this one against the rate limit.
        if max_tokens is None and (self.http_client.is_loopback or self._is_llama_cpp):
            # A prompt takes up to 3/4 of the window, and vLLM rejects a sum that exceeds it.
            max_tokens = min(MAX_OUTPUT_TOKENS, capabilities.context_tokens // 4)
        body = {
            "model": self.name,
            "messages": [self._encode_message(message) for message in messages],
            "stream": True,
            "stream_options": {"include_usage": True},
            "tools": request.encode_tools() or None,
            "stop": list(request.stop[:4]) or None,
            "temperature": request.temperature,
            "max_tokens": max_tokens,
            "logprobs": request.with_log_probability or None,
            "reasoning_effort": "none" if "no_reasoning" in self._rules else None,
        }
        if max_tokens and "max_tokens" in self._rejected_parameters:
            body["max_completion_tokens"] = max_tokens + THINKING_TOKENS
        return body

    def _encode_message(self, message: Message) -> Item:
        encoded: Item = {"role": message.role, "content": message.content}
        if message.answers:
            encoded["tool_call_id"] = message.answers.id
        if message.calls:
            encoded["tool_calls"] = calls = [_encode_call(call) for call in message.calls]
            if "signed_calls" in self._rules:
                calls[0].setdefault("extra_content", PLACEHOLDER_SIGNATURE)
        if message.role == "assistant" and "reasoning_content" in self._rules:
            encoded["reasoning_content"] = " "
        return encoded | get_provider_fields(message)


def _encode_call(call: ToolCall) -> Item:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function, **get_provider_fields(call)}


def _alternate_roles(messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        last_role = turns[-1].role if turns else None
        if last_role == message.role != "tool":
            message = replace(message, content=f"{turns.pop().content}\n\n{message.content}")
        elif (last_role, message.role) == ("tool", "user"):
            turns.append(Message("assistant", "[results received]"))
        turns.append(message)
    return turns
