"""Delivers what people say and do during a task, and detects the model's questions."""

import re

from msgspec.structs import replace

from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.state import TaskState, UserMessage
from codriver.bridge.models.protocol import ModelResponse
from codriver.prompts import render_prompt

MAX_TALK_COUNT = 20
MAX_TALK_LENGTH = 1000
QUESTION = re.compile(r"[\s*#`_]*ASK[*_`]*:(?:[*_`]+(?=\s))?(.*)", re.DOTALL)


def has_unread_order(state: TaskState, hooks: TaskHooks) -> bool:
    unread = hooks.read_user_messages(state.last_message_seq)
    return any(message.kind == "order" for message in unread)


def deliver_user_messages(state: TaskState, hooks: TaskHooks) -> None:
    """Adds every unread message, except talk beyond the last MAX_TALK_COUNT lines."""
    unread = hooks.read_user_messages(state.last_message_seq)
    excess_talk = {it.seq for it in [it for it in unread if it.kind == "talk"][:-MAX_TALK_COUNT]}
    for message in unread:
        state.last_message_seq = message.seq
        if message.seq not in excess_talk:
            add_user_message(state, message)


def add_user_message(state: TaskState, message: UserMessage) -> None:
    if message.kind == "talk":
        message = replace(message, text=message.text[:MAX_TALK_LENGTH])
    state.add_user_message(format_user_message(message))
    if message.kind == "answer" and state.question:
        # Compaction may remove the question, without which "yes" means nothing.
        message = replace(message, text=f"{message.text}\n(to your question: {state.question})")
    if message.kind != "talk":
        state.orders.append(message)
        state.redirected_at = len(state.records)


def format_user_message(message: UserMessage) -> str:
    return render_prompt("loop.user_message", message=message)


def deliver_scope_change(state: TaskState, scope: list[str]) -> None:
    if state.scope is not None and state.scope != tuple(scope):
        state.scope = tuple(scope)
        state.latest_notes.append(render_prompt("loop.scope", scope=scope, is_change=True))
        state.add_user_message(state.latest_notes[-1])


def find_question(response: ModelResponse) -> str:
    """Returns the question of a complete response that starts with `ASK:`, or ""."""
    match = QUESTION.match(response.text)
    return match[1].strip() if match and not response.is_truncated else ""
