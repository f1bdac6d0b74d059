"""Applies a `Redactor` to structured values and to a model's requests."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.models import protocol
from codriver.bridge.models.protocol import Message, Model, ProviderData, ToolDefinition
from codriver.sandbox.redaction import Redactor

T = TypeVar("T")
# String fields that hold a member's id or a checkpoint's mark, which must stay usable.
IDENTIFIER_FIELDS = frozenset({"id", "mark", "before", "after", "target"})


def redact_value(value: T, redactor: Redactor) -> T:
    """Redacts every free-text string. Structs are copied; dataclasses are updated in place."""
    return cast(T, _redact_item(value, redactor)) if redactor else value


def _redact_item(value: Any, redactor: Redactor) -> Any:
    # It is signed, so it is kept whole or dropped.
    if isinstance(value, ProviderData):
        texts = value.list_plain_texts()
        return value if _redact_item(texts, redactor) == texts else None
    # A rewritten enum member could not be decoded again.
    if isinstance(value, str) and not isinstance(value, Enum):
        return redactor.redact_text(value)
    if isinstance(value, dict):
        return dict(_redact_item(list(value.items()), redactor))
    if isinstance(value, deque):
        return deque((_redact_item(item, redactor) for item in value), value.maxlen)
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(_redact_item(item, redactor) for item in value)
    if not isinstance(value, Struct) and not dataclasses.is_dataclass(value):
        return value
    changes = {}
    for name in _list_text_fields(cast(Any, type(value))):
        field = getattr(value, name)
        if (redacted := _redact_item(field, redactor)) != field:
            changes[name] = redacted
    if isinstance(value, Struct):
        return replace(value, **changes) if changes else value
    vars(value).update(changes)
    return value


@cache
def _list_text_fields(cls: type) -> list[str]:
    names = getattr(cls, "__struct_fields__", None) or getattr(cls, "__dataclass_fields__", ())
    hints = get_type_hints(cls)
    return [
        name
        for name in names
        if not any(get_origin(hint) is Literal for hint in (hints[name], *get_args(hints[name])))
        and not (name in IDENTIFIER_FIELDS and hints[name] in (str, str | None))
    ]


class RedactingModel:
    """A `Model` whose requests and streamed text pass through the current redactor."""

    def __init__(self, model: Model, get_redactor: Callable[[], Redactor]) -> None:
        self.name = model.name
        self._model = model
        self._get_redactor = get_redactor

    async def get_capabilities(self) -> protocol.ModelCapabilities:
        return await self._model.get_capabilities()

    async def generate_response(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolDefinition] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        with_log_probability: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> protocol.ModelResponse:
        redactor = self._get_redactor()
        stream = redactor.create_stream()

        def emit_text(data: bytes) -> None:
            if data and on_text:
                on_text(data.decode(errors="replace"))

        def feed_text(text: str) -> None:
            emit_text(stream.feed(text.encode(errors="replace")))

        response = await self._model.generate_response(
            redact_value(list(messages), redactor),
            tools=tools,
            stop=stop,
            max_tokens=max_tokens,
            temperature=temperature,
            with_log_probability=with_log_probability,
            on_text=feed_text if on_text else None,
        )
        emit_text(stream.flush())
        return response

    async def warm_up(
        self, messages: Sequence[Message] = (), tools: Sequence[ToolDefinition] = ()
    ) -> None:
        await self._model.warm_up(redact_value(list(messages), self._get_redactor()), tools)

    async def close(self) -> None:
        await self._model.close()
