"""Shrinks a task's messages to fit the model's context window."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.harness.context import found_values
from codriver.bridge.harness.context.messages import (
    CHARACTERS_PER_TOKEN,
    convert_to_text,
    estimate_tokens,
    shorten_line,
)
from codriver.bridge.harness.context.steering import format_user_message
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import CompactedHistory, TaskState, ToolCallRecord
from codriver.bridge.harness.verification.exit_status import find_open_failures
from codriver.bridge.models.protocol import Message, ModelError, ModelResponse
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle

MAX_SUMMARY_TOKENS = 2000
# In a smaller context, a summary would be too short to be worth a request.
MIN_TOKENS_FOR_SUMMARY = 1200
MAX_VALUE_TOKENS = 6000
MAX_FAILURE_LENGTH = 120
MIN_MESSAGE_LENGTH = 200

logger = logging.getLogger(__name__)

# Sends messages to the task's model, with a limit on the tokens of its response.
RequestSummary = Callable[[list[Message], int], Awaitable[ModelResponse]]


class Compaction(Struct, frozen=True):
    messages: list[Message]
    history: CompactedHistory


class Compactor(Protocol):
    async def compact_messages(
        self, state: TaskState, token_budget: int, request_summary: RequestSummary | None
    ) -> Compaction:
        """Returns a replacement for `state.messages`, which exceed `token_budget`.

        The first message is the task, and must be kept. Each kept call must keep its result.
        """


class SummarizingCompactor:
    """Replaces old turns with one message. A model writes its summary, and code the rest."""

    async def compact_messages(
        self, state: TaskState, token_budget: int, request_summary: RequestSummary | None
    ) -> Compaction:
        task, *turns = state.messages
        free_tokens = max(0, token_budget - estimate_tokens([task]))
        # Compaction invalidates the server's cache, so the result is well below the budget.
        start = _find_recent_start(turns, free_tokens // 6)
        old, recent = turns[:start], turns[start:]
        history = state.history
        if any(message.role == "assistant" for message in old):
            history = _extract_history(state, min(free_tokens // 5, MAX_VALUE_TOKENS))
            if request_summary and free_tokens >= MIN_TOKENS_FOR_SUMMARY:
                summary = await _summarize_turns(state, old, free_tokens, request_summary)
                history = replace(history, summary=summary)
            old = [_build_history_message(state, history, can_search=bool(request_summary))]
        recent = _truncate_messages(recent, free_tokens * 5 // 6 - estimate_tokens(old))
        return Compaction([task, *old, *recent], history)


def _find_recent_start(turns: Sequence[Message], token_budget: int) -> int:
    """Returns the start of the latest turns that fit in `token_budget`, or of the last turn."""
    start = len(turns)
    for index in reversed(range(len(turns))):
        token_budget -= estimate_tokens([turns[index]])
        if token_budget < 0 and start < len(turns):
            break
        if turns[index].role == "assistant":
            start = index
    return start


def _extract_history(state: TaskState, value_tokens: int) -> CompactedHistory:
    """Reads only the records since the last compaction, so the cost does not grow with the task."""
    history = state.history
    # A command that was running at the last compaction may have a result now.
    numbered_indexes, step_count = list(history.running_steps), history.step_count
    for index in range(history.record_count, len(state.records)):
        numbered_indexes.append((index, step_count + 1))
        step_count += 1 + len(state.records[index].skipped)
    records = [state.records[index] for index, _ in numbered_indexes]
    responses = convert_to_text([it for it in state.messages if it.role == "assistant"])
    model_words = found_values.find_words(" ".join(it.content for it in responses))
    values = list(history.values)
    for (_, step_number), record in zip(numbered_indexes, records, strict=True):
        if not record.written_path:
            values += found_values.extract_values(step_number, record.step, model_words)
    earlier = ToolCallRecord(step=Step("", {}, None, ""), ran=False, failures=history.open_failures)
    return CompactedHistory(
        len(state.records),
        step_count,
        history.summary,
        found_values.retain_values(values, model_words, value_tokens * CHARACTERS_PER_TOKEN),
        tuple(dict.fromkeys(find_open_failures([earlier, *records]))),
        tuple(pair for pair in numbered_indexes if state.records[pair[0]].step.running),
    )


async def _summarize_turns(
    state: TaskState, turns: list[Message], free_tokens: int, request_summary: RequestSummary
) -> str:
    """Returns the previous summary if the model gives none."""
    max_tokens = min(free_tokens // 8, MAX_SUMMARY_TOKENS)
    max_length = max_tokens * CHARACTERS_PER_TOKEN
    # The previous history message is sent as its summary alone.
    turns = turns[1:] if state.history.record_count else turns
    transcript = render_prompt(
        "loop.transcript",
        task=state.task.text,
        summary=state.history.summary,
        messages=convert_to_text(_truncate_messages(turns, free_tokens - max_tokens)),
    )
    instructions = render_prompt("loop.summarize", word_count=max_length // 8)
    try:
        prompt = [Message("system", instructions), Message("user", transcript)]
        summary = (await request_summary(prompt, max_tokens)).text.strip()
    except ModelError as error:
        logger.warning("the summary request failed, so compaction keeps the last one: %s", error)
        summary = ""
    return truncate_middle(summary or state.history.summary, max_length)


def _build_history_message(
    state: TaskState, history: CompactedHistory, can_search: bool
) -> Message:
    failures = (
        f"`{shorten_line(failure.command, MAX_FAILURE_LENGTH)}` {failure.failure_kind}"
        for failure in history.open_failures
    )
    content = render_prompt(
        "loop.history",
        can_search=can_search,
        summary=history.summary,
        values=history.values,
        failures=list(dict.fromkeys(failures)),
        notes=state.latest_notes,
        orders=[format_user_message(order) for order in state.orders],
    )
    return Message("user", content)


def _truncate_messages(messages: list[Message], token_budget: int) -> list[Message]:
    """Truncates results and responses. User messages may be orders, so they stay whole."""
    max_length = max((len(message.content) for message in messages), default=0)
    truncated = messages
    while estimate_tokens(truncated) > token_budget and max_length > MIN_MESSAGE_LENGTH:
        max_length = max(MIN_MESSAGE_LENGTH, max_length * 3 // 4)
        truncated = [
            it
            if it.role == "user"
            else replace(it, content=truncate_middle(it.content, max_length))
            for it in messages
        ]
    return truncated
