"""OpenAI's Responses API. The server stores nothing: reasoning returns to it encrypted."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from codriver.bridge.models.base_model import BaseModel, ModelRequest
from codriver.bridge.models.history import Item, iter_reply_parts, pair_calls_with_results
from codriver.bridge.models.http_client import RequestRejected
from codriver.bridge.models.openai_catalog import find_model
from codriver.bridge.models.protocol import Message, ModelCapabilities, ModelResponse, ToolCall
from codriver.bridge.models.tool_arguments import parse_tool_call

# OpenAI's model list has no context windows.
DEFAULT_CONTEXT_TOKENS = 128_000
MIN_OUTPUT_TOKENS = 16


class _ContentPart(Struct):
    type: str = ""
    text: str = ""


class _OutputItem(Struct, omit_defaults=True):
    type: str
    id: str | None = None
    content: list[_ContentPart] | None = None
    phase: str | None = None
    summary: list[Any] | None = None
    encrypted_content: str | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content or () if part.type == "output_text")


class _InputDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: _InputDetails | None = None


class _Response(Struct):
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    item: _OutputItem | None = None
    response: _Response = field(default_factory=_Response)


class OpenAIResponsesModel(BaseModel):
    api_name = "openai-responses"
    optional_parameters = ("temperature", "include")

    async def _fetch_capabilities(self) -> ModelCapabilities:
        entry = await find_model(self)
        self.name = self.name or entry.id
        return entry.to_capabilities(self._select_context(entry.max_tokens, DEFAULT_CONTEXT_TOKENS))

    def _adapt_to_rejection(self, error: RequestRejected, body: dict[str, Any]) -> bool:
        # A model without reasoning rejects `include`, and the error does not name it.
        if "encrypted content is not supported" in error.detail.lower() and "include" in body:
            self._rejected_parameters.add("include")
            return True
        return super()._adapt_to_rejection(error, body)

    async def _stream_response(self, body: dict[str, Any], request: ModelRequest) -> ModelResponse:
        items: list[_OutputItem] = []
        last_event, client = None, self.http_client
        async with client.open_stream("responses", body) as stream:
            async for data in client.iter_event_data(stream):
                event = client.decode_json(data, _Event)
                match event.type:
                    case "response.output_text.delta" if isinstance(event.delta, str):
                        request.on_text(event.delta)
                    case "response.output_item.done" if event.item:
                        items.append(event.item)
                    case "response.completed" | "response.incomplete":
                        last_event = event
                    case "response.failed":
                        raise client.classify_error(msgspec.json.encode(event.response))
                    case "error":
                        raise client.classify_error(data)
        if last_event is None:
            raise client.build_protocol_error("ended its response early")
        if any(part.type == "refusal" for item in items for part in item.content or ()):
            raise self._build_refusal_error()
        usage = last_event.response.usage or _Usage()
        return ModelResponse(
            text="".join(item.text for item in items),
            tool_calls=tuple(
                call
                for item in items
                if item.type == "function_call"
                for call in parse_tool_call(item.name, item.arguments, item.call_id)
            ),
            is_truncated=last_event.type == "response.incomplete",
            prompt_tokens=usage.input_tokens,
            reply_tokens=usage.output_tokens,
            cached_tokens=(usage.input_tokens_details or _InputDetails()).cached_tokens or 0,
            provider_data=self._wrap_fields(_build_provider_fields(items)),
        )

    def _build_body(self, request: ModelRequest, capabilities: ModelCapabilities) -> dict[str, Any]:
        # Strict mode would make every optional parameter required.
        tools = [
            {"type": "function", "strict": False, **msgspec.to_builtins(tool)}
            for tool in request.tools
        ]
        return {
            "model": self.name,
            "input": _encode_messages(request.messages),
            "stream": True,
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "tools": tools or None,
            "temperature": request.temperature,
            "max_output_tokens": request.max_tokens and max(request.max_tokens, MIN_OUTPUT_TOKENS),
        }


def _build_provider_fields(items: Sequence[_OutputItem]) -> dict[str, Any]:
    # An id refers to the reply's reasoning, which the server knows only if it is sent back.
    has_reasoning = any(item.encrypted_content for item in items)
    layout: list[Item] = []
    for item in items:
        stored = {"id": item.id} if item.id and has_reasoning else {}
        if item.type == "reasoning" and item.encrypted_content:
            layout.append({"item": {"summary": [], **msgspec.to_builtins(item)}})
        elif item.type == "message":
            phase = {"phase": item.phase} if item.phase else {}
            layout.append({"item": stored | phase, "length": len(item.text)})
        elif item.type == "function_call":
            layout.append({"item": stored, "call_id": item.call_id})
    return {"layout": layout} if any(entry["item"] for entry in layout) else {}


def _encode_messages(messages: Sequence[Message]) -> list[Item]:
    items: list[Item] = []
    for message in pair_calls_with_results(messages):
        if message.answers:
            result = {"call_id": message.answers.id, "output": message.content}
            items.append({"type": "function_call_output", **result})
        elif message.role != "assistant":
            items.append({"role": message.role, "content": message.content})
        else:
            items += [_encode_part(item, part) for item, part in iter_reply_parts(message)]
            # The server rejects reasoning whose call was dropped, as a duplicate is.
            while items[-1].get("type") == "reasoning":
                items.pop()
    return items


def _encode_part(item: Item, part: str | ToolCall | None) -> Item:
    if isinstance(part, ToolCall):
        call = {"call_id": part.id, "name": part.name, "arguments": json.dumps(part.arguments)}
        return item | {"type": "function_call", **call}
    if part is None:
        return item
    if "id" not in item:
        return item | {"role": "assistant", "content": part}
    content = [{"type": "output_text", "text": part, "annotations": []}]
    return item | {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
    }
