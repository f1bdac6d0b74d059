"""Ollama's native API. Unlike its /v1, it can set the context window and disable truncation."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from msgspec import Struct, field

from codriver.bridge.models.base_model import MAX_OUTPUT_TOKENS, BaseModel, ModelRequest
from codriver.bridge.models.history import get_provider_fields
from codriver.bridge.models.http_client import RequestRejected, iter_lines
from codriver.bridge.models.protocol import (
    Message,
    ModelCapabilities,
    ModelResponse,
    ToolCall,
    ToolDefinition,
)
from codriver.bridge.models.tool_arguments import parse_tool_call

# The models that `codriver setup` installs, in order of preference.
DEFAULT_MODEL = "qwen3.5:4b"
SMOLLM3_MODEL = "codriver-smollm3:3b"
SMOLLM2_MODEL = "codriver-smollm2:1.7b"
DEFAULT_CONTEXT_TOKENS = 16384
KEEP_ALIVE = "30m"


class _ModelDetails(Struct):
    capabilities: list[str] | None = None
    model_info: dict[str, Any] | None = None

    def to_capabilities(self, context_tokens: int) -> ModelCapabilities:
        info, capabilities = self.model_info or {}, self.capabilities or []
        max_tokens = info.get(f"{info.get('general.architecture')}.context_length")
        if isinstance(max_tokens, int) and max_tokens > 0:  # Ollama would clamp it silently.
            context_tokens = min(context_tokens, max_tokens)
        parameter_count = info.get("general.parameter_count")
        return ModelCapabilities(
            supports_tools="tools" in capabilities,
            supports_thinking="thinking" in capabilities,
            context_tokens=context_tokens,
            parameter_count=parameter_count if isinstance(parameter_count, int) else None,
        )


class _Tag(Struct):
    name: str
    remote_host: str | None = None


class _Tags(Struct):
    models: list[_Tag] | None


class _Function(Struct):
    name: str
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function
    id: str = ""


class _Message(Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _TokenLogProbability(Struct):
    logprob: float


class _Chunk(Struct):
    logprobs: list[_TokenLogProbability] | None = None
    message: _Message = field(default_factory=_Message)
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    eval_count: int = 0


class OllamaModel(BaseModel):
    api_name = "ollama"
    optional_parameters = ("logprobs",)

    async def warm_up(
        self, messages: Sequence[Message] = (), tools: Sequence[ToolDefinition] = ()
    ) -> None:
        await super().warm_up(messages, tools)
        if not self.delegate:
            await self._fill_cache(messages, tools)

    def _get_request_lock(self) -> AbstractAsyncContextManager[None]:
        return self.http_client.get_request_lock()

    async def list_local_models(self) -> list[str]:
        """Omit cloud models: a task goes to one only if the user names it."""
        tags = await self.http_client.fetch_json("api/tags", _Tags)
        return [tag.name for tag in tags.models or () if not tag.remote_host]

    async def _fetch_capabilities(self) -> ModelCapabilities:
        if not self.name:
            names = await self.list_local_models()
            default_names = [
                name for name in (DEFAULT_MODEL, SMOLLM3_MODEL, SMOLLM2_MODEL) if name in names
            ]
            if not default_names and len(names) != 1:
                raise self.build_missing_model_error(names, "run `codriver setup`")
            self.name = (default_names or names)[0]
        try:
            body = {"model": self.name}
            details = await self.http_client.fetch_json("api/show", _ModelDetails, body)
        except RequestRejected as error:
            if error.status != 404 or "model" not in error.detail:
                raise
            raise self.build_missing_model_error(
                await self.list_local_models(), "get it with `codriver setup --model NAME`"
            ) from None
        return details.to_capabilities(self._requested_context_tokens or DEFAULT_CONTEXT_TOKENS)

    async def _stream_response(self, body: dict[str, Any], request: ModelRequest) -> ModelResponse:
        texts: list[str] = []
        thinking = ""
        calls: list[ToolCall] = []
        log_probabilities: list[float] = []
        chunk = _Chunk()
        async with self.http_client.open_stream("api/chat", body) as response:
            async for line in iter_lines(self.http_client.iter_chunks(response)):
                chunk = self.http_client.decode_json(line, _Chunk)
                log_probabilities += [token.logprob for token in chunk.logprobs or ()]
                thinking += chunk.message.thinking or ""
                if chunk.message.content:
                    texts.append(chunk.message.content)
                    request.on_text(chunk.message.content)
                for call in chunk.message.tool_calls or ():
                    calls += parse_tool_call(call.function.name, call.function.arguments, call.id)
        if not chunk.done:  # Ollama also aborts like this when a model repeats one token.
            raise self.http_client.build_protocol_error("ended its response early")
        return ModelResponse(
            text="".join(texts),
            tool_calls=tuple(calls),
            is_truncated=chunk.done_reason == "length",
            prompt_tokens=chunk.prompt_eval_count,
            reply_tokens=chunk.eval_count,
            cached_tokens=chunk.prompt_eval_cached_count,
            provider_data=self._wrap_fields({"thinking": thinking} if thinking else {}),
            log_probability=sum(log_probabilities) if log_probabilities else None,
        )

    def _build_body(self, request: ModelRequest, capabilities: ModelCapabilities) -> dict[str, Any]:
        options = {
            "num_ctx": capabilities.context_tokens,
            "num_predict": request.max_tokens
            or min(MAX_OUTPUT_TOKENS, capabilities.context_tokens // 2),
            "temperature": request.temperature,
            "stop": list(request.stop) or None,
            # Ollama penalizes repetition by default, but a command must repeat names exactly.
            "repeat_penalty": 1 if request.temperature == 0 else None,
            "presence_penalty": 0 if request.temperature == 0 else None,
        }
        body = {
            "model": self.name,
            "messages": [_encode_message(message) for message in request.messages],
            "stream": True,
            "keep_alive": KEEP_ALIVE,
            # Otherwise an overflow silently drops the oldest messages, including the task.
            "truncate": False,
            "shift": False,
            "options": {key: value for key, value in options.items() if value is not None},
        }
        if request.with_log_probability:
            body["logprobs"] = True
        if request.tools:
            body["tools"] = request.encode_tools()
        if capabilities.supports_thinking and self._is_small(capabilities):
            body["think"] = False  # On a CPU, reasoning takes minutes per turn.
        return body


def _encode_message(message: Message) -> dict[str, Any]:
    encoded: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.calls:
        encoded["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.answers:
        encoded |= {"tool_name": message.answers.name, "tool_call_id": message.answers.id}
    return encoded | get_provider_fields(message)
