"""Anthropic's Messages API, with prompt caching and signed thinking blocks."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from codriver.bridge.models.base_model import BaseModel, ModelRequest
from codriver.bridge.models.history import Item, iter_reply_parts, pair_calls_with_results
from codriver.bridge.models.http_client import RequestRejected, TransientError
from codriver.bridge.models.protocol import Message, ModelCapabilities, ModelResponse, ToolCall
from codriver.bridge.models.tool_arguments import parse_tool_call

# Not the latest version, but the one that gateways and local servers also implement.
API_VERSION = "2023-06-01"
# These two apply if the server does not describe the model.
DEFAULT_CONTEXT_TOKENS = 200_000
DEFAULT_OUTPUT_TOKENS = 8192
MAX_OUTPUT_TOKENS = 32_000
COMPLETE_STOP_REASONS = ("end_turn", "tool_use", "stop_sequence")
CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


class _Support(Struct):
    supported: bool = False


class _Thinking(Struct):
    types: dict[str, _Support] = {}


class _Capabilities(Struct):
    thinking: _Thinking = field(default_factory=_Thinking)


class _ModelEntry(Struct):
    id: str
    max_input_tokens: int | None = None
    max_tokens: int | None = None
    capabilities: _Capabilities | None = None


class _ModelList(Struct):
    data: list[_ModelEntry]


class _Usage(Struct):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    partial_json: str = ""


class _Delta(Struct):
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    stop_reason: str | None = None


class _MessageStart(Struct):
    usage: _Usage | None = None


class _Event(Struct):
    index: int = 0
    message: _MessageStart = field(default_factory=_MessageStart)
    content_block: _Block | None = None
    delta: _Delta = field(default_factory=_Delta)
    usage: _Usage | None = None


class AnthropicModel(BaseModel):
    api_name = "anthropic"
    optional_parameters = ("temperature", "stop_sequences")
    _max_output_tokens = DEFAULT_OUTPUT_TOKENS
    _has_adaptive_thinking = False

    async def _fetch_capabilities(self) -> ModelCapabilities:
        entry = await self._find_model()
        self.name = self.name or entry.id
        self._max_output_tokens = min(entry.max_tokens or DEFAULT_OUTPUT_TOKENS, MAX_OUTPUT_TOKENS)
        thinking_types = (entry.capabilities or _Capabilities()).thinking.types
        self._has_adaptive_thinking = thinking_types.get("adaptive", _Support()).supported
        return ModelCapabilities(
            supports_tools=True,
            supports_thinking=self._has_adaptive_thinking,
            context_tokens=self._select_context(entry.max_input_tokens, DEFAULT_CONTEXT_TOKENS),
        )

    async def _find_model(self) -> _ModelEntry:
        if not self.name:
            entries = (await self.http_client.fetch_json("models", _ModelList)).data
            if len(entries) != 1:
                raise self.build_missing_model_error([entry.id for entry in entries], "load one")
            return entries[0]
        try:
            return await self.http_client.fetch_json(f"models/{self.name}", _ModelEntry)
        except (RequestRejected, TransientError):  # Gateways often serve only /messages.
            return _ModelEntry(self.name)

    async def _stream_response(self, body: dict[str, Any], request: ModelRequest) -> ModelResponse:
        blocks: dict[int, _Block] = {}
        usages: list[_Usage] = []
        stop_reason, client = None, self.http_client
        async with client.open_stream("messages", body) as stream:
            async for data in client.iter_event_data(stream):
                event = client.decode_json(data, _Event)
                usages += filter(None, (event.message.usage, event.usage))
                stop_reason = event.delta.stop_reason or stop_reason
                if event.content_block:
                    blocks[event.index] = event.content_block
                if block := blocks.get(event.index):
                    block.text += event.delta.text
                    block.thinking += event.delta.thinking
                    block.signature += event.delta.signature
                    block.partial_json += event.delta.partial_json
                if event.delta.text:
                    request.on_text(event.delta.text)
        if stop_reason is None:
            raise client.build_protocol_error("ended its response early")
        if stop_reason == "refusal":
            raise self._build_refusal_error()

        def get_count(name: str) -> int:  # The counts are cumulative, and optional in a delta.
            return max((getattr(usage, name) or 0 for usage in usages), default=0)

        cached_tokens = get_count("cache_read_input_tokens")
        uncached_tokens = get_count("input_tokens") + get_count("cache_creation_input_tokens")
        layout = [entry for block in blocks.values() if (entry := _build_layout_entry(block))]
        has_thinking = any(entry["item"] for entry in layout)
        return ModelResponse(
            text="".join(block.text for block in blocks.values()),
            tool_calls=tuple(
                call
                for block in blocks.values()
                if block.type == "tool_use"
                for call in parse_tool_call(block.name, block.partial_json or block.input, block.id)
            ),
            is_truncated=stop_reason not in COMPLETE_STOP_REASONS,
            prompt_tokens=uncached_tokens + cached_tokens,
            reply_tokens=get_count("output_tokens"),
            cached_tokens=cached_tokens,
            provider_data=self._wrap_fields({"layout": layout} if has_thinking else {}),
        )

    def _build_body(self, request: ModelRequest, capabilities: ModelCapabilities) -> dict[str, Any]:
        system = "\n\n".join(m.content for m in request.messages if m.role == "system")
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
        return {
            "model": self.name,
            "stream": True,
            "max_tokens": min(request.max_tokens or MAX_OUTPUT_TOKENS, self._max_output_tokens),
            # This breakpoint covers the tools too, and is shared by all tasks.
            "system": [{"type": "text", "text": system, **CACHE_BREAKPOINT}] if system else None,
            "messages": _encode_messages(request.messages),
            "tools": tools or None,
            "stop_sequences": [stop for stop in request.stop if stop.strip()] or None,
            "thinking": {"type": "adaptive"} if self._has_adaptive_thinking else None,
            "temperature": None if self._has_adaptive_thinking else request.temperature,
        }


def _build_layout_entry(block: _Block) -> Item | None:
    match block.type:
        case "thinking" if block.signature:
            fields = {"thinking": block.thinking, "signature": block.signature}
            return {"item": {"type": block.type, **fields}}
        case "redacted_thinking":
            return {"item": {"type": block.type, "data": block.data}}
        case "text":
            return {"item": {}, "length": len(block.text)}
        case "tool_use":
            return {"item": {}, "call_id": block.id}
    return None


def _encode_messages(messages: Sequence[Message]) -> list[Item]:
    turns: list[Item] = []
    for message in pair_calls_with_results([m for m in messages if m.role != "system"]):
        role = "assistant" if message.role == "assistant" else "user"
        if not (blocks := _encode_blocks(message)):
            continue
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    # The server searches only 20 blocks back from a breakpoint, so the previous one is repeated.
    for turn in [turn for turn in turns if turn["role"] == "user"][-2:]:
        turn["content"][-1] |= CACHE_BREAKPOINT
    return turns


def _encode_blocks(message: Message) -> list[Item]:
    if message.answers:
        result = {"type": "tool_result", "tool_use_id": _encode_id(message.answers)}
        return [result | {"content": message.content} if message.content.strip() else result]
    blocks: list[Item] = []
    for item, part in iter_reply_parts(message):
        if isinstance(part, ToolCall):
            call = {"id": _encode_id(part), "name": part.name, "input": part.arguments}
            blocks.append({"type": "tool_use", **call})
        else:
            blocks.append({"type": "text", "text": part} if part else item)
    return blocks


def _encode_id(call: ToolCall) -> str:
    """A continued task may have ids from another provider, such as `functions.run_shell:0`."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", call.id)
