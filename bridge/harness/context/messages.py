"""Builds a task's messages. They are append-only, so that the server's prompt cache stays valid."""

from collections.abc import Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools import registry
from codriver.bridge.models.protocol import Message, ModelResponse, ToolCall, ToolDefinition
from codriver.bridge.models.text_tool_calls import contains_tool_call, parse_tool_calls
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle

MAX_CHAT_LINES = 4
MAX_PREVIOUS_RESULTS = 3
MAX_QUOTE_LENGTH = 500
MAX_INDEX_TEXT_LENGTH = 120
CHARACTERS_PER_TOKEN = 3


def quote_chat_history(chat_history: Sequence[str]) -> list[str]:
    return [line[:MAX_QUOTE_LENGTH] for line in chat_history[-MAX_CHAT_LINES:]]


def build_task_index(task: Task, token_budget: int) -> list[str]:
    """Returns one line for each of the latest earlier tasks that fit in `token_budget`."""
    lines: list[str] = []
    for earlier in reversed(task.earlier_tasks):
        limit = MAX_QUOTE_LENGTH if len(lines) < MAX_PREVIOUS_RESULTS else MAX_INDEX_TEXT_LENGTH
        text, summary = (shorten_line(it, limit) for it in (earlier.text, earlier.summary))
        line = f"task {earlier.number}: {text} → {earlier.outcome}: {summary}"
        token_budget -= len(line) // CHARACTERS_PER_TOKEN
        if token_budget < 0 and lines:
            break
        lines.append(line)
    return lines[::-1]


def shorten_line(text: str, max_length: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"


def build_task_message(
    task: Task, notes: Sequence[str], instructions: str = "", task_index: Sequence[str] = ()
) -> Message:
    previous_results = () if task_index else task.previous_results[-MAX_PREVIOUS_RESULTS:]
    content = render_prompt(
        "loop.task",
        text=task.text,
        talk=quote_chat_history(task.chat_history),
        earlier=[(text[:MAX_QUOTE_LENGTH], summary) for text, summary in previous_results],
        notes=[*task.notes, *notes],
        checks=task.checks,
        instructions=instructions,
        task_index=task_index,
    )
    return Message("user", content)


def record_response(
    state: TaskState, response: ModelResponse, tools: Sequence[ToolDefinition], native: bool
) -> ModelResponse:
    """Adds `response` to `state`. Returns it with text calls parsed and duplicates removed."""
    state.add_usage(response)
    state.last_turn_tokens = response.prompt_tokens + response.reply_tokens
    text, calls = response.text, list(response.tool_calls)
    if not (calls or response.is_truncated):
        text, calls = parse_tool_calls(text, tools, native)
    groups = groupby(calls, lambda call: registry.get_call_key(call.name, call.arguments))
    unique_calls, state.duplicate_counts = [], {}
    for index, (_, (call, *duplicates)) in enumerate(groups, state.step_count):
        unique_calls.append(replace(call, id=call.id or f"call{index:05}"))
        state.duplicate_counts[unique_calls[-1].id] = len(duplicates)
    if unique_calls:
        state.call_log_probabilities.append(response.log_probability)
    message = Message("assistant", text, tuple(unique_calls), provider_data=response.provider_data)
    state.messages.append(message)
    return replace(response, text=text, tool_calls=tuple(unique_calls))


def get_unanswered_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """Returns the calls of the last response that have no result message."""
    for result_count, message in enumerate(reversed(messages)):
        if message.role != "tool":
            return list(message.calls[result_count:])
    return []


def has_unexecuted_call(response: ModelResponse, native: bool) -> bool:
    """Whether the text of `response` contains a call that the model may believe has run."""
    tools = registry.get_tool_definitions()
    return not response.is_truncated and contains_tool_call(response.text, tools, native)


def build_result_message(
    call: ToolCall, record: ToolCallRecord, feedback: Sequence[str], max_length: int
) -> Message:
    step = record.step
    has_status = registry.is_shell_tool(step.tool) and step.exit_code is not None
    status = render_prompt("tools.status", exit_code=step.exit_code) if has_status else ""
    # A page is within `max_length` already. Its leading whitespace is content.
    output = (
        step.output if record.page else truncate_middle(step.output, max_length, step.output_path)
    )
    lines = [status, output.rstrip("\r\n"), *record.notes, *feedback]
    return Message("tool", "\n".join(filter(None, lines)), answers=call)


def convert_to_text(messages: Sequence[Message]) -> list[Message]:
    """Converts to the text protocol. Some chat templates require alternating roles."""
    turns: list[Message] = []
    for message in messages:
        text = "\n".join(filter(None, [message.content, *map(registry.format_call, message.calls)]))
        role = "user" if message.role == "tool" else message.role
        if turns and turns[-1].role == role:
            text = f"{turns.pop().content}\n{text}"
        turns.append(Message(role, text))
    return turns


def estimate_tokens(messages: Sequence[Message]) -> int:
    """Counts UTF-8 bytes, because a character of a non-Latin script is about one token."""
    texts = (m.content + "".join(map(registry.format_call, m.calls)) for m in messages)
    return sum(len(text.encode(errors="replace")) // CHARACTERS_PER_TOKEN + 8 for text in texts)


def estimate_definition_tokens(tools: Sequence[ToolDefinition]) -> int:
    return len(msgspec.json.encode(tools)) // (CHARACTERS_PER_TOKEN + 1)


class TokenCounter:
    """Estimates the tokens of an append-only list, and reads each message once."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._message_count = self._token_count = 0

    def count_tokens(self, messages: list[Message]) -> int:
        if messages is not self._messages:
            self._messages, self._message_count, self._token_count = messages, 0, 0
        self._token_count += estimate_tokens(messages[self._message_count :])
        self._message_count = len(messages)
        return self._token_count
