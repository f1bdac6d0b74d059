"""The part of `Model` that all APIs share: caching, retries and response normalization."""

import asyncio
import re
import secrets
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.models.http_client import (
    HttpClient,
    MalformedCall,
    RequestRejected,
    TransientError,
)
from codriver.bridge.models.protocol import (
    SMALL_MODEL_PARAMETER_COUNT,
    Message,
    ModelCapabilities,
    ModelError,
    ModelResponse,
    ProviderData,
    TextCallback,
    ToolCall,
    ToolDefinition,
    ToolsUnsupported,
)
from codriver.bridge.models.retries import call_with_retries
from codriver.bridge.models.tool_arguments import repair_tool_call

# At temperature 0, a retry would repeat the invalid response.
RETRY_TEMPERATURE = 0.4
# Added to `max_tokens`, which counts reasoning; some models cannot turn reasoning off.
THINKING_TOKENS = 4096
# Ends a repetition loop on a server that has no output limit of its own.
MAX_OUTPUT_TOKENS = 12288
# Prose and code compress to about 40% of their size.
REPETITION_COMPRESSION_RATIO = 0.15
MAX_MALFORMED_CALLS = 3
MALFORMED_CALL_FEEDBACK = (
    "Your last tool call did not run, because it could not be parsed: {detail}\n"
    "Send it again, with valid syntax and every required parameter."
)
PROVIDER_DATA_ERROR = re.compile(r"(?i)signature|thinking|reasoning|encrypted")

REASONING_TAGS = r"(?:think|thinking|thought|seed:think)"
REASONING_START = re.compile(rf"\s*(?:<{REASONING_TAGS}>|\[THINK\]|◁think▷)")
_CLOSING_TAG = rf"(?:</{REASONING_TAGS}>|\[/THINK\]|◁/think▷)"
# A tag between a pair of quotes, as in `grep '</think>' log`, is content.
REASONING_END = re.compile(
    rf"""(?!(?<='){_CLOSING_TAG}'|(?<="){_CLOSING_TAG}\\?"|(?<=`){_CLOSING_TAG}`(?!`))"""
    + _CLOSING_TAG
)

T = TypeVar("T", Message, ToolCall)


