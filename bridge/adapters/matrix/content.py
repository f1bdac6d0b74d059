"""Converts between text and the content of Matrix events."""

import html
import json
import re
from typing import Any
from urllib.parse import unquote

from codriver.bridge.adapters.event_filter import truncate_to_fit

# An event holds 65536 bytes. An edit has the text three times, and encryption adds a third.
MAX_TEXT_BYTES = 12_000
MENTION_LINK = re.compile(r'<a href="https://matrix\.to/#/((?:@|%40)[^"?]+)[^"]*">([^<]+)</a>')


def fits_in_event(text: str) -> bool:
    return len(json.dumps(html.escape(text))) <= MAX_TEXT_BYTES


def truncate_text(text: str, max_lines: int) -> str:
    return truncate_to_fit(text, max_lines, fits_in_event)


def build_notice(text: str) -> dict[str, Any]:
    # An empty m.mentions pings nobody. Older clients look for "@room" in the text.
    text = re.sub("(?i)@(?=room)", "@\u2060", text)
    content = {"msgtype": "m.notice", "body": text, "m.mentions": {}}
    if "\n" in text:
        block = f"<pre><code>{html.escape(text)}</code></pre>"
        content |= {"format": "org.matrix.custom.html", "formatted_body": block}
    return content


def build_edit(event_id: str, text: str) -> dict[str, Any]:
    new_content = build_notice(text)
    return {
        "msgtype": "m.notice",
        "body": f"* {new_content['body']}",
        "m.mentions": {},
        "m.new_content": new_content,
        "m.relates_to": {"rel_type": "m.replace", "event_id": event_id},
    }


def extract_text(content: dict[str, Any]) -> str | None:
    """Return None for an edit. A mention at either end becomes its user id."""
    relation = content.get("m.relates_to")
    if isinstance(relation, dict) and relation.get("rel_type") == "m.replace":
        return None
    text: str = content["body"].strip()
    markup = str(content.get("formatted_body", "")).strip()
    for mention in MENTION_LINK.finditer(markup):
        user, display_name = unquote(mention[1]), html.unescape(mention[2])
        if mention.start() == 0 and text.startswith(display_name):
            text = user + text.removeprefix(display_name)
        elif mention.end() == len(markup) and text.endswith(display_name):
            text = text.removesuffix(display_name) + user
    return text
