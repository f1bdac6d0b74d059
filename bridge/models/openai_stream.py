"""Assembles a reply from the chunks of a chat completion."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.models.protocol import ModelResponse, ProviderData, TextCallback
from codriver.bridge.models.tool_arguments import parse_tool_call

# By the type of an OpenRouter reasoning block: the field that arrives in fragments.
FRAGMENTED_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    # Gemini's thought signature.
    extra_content: dict[str, Any] | None = None


class _ContentPart(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    # Mistral sends a list, which also has parts of the type "thinking".
    content: str | list[_ContentPart] | None = None
    tool_calls: list[_ToolCallDelta] | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: dict[str, Any] | None = None


class _TokenLogProbability(Struct):
    logprob: float | None = None


class _LogProbabilities(Struct):
    content: list[_TokenLogProbability] | None = None


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _LogProbabilities | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    # DeepSeek's name for the cached tokens.
    prompt_cache_hit_tokens: int | None = None


class Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class _PartialCall(Struct):
    id: str
    name: str
    fragments: list[str] = []
    provider_fields: dict[str, Any] = {}

    def is_ended_by(self, delta_id: str | None, fragment: str) -> bool:
        if delta_id and self.id:
            return delta_id != self.id
        return bool(self.fragments) and self.fragments[-1][-1] == "}" and fragment.startswith("{")


class ReplyAssembler:
    def __init__(self, on_text: TextCallback) -> None:
        self.finish_reason: str | None = None
        self._on_text = on_text
        self._texts: list[str] = []
        self._messages: list[_Message] = []
        self._log_probabilities: list[float] = []
        self._usage = _Usage()

    def add_chunk(self, chunk: Chunk) -> None:
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or [])[:1]:
            message = choice.delta or choice.message or _Message()
            self._messages.append(message)
            default_reason = "stop" if choice.message else self.finish_reason
            self.finish_reason = choice.finish_reason or default_reason
            tokens = (choice.logprobs or _LogProbabilities()).content or ()
            self._log_probabilities += [t.logprob for t in tokens if t.logprob is not None]
            text = message.content
            if isinstance(text, list):
                text = "".join(part.text for part in text if part.type == "text")
            if text:
                self._texts.append(text)
                self._on_text(text)

    def build_response(
        self, wrap_fields: Callable[[dict[str, Any]], ProviderData | None]
    ) -> ModelResponse:
        deltas = [delta for message in self._messages for delta in message.tool_calls or ()]
        usage, details = self._usage, self._usage.prompt_tokens_details or _PromptDetails()
        return ModelResponse(
            text="".join(self._texts),
            tool_calls=tuple(
                replace(
                    call,
                    provider_data=wrap_fields(
                        partial.provider_fields if call.id == partial.id else {}
                    ),
                )
                for partial in _assemble_tool_calls(deltas)
                for call in parse_tool_call(partial.name, "".join(partial.fragments), partial.id)
            ),
            is_truncated=self.finish_reason in ("length", "model_length", "content_filter"),
            prompt_tokens=usage.prompt_tokens or 0,
            reply_tokens=usage.completion_tokens or 0,
            cached_tokens=details.cached_tokens or usage.prompt_cache_hit_tokens or 0,
            log_probability=sum(self._log_probabilities) if self._log_probabilities else None,
            provider_data=wrap_fields(_assemble_provider_fields(self._messages)),
        )


def _assemble_tool_calls(deltas: Sequence[_ToolCallDelta]) -> list[_PartialCall]:
    """Servers differ in their use of `index` and `id`, but every call starts with a name."""
    calls: list[_PartialCall] = []
    calls_by_index: dict[int | None, _PartialCall] = {}
    for delta in deltas:
        function, call = delta.function or _Function(), calls_by_index.get(delta.index)
        fragment = function.arguments or ""
        fragment = fragment if isinstance(fragment, str) else json.dumps(fragment)
        if function.name and (call is None or call.is_ended_by(delta.id, fragment)):
            call = calls_by_index[delta.index] = _PartialCall(delta.id or "", function.name)
            calls.append(call)
        if call and fragment:
            call.fragments.append(fragment)
        if call and delta.extra_content:
            call.provider_fields["extra_content"] = delta.extra_content
    return calls


def _assemble_provider_fields(messages: Sequence[_Message]) -> dict[str, Any]:
    fields = {
        "reasoning_content": "".join(m.reasoning_content or "" for m in messages),
        "reasoning_details": _merge_blocks(
            [b for m in messages for b in m.reasoning_details or ()]
        ),
        "extra_content": next((m.extra_content for m in messages if m.extra_content), None),
    }
    return {name: value for name, value in fields.items() if value}


def _merge_blocks(fragments: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A signature covers a whole block and ends it. `index` alone does not identify a block."""
    blocks: list[dict[str, Any]] = []
    for fragment in fragments:
        name = FRAGMENTED_FIELDS.get(str(fragment.get("type")))
        last = blocks[-1] if blocks else {}
        is_same_block = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if name and is_same_block and not last.get("signature"):
            text = f"{last.get(name) or ''}{fragment.get(name) or ''}"
            last |= {key: value for key, value in fragment.items() if value} | {name: text}
        else:
            blocks.append(dict(fragment))
    return blocks
