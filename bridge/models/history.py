"""Prepares the stored messages for APIs that validate their order."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from codriver.bridge.models.protocol import Message, ToolCall

Item = dict[str, Any]


def pair_calls_with_results(messages: Sequence[Message]) -> list[Message]:
    """Give every call a unique id and a result directly after it, and drop empty replies.

    A result whose call is absent becomes a user message.
    """
    paired: list[Message] = []
    used_ids: set[str] = set()
    # The stored id of each unanswered call, and the index of its result in `paired`.
    pending: list[tuple[str, int]] = []
    for message in messages:
        if message.role == "tool":
            call_id = message.answers.id if message.answers else ""
            if match := next((pair for pair in pending if pair[0] == call_id), None):
                pending.remove(match)
                paired[match[1]] = replace(paired[match[1]], content=message.content)
            else:
                paired.append(Message("user", message.content))
        elif message.role != "assistant":
            paired.append(message)
        elif message.calls or message.content.strip():
            calls, pending = [], []
            for index, call in enumerate(message.calls, len(paired) + 1):
                is_usable = call.id and call.id not in used_ids
                calls.append(call if is_usable else replace(call, id=f"auto{index:05}"))
                used_ids.add(calls[-1].id)
                pending.append((call.id, index))
            paired.append(replace(message, calls=tuple(calls)))
            paired += [Message("tool", "[not run]", answers=call) for call in calls]
    return paired


def get_provider_fields(owner: Message | ToolCall) -> dict[str, Any]:
    return owner.provider_data.fields if owner.provider_data else {}


def iter_reply_parts(message: Message) -> Iterator[tuple[Item, str | ToolCall | None]]:
    """Yield the reply's items in their original order, each with its text, its call or None.

    The provider field "layout" has {"item": ...} for each item, with "length" for a text and
    "call_id" for a call. The text and the calls come from `message`, so redaction applies.
    """
    layout = get_provider_fields(message).get("layout", ())
    text, calls = message.content, {call.id: call for call in message.calls}
    last_text = next((entry for entry in reversed(layout) if "length" in entry), None)
    for entry in layout:
        if "length" in entry:
            length = len(text) if entry is last_text else entry["length"]
            part, text = text[:length], text[length:]
            if part.strip():
                yield entry["item"], part
        elif "call_id" not in entry:
            yield entry["item"], None
        elif call := calls.pop(entry["call_id"], None):
            yield entry["item"], call
    if text.strip():
        yield {}, text
    for call in calls.values():
        yield {}, call
