"""Searches a room's log. It keeps no index, so a redaction leaves no copy of the removed text."""

import re
from contextlib import closing
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from codriver.bridge.harness.events import CallFinished, CallStarted
from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.views.event_view import EventView, build_event_view
from codriver.bridge.views.finding_list import build_evidence_step
from codriver.sandbox.redaction import Redactor

MAX_QUERY_LENGTH = 200
PAGE_SIZE = 50
CONTEXT_LENGTH = 100
# Each costs a pass over the log. A query in more keys is short, and soon fills a page.
MAX_IGNORED_KEYS = 4


class SearchHit(Struct, frozen=True):
    seq: int
    at: float
    task: int | None
    # Who did what, such as "AI ran nmap -sV host".
    title: str
    # The first matching line: the text before the match, the match, and the text after it.
    excerpt: tuple[str, str, str]
    # A finding may cite the entry.
    is_step: bool


class SearchPage(Struct, frozen=True):
    hits: list[SearchHit]
    # The `before` of the next page, or None after the last one.
    next_before: int | None = None


def search_log(
    home: Path, room: str, query: str, before: int, steps_only: bool, redactor: Redactor
) -> SearchPage:
    """Find the literal `query` in any case, newest first. It blocks, so call it in a thread."""
    if len(query) > MAX_QUERY_LENGTH or "\0" in query:
        raise RefusedError(f"A search has at most {MAX_QUERY_LENGTH} characters, and no NUL.")
    pattern = re.compile(re.escape(query), re.IGNORECASE)
    # Otherwise a word such as "output" would decode every entry that has that field.
    ignored_keys = [f'"{key}":' for key in _list_json_keys() if pattern.search(key)]
    if len(ignored_keys) > MAX_IGNORED_KEYS:
        ignored_keys = []
    hits: list[SearchHit] = []
    finished: dict[int | None, object] = {}
    with closing(EventStore(home, room)) as store:
        for entry in store.read_matching(*_build_sql_patterns(query), before, ignored_keys):
            hit = _match_entry(entry, pattern)
            # Another process may have logged a secret that the room has yet to remove.
            hit = hit and _match_entry(redact_value(entry, redactor), pattern)
            # A call's start repeats the command of its end, unless it never ended.
            match entry.event:
                case CallStarted(_, arguments) if finished.pop(entry.task, None) == arguments:
                    continue
                case CallFinished(step):
                    finished[entry.task] = step.arguments
            if hit and (hit.is_step or not steps_only):
                if len(hits) == PAGE_SIZE:
                    return SearchPage(hits, hits[-1].seq)
                hits.append(hit)
    return SearchPage(hits)


@cache
def _list_json_keys() -> set[str]:
    definitions = msgspec.json.schema(e.Entry)["$defs"].values()
    return {key for definition in definitions for key in definition.get("properties", ())}


def _build_sql_patterns(query: str) -> tuple[str, str | None]:
    """A LIKE and a GLOB pattern for an entry's JSON. LIKE is faster, but folds only ASCII."""
    like, glob = "", ""
    for character in msgspec.json.encode(query).decode()[1:-1]:
        if character.isascii():
            like += f"^{character}" if character in "^%_" else character
            glob += "?"
        else:
            like += "%"
            cases = (character, character.lower(), character.upper())
            glob += f"[{''.join(case for case in cases if len(case) == 1)}]"
    return f"%{like}%", None if query.isascii() else f"*{glob.strip('?')}*"


def _match_entry(entry: e.Entry, pattern: re.Pattern[str]) -> SearchHit | None:
    view = build_event_view(entry.event, entry.task)
    if not view or view.category == "progress":
        return None
    for text in _list_texts(entry.event, view):
        if text and (match := pattern.search(text)):
            start, end = match.span()
            prefix = text[max(0, start - CONTEXT_LENGTH) : start].rpartition("\n")[2]
            suffix = text[end : end + CONTEXT_LENGTH].partition("\n")[0]
            excerpt, is_step = (prefix, match[0], suffix), bool(build_evidence_step(entry))
            return SearchHit(entry.seq, entry.at, entry.task, _format_title(view), excerpt, is_step)
    return None


def _format_title(view: EventView) -> str:
    command = view.body if view.body_format == "command" else ""
    parts = (_format_name(view.actor), view.action, _format_name(view.subject), command)
    return " ".join(" ".join(parts)[: 2 * CONTEXT_LENGTH].split())


def _list_texts(event: e.RoomEvent, view: EventView) -> list[str]:
    texts = [view.output, view.body, _format_name(view.subject), *view.changed_paths]
    texts += [text for check in view.checks for text in (check.body, check.output)]
    if finding := getattr(event, "finding", None):
        texts += [finding.target, finding.description, finding.remediation]
    if isinstance(event, e.TaskEnded):
        texts.append(event.result.answer)
    return texts


def _format_name(value: e.Member | str | list[str]) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return value.name if isinstance(value, e.Member) else value
