"""Converts between text and the content of Slack messages."""

import html
import re
from typing import Any

from codriver.bridge.adapters.threaded.transport import Message

MAX_NOTIFICATION_CHARACTERS = 150
# Everything in angle brackets but a user's mention: a link, a channel or a group.
MARKUP = re.compile(r"<(?!@)([^<>|]*)(?:\|([^<>]*))?>")
ENTITY = re.compile("&(?:amp|lt|gt);")


def build_arguments(message: Message) -> dict[str, Any]:
    """Return the arguments of a `chat.*` method. Slack parses no markup in a text element."""
    text = {"type": "text", "text": message.text or " "}
    elements: list[dict[str, Any]] = [{"type": "rich_text_preformatted", "elements": [text]}]
    if message.mentioned_user_id:
        user = {"type": "user", "user_id": message.mentioned_user_id}
        elements.insert(0, {"type": "rich_text_section", "elements": [user]})
    blocks = [{"type": "rich_text", "elements": elements}]
    buttons = [
        {"type": "button", "text": {"type": "plain_text", "text": label}, "action_id": action_id}
        | ({} if style == "secondary" else {"style": style})
        for label, style, action_id in message.buttons
    ]
    if buttons:
        blocks.append({"type": "actions", "elements": buttons})
    # Notifications show `text`. Escaped and unparsed, it can mention nobody.
    notification = html.escape(text["text"][:MAX_NOTIFICATION_CHARACTERS], quote=False)
    return {"blocks": blocks, "text": notification, "parse": "none", "link_names": False}


def extract_text(text: str) -> str:
    """Return what the user typed: Slack wraps host names and URLs, and escapes &, < and >."""
    return ENTITY.sub(lambda match: html.unescape(match[0]), MARKUP.sub(_unwrap_markup, text))


def _unwrap_markup(match: re.Match[str]) -> str:
    target, label = match.groups()
    if target.startswith("#"):
        return f"#{label}" if label else target
    if target.startswith("!"):
        return label or f"@{target[1:]}"
    if not label:
        return target
    is_automatic = target.endswith(label) or target.startswith("tel:")
    return label if is_automatic else f"{label} ({target})"