class ModelRequest(Struct, frozen=True):
    messages: Sequence[Message]
    tools: Sequence[ToolDefinition] = ()
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    on_text: TextCallback = lambda _: None
    with_log_probability: bool = False

    def encode_tools(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": msgspec.to_builtins(t)} for t in self.tools]


class BaseModel(ABC):
    """A module for an API implements the three abstract methods."""

    # The value of the setting `model_api`.
    api_name: ClassVar[str]
    # A parameter in this list is omitted once the server has rejected it by name.
    optional_parameters: ClassVar[tuple[str, ...]] = ()

    def __init__(self, client: HttpClient, name: str | None, context_tokens: int | None) -> None:
        self.http_client = client
        # Empty until get_capabilities() has chosen the default model.
        self.name = name or ""
        # The client that sends the requests, if the server turned out to need another API.
        self.delegate: BaseModel | None = None
        self._requested_context_tokens = context_tokens
        self._capabilities: ModelCapabilities | None = None
        self.serializes_requests = True
        self._capabilities_lock = asyncio.Lock()
        self._rejected_parameters: set[str] = set()
        self._rejected_data_hashes: set[int] = set()

    @abstractmethod
    async def _fetch_capabilities(self) -> ModelCapabilities: ...

    @abstractmethod
    def _build_body(self, request: ModelRequest, capabilities: ModelCapabilities) -> dict[str, Any]:
        """Keys whose value is None are omitted from the request."""

    @abstractmethod
    async def _stream_response(
        self, body: dict[str, Any], request: ModelRequest
    ) -> ModelResponse: ...

    async def get_capabilities(self) -> ModelCapabilities:
        async with self._capabilities_lock:
            if self._capabilities is None:
                capabilities = await call_with_retries(lambda _: self._fetch_capabilities())
                self._capabilities = replace(capabilities, model_name=self.name)
            return self._capabilities

    async def generate_response(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolDefinition] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        on_text: TextCallback | None = None,
        temperature: float | None = None,
        with_log_probability: bool = False,
    ) -> ModelResponse:
        capabilities = await self.get_capabilities()
        if max_tokens and capabilities.supports_thinking:
            max_tokens += THINKING_TOKENS
        request = ModelRequest(
            messages,
            tools,
            stop,
            max_tokens,
            temperature,
            on_text or (lambda _: None),
            with_log_probability,
        )
        try:
            response = await self._send_with_retries(request, capabilities)
            is_hidden = response.is_truncated and not response.text.strip()
            if is_hidden and max_tokens and not (tools or capabilities.supports_thinking):
                # Without tools, only reasoning is hidden, so it has used up `max_tokens`.
                self._capabilities = replace(capabilities, supports_thinking=True)
                request = replace(request, max_tokens=max_tokens + THINKING_TOKENS)
                return _add_usage(await self._send_with_retries(request, capabilities), response)
            return response
        except ToolsUnsupported:
            self._capabilities = replace(capabilities, supports_tools=False)
            raise

    async def _send_with_retries(
        self, request: ModelRequest, capabilities: ModelCapabilities
    ) -> ModelResponse:
        is_greedy = request.temperature is None and self._is_small(capabilities)
        malformed_calls: list[MalformedCall] = []
        discarded = ModelResponse(text="")

        async def send_attempt(invalid_count: int) -> ModelResponse:
            nonlocal discarded
            attempt = request
            if is_greedy:
                attempt = replace(attempt, temperature=RETRY_TEMPERATURE if invalid_count else 0)
            if malformed_calls:
                feedback = MALFORMED_CALL_FEEDBACK.format(detail=malformed_calls[-1].detail)
                attempt = replace(attempt, messages=[*request.messages, Message("user", feedback)])
            try:
                response = _normalize_response(await self.send_request(attempt), request)
            except MalformedCall as error:
                malformed_calls.append(error)
                if request.tools and len(malformed_calls) == MAX_MALFORMED_CALLS:
                    raise ToolsUnsupported(str(error)) from None
                raise
            # Ollama drops some malformed calls silently, and greedy decoding can loop.
            is_empty = not (response.text.strip() or response.tool_calls or response.is_truncated)
            is_loop = is_greedy and response.is_truncated and _is_repetitive(response)
            if invalid_count == 0 and (is_empty or is_loop):
                discarded = response
                raise TransientError("the response is empty or repetitive")
            return _add_usage(response, discarded)

        return await call_with_retries(send_attempt)

    async def send_request(self, request: ModelRequest) -> ModelResponse:
        """Send `request`, and send it again for as long as a rejection states a new rule."""
        while not self.delegate:
            messages = [self._filter_message(message) for message in request.messages]
            body = self._build_body(
                replace(request, messages=messages), await self.get_capabilities()
            )
            body = {
                k: v for k, v in body.items() if not (v is None or k in self._rejected_parameters)
            }
            try:
                async with self._get_request_lock():
                    return await self._stream_response(body, request)
            except RequestRejected as error:
                if error.status not in (400, 404, 422) or not (
                    self._adapt_to_rejection(error, body)
                    or self._reject_provider_data(error, messages)
                ):
                    raise
        return await self.delegate.send_request(request)

    async def warm_up(
        self, messages: Sequence[Message] = (), tools: Sequence[ToolDefinition] = ()
    ) -> None:
        """Send no request by default, because it may cost money."""
        await self.get_capabilities()
        if self.delegate:
            await self.delegate.warm_up(messages, tools)

    async def close(self) -> None:
        if self.delegate:
            await self.delegate.close()
        await self.http_client.close()

    def build_missing_model_error(self, names: Sequence[str], remediation: str) -> ModelError:
        problem = f"has no model {self.name!r}" if self.name else "has no default model"
        choices = f"give --model one of {', '.join(map(repr, names[:12]))}, or " if names else ""
        return ModelError(f"{self.http_client.description} {problem}; {choices}{remediation}")

    def _build_refusal_error(self) -> ModelError:
        return ModelError(
            f"{self.http_client.description} refused the request under its usage policy"
        )

    async def _fill_cache(
        self, messages: Sequence[Message], tools: Sequence[ToolDefinition]
    ) -> None:
        await self.send_request(ModelRequest(messages, tools, max_tokens=1))

    def _get_request_lock(self) -> AbstractAsyncContextManager[None]:
        """Concurrent requests to a local server would evict each other's prompt cache."""
        if self.serializes_requests and self.http_client.is_loopback:
            return self.http_client.get_request_lock()
        return nullcontext()

    def _adapt_to_rejection(self, error: RequestRejected, body: dict[str, Any]) -> bool:
        """Return whether the next request will differ from `body`."""
        names = body.keys() & self.optional_parameters & set(re.findall(r"\w+", error.detail))
        self._rejected_parameters |= names
        return bool(names)

    def _reject_provider_data(self, error: RequestRejected, messages: Sequence[Message]) -> bool:
        """A signature can cover the preceding messages, so compaction invalidates it."""
        if not PROVIDER_DATA_ERROR.search(error.detail):
            return False
        owners: list[Message | ToolCall] = [*messages, *(c for m in messages for c in m.calls)]
        hashes = {_hash_data(owner.provider_data) for owner in owners if owner.provider_data}
        self._rejected_data_hashes |= hashes
        return bool(hashes)

    @property
    def _origin(self) -> str:
        return f"{self.api_name} {self.name}"

    def _wrap_fields(self, fields: dict[str, Any]) -> ProviderData | None:
        return ProviderData(self._origin, fields) if fields else None

    def _filter_message(self, message: Message) -> Message:
        if any(call.provider_data for call in message.calls):
            message = replace(message, calls=tuple(map(self._filter_data, message.calls)))
        return self._filter_data(message)

    def _filter_data(self, owner: T) -> T:
        """Remove provider data that belongs to another model, or that the server has rejected."""
        data, rejected = owner.provider_data, self._rejected_data_hashes
        if data and (data.origin != self._origin or (rejected and _hash_data(data) in rejected)):
            return replace(owner, provider_data=None)
        return owner

    def _select_context(self, max_tokens: int | None, default: int) -> int:
        context_tokens = self._requested_context_tokens or max_tokens or default
        return min(context_tokens, max_tokens or context_tokens)

    def _is_small(self, capabilities: ModelCapabilities) -> bool:
        if capabilities.parameter_count is None:
            return self.http_client.is_loopback
        return capabilities.parameter_count < SMALL_MODEL_PARAMETER_COUNT


