"""A room's audit report as Markdown, HTML or JSON. Untrusted text is escaped in each."""

import json
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Literal

import jinja2
import msgspec

from codriver.bridge.harness.result import Reason
from codriver.bridge.room.events import Entry
from codriver.bridge.room.hash_chain import LogVerification
from codriver.bridge.views.audit_trail import AuditTrail
from codriver.bridge.views.event_view import OUTCOME_SYMBOLS
from codriver.sandbox.output import printable

Format = Literal["md", "html", "json"]
JSON_FORMAT = 1
REASON_DESCRIPTIONS = {
    Reason.CHECKS_PASSED: "The requester's checks passed",
    Reason.COMPLETED: "The evidence supports the AI's report",
    Reason.UNSUPPORTED: "The evidence does not confirm the AI's report",
    Reason.REVIEW_FAILED: "The review could not be completed",
    Reason.LOW_CONFIDENCE: "The AI's answer was too uncertain",
    Reason.CONTRADICTED: "The evidence contradicts the AI's report",
    Reason.NO_RESULT: "The AI gave no result",
    Reason.NEEDS_INPUT: "Nobody answered the AI's question",
    Reason.COMMAND_FAILED: "A command failed",
    Reason.CHECK_FAILED: "A requester's check failed",
    Reason.INVENTED_FILE: "The AI made up an input file",
    Reason.PROTECTED_FILE: "A protected file was changed",
    Reason.NO_TOOL: "The AI ran nothing",
    Reason.STALLED: "The AI made no progress",
    Reason.BLOCKED: "The AI reported that it was blocked",
    Reason.BUDGET: "The budget ran out",
    Reason.BREAKER: "The AI kept repeating itself",
    Reason.PERSON: "A person stopped the task",
    Reason.APPROVAL_EXPIRED: "Nobody approved a call in time",
    Reason.INTERRUPTED: "The task was interrupted",
    Reason.MODEL_ERROR: "The model server failed",
    Reason.SANDBOX_ERROR: "The sandbox failed",
    Reason.INTERNAL_ERROR: "codriver failed",
}
MARKDOWN_SYNTAX = re.compile(r"[][\\`*_<>|~&#$@]|:(?=/)|(?<=www)\.|^[-+=:]", re.IGNORECASE)


def render_report(
    entries: Iterable[Entry], format: Format, room: str, verification: LogVerification
) -> str:
    entries = select_verified(entries, verification)
    if format == "json":
        return _render_json(list(entries), room, verification)
    template = create_environment().get_template(f"report.{format}")
    return template.render(
        room=room, trail=AuditTrail(entries), integrity=describe_verification(verification)
    )


def select_verified(entries: Iterable[Entry], verification: LogVerification) -> Iterable[Entry]:
    """A running room may have appended entries after `verification.last_seq`."""
    if not verification.unaltered:
        return entries
    return takewhile(lambda entry: entry.seq <= verification.last_seq, entries)


def format_timestamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S")


def describe_verification(verification: LogVerification) -> str:
    if not verification.is_chained:
        return "The log has no hash chain. It gets one when its room is next opened."
    if not verification.unaltered:
        return f"THE LOG WAS ALTERED: its hash chain breaks at event {verification.first_bad_seq}."
    text = f"The log is unaltered. The hash of its last event ({verification.last_seq}) is "
    text += f"{verification.last_hash}."
    if count := verification.migrated_count:
        text += f" Events 1 to {count} were hashed during an upgrade, not when they happened."
    if count := len(verification.redacted_seqs):
        text += f" A logged redaction removed text from {count} of its events."
    return text


def _render_json(entries: list[Entry], room: str, verification: LogVerification) -> str:
    trail = AuditTrail(entries)
    tasks = [
        {key: getattr(task, key) for key in ("number", "by", "text", "outcome", "at")}
        | {"scope": task.scope_number, "summary": task.result and task.result.summary}
        for task in trail.tasks.values()
    ]
    scopes = [{"number": number} | vars(scope) for number, scope in enumerate(trail.scopes, 1)]
    report = {"format": JSON_FORMAT, "room": room, "scopes": scopes, "tasks": tasks}
    report |= {"integrity": verification, "events": entries}
    return encode_json(report)


def encode_json(report: object) -> str:
    # The standard encoder escapes all but ASCII, so the file is safe to print on a terminal.
    return json.dumps(msgspec.to_builtins(report)) + "\n"


def _format_code_span(text: str) -> str:
    """Return `text` as a Markdown code span, in which no markup or URL is interpreted."""
    text = text.replace("\n", "\\n")
    delimiter = _build_delimiter(text, 1)
    return f"{delimiter} {text} {delimiter}" if len(delimiter) > 1 or not text else f"`{text}`"


def _format_code_block(text: str) -> str:
    delimiter = _build_delimiter(text, 3)
    return "\n".join((f"{delimiter}text", text.rstrip("\n"), delimiter))


def _escape_markdown(text: str) -> str:
    """Return `text` as Markdown prose with its line breaks, and with no markup, link or HTML."""
    lines = [MARKDOWN_SYNTAX.sub(r"\\\g<0>", line.strip()) for line in text.strip().split("\n")]
    lines = [re.sub(r"^([0-9]+)([.)](?!\S))", r"\1\\\2", line) for line in lines]
    return re.sub(r"(?<=.)\n(?=.)", "  \n", "\n".join(lines))


def _build_delimiter(text: str, min_length: int) -> str:
    return "`" * max(min_length, 1 + max(map(len, re.findall("`+", text)), default=0))


def _truncate_to_line(text: str, max_length: int = 110) -> str:
    line = text.strip().partition("\n")[0][:max_length]
    return line if line == text.strip() else line + "…"


@cache
def create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Only `str`: the Markup that a macro returns is already escaped.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals["symbols"] = OUTCOME_SYMBOLS
    environment.filters.update(
        span=_format_code_span,
        prose=_escape_markdown,
        explain=lambda reason: REASON_DESCRIPTIONS.get(reason, "The task ended"),
        fence=_format_code_block,
        first_line=_truncate_to_line,
        time=format_timestamp,
        path_lines=lambda paths: "\n".join(path.replace("\n", "\\n") for path in paths),
    )
    return environment
