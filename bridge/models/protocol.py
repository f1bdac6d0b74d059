"""The `Model` protocol, its messages and its errors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from codriver.errors import ServiceError

TextCallback = Callable[[str], None]
# Models below this size get greedy decoding and the small-model profile. "8B" is up to 8.3e9.
SMALL_MODEL_PARAMETER_COUNT = 9_000_000_000
# The keys under which providers put reasoning as plain text.
REASONING_TEXT_KEYS = ("thinking", "reasoning", "reasoning_content", "summary", "text")


class ModelError(ServiceError):
    """The model server is unreachable, rejects a request, or sends an invalid response."""


class ContextOverflow(ModelError):
    """The messages exceed the model's context window."""


class ToolsUnsupported(ModelError):
    """The server rejected `tools`. From now on, `supports_tools` is False."""


class ProviderData(Struct, frozen=True):
    """Reasoning and signatures that must return to their model unchanged, or not at all."""

    # The API and the model that produced `fields`. No other model receives them.
    origin: str
    fields: dict[str, Any]

    def list_plain_texts(self) -> list[str]:
        """Return the strings that could quote a secret: no signatures, ids or ciphertext."""
        return list(_iter_plain_texts(self.fields, ""))


def _iter_plain_texts(value: object, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from _iter_plain_texts(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_plain_texts(child, key)
    elif isinstance(value, str) and key in REASONING_TEXT_KEYS:
        yield value


class ToolCall(Struct, frozen=True, omit_defaults=True):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    provider_data: ProviderData | None = None


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    calls: tuple[ToolCall, ...] = ()
    # For the role "tool": the call whose result this is.
    answers: ToolCall | None = None
    # For the role "assistant": `ModelResponse.provider_data`.
    provider_data: ProviderData | None = None


class ToolDefinition(Struct, frozen=True):
    name: str
    description: str
    # A JSON schema. Its "required" list gives the order of positional arguments.
    parameters: dict[str, Any]

    @property
    def required_names(self) -> tuple[str, ...]:
        return tuple(self.parameters.get("required", ()))


class ModelCapabilities(Struct, frozen=True, kw_only=True):
    supports_tools: bool
    supports_thinking: bool = False
    # The effective context window, which may be smaller than the requested one.
    context_tokens: int
    # None if the server does not report it.
    parameter_count: int | None = None
    model_name: str = ""


class ModelResponse(Struct, frozen=True, kw_only=True):
    """The encoded names are part of the output of `codriver bench --json`."""

    text: str
    tool_calls: tuple[ToolCall, ...] = field(default=(), name="calls")
    is_truncated: bool = field(default=False, name="cut")
    prompt_tokens: int = 0
    reply_tokens: int = 0
    # The part of `prompt_tokens` that the server read from its prompt cache.
    cached_tokens: int = 0
    # Summed over the reply's tokens. None unless requested and reported by the server.
    log_probability: float | None = None
    provider_data: ProviderData | None = None


class Model(Protocol):
    name: str

    async def get_capabilities(self) -> ModelCapabilities:
        """Query the server on the first call, and cache the result."""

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
        """Generate one response, and stream its text to `on_text`.

        If `max_tokens` or `temperature` is None, the client chooses a value for the model.
        """

    async def warm_up(
        self, messages: Sequence[Message] = (), tools: Sequence[ToolDefinition] = ()
    ) -> None:
        """Load a local model, and fill its prompt cache with `messages` and `tools`."""

    async def close(self) -> None: ...