def _hash_data(data: ProviderData) -> int:
    return hash(msgspec.json.encode(data))


def _is_repetitive(response: ModelResponse) -> bool:
    reasoning = response.provider_data.list_plain_texts() if response.provider_data else []
    tail = (response.text or "".join(reasoning))[-2000:].encode()
    return len(zlib.compress(tail)) < len(tail) * REPETITION_COMPRESSION_RATIO


def _add_usage(response: ModelResponse, discarded: ModelResponse) -> ModelResponse:
    return replace(
        response,
        prompt_tokens=response.prompt_tokens + discarded.prompt_tokens,
        reply_tokens=response.reply_tokens + discarded.reply_tokens,
        cached_tokens=response.cached_tokens + discarded.cached_tokens,
    )


def _strip_reasoning(text: str) -> str:
    """Some chat templates put the opening tag in the prompt, so the closing tag alone decides."""
    *reasoning, answer = REASONING_END.split(text)
    if REASONING_START.match(answer):
        return ""
    return answer.lstrip() if reasoning else answer


def _normalize_response(response: ModelResponse, request: ModelRequest) -> ModelResponse:
    # A command in the model's reasoning must not be parsed as a call.
    text = _strip_reasoning(response.text)
    is_truncated = response.is_truncated
    for stop in request.stop:  # Some servers ignore stop sequences.
        text, matched_stop, _ = text.partition(stop)
        is_truncated = is_truncated and not matched_stop
    calls: dict[str, ToolCall] = {}
    for call in () if response.is_truncated else response.tool_calls:
        # Nine alphanumeric characters: the only format that every chat template accepts.
        call_id = call.id if call.id and call.id not in calls else secrets.token_hex(5)[:9]
        calls[call_id] = replace(repair_tool_call(call, request.tools), id=call_id)
    return replace(response, text=text, tool_calls=tuple(calls.values()), is_truncated=is_truncated)
