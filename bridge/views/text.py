"""Events and the room's status as plain text, for terminals and chat networks."""

from typing import Any

from msgspec.structs import replace

from codriver.bridge.harness.events import TaskEvent
from codriver.bridge.harness.result import Result, Step
from codriver.bridge.room.events import ApprovalAsked, Entry, Member, TaskEnded
from codriver.bridge.room.status import RoomStatus, TerminalStatus
from codriver.bridge.views import event_view
from codriver.bridge.views.event_view import EventView
from codriver.sandbox.output import printable, truncate_middle
from codriver.sandbox.protocol import TypedCommand

MAX_OUTPUT_CHARACTERS = 2000
MAX_SHORT_OUTPUT_CHARACTERS = 300
MAX_EXPLANATION_LINES = 4
# Prefixes each line of untrusted text, so that it cannot be mistaken for a line of the room's.
QUOTE = "│ "
AI_MODE_LABELS = {"off": "not granted", "ask": "granted, asks before each call", "auto": "granted"}


class TaskLabels:
    """Names the task of each progress line while several tasks run."""

    def __init__(self) -> None:
        self._running_ids: set[int | None] = set()

    def track_entry(self, entry: Entry) -> str:
        """Return the prefix for the text of `entry`. Call it for every entry, in order."""
        if isinstance(entry.event, TaskEnded):
            self._running_ids.discard(entry.task)
        elif entry.task and isinstance(entry.event, TaskEvent | ApprovalAsked):
            self._running_ids.add(entry.task)
            return f"[task {entry.task}] " if len(self._running_ids) > 1 else ""
        return ""


def format_entry(entry: Entry) -> str | None:
    """Return the chat text of `entry`, or None if chat omits it."""
    view = event_view.build_event_view(entry.event, entry.task)
    return (printable(format_view(view)) or None) if view else None


def format_view(view: EventView) -> str:
    actor, subject = _format_value(view.actor), _format_value(view.subject)
    template = _select_template(view) if view.chat_template is None else view.chat_template
    return template.format(
        sentence=" ".join(filter(None, (actor, view.action, subject))) + view.suffix,
        actor=actor,
        action=view.action,
        subject=subject,
        suffix=view.suffix,
        body=_format_value(view.body),
        status=view.status,
        output=quote_lines(truncate_middle(view.output, MAX_OUTPUT_CHARACTERS)),
        short_output=quote_lines(truncate_middle(view.output, MAX_SHORT_OUTPUT_CHARACTERS)),
        changed_paths=format_list(view.changed_paths),
        checks="".join(f"\n{format_view(check)}" for check in view.checks),
        explanation="".join(
            f"\n{quote_lines(truncate_middle(line, MAX_SHORT_OUTPUT_CHARACTERS))}"
            for line in view.explanation[:MAX_EXPLANATION_LINES]
        ),
        hint=_format_value(view.hint),
    )


def format_call(tool: str, arguments: dict[str, Any]) -> str:
    return format_view(event_view.build_call_view(tool, arguments))


def format_verdict(result: Result) -> str:
    """Without its explanation, since scripts read this from `codriver run`."""
    return format_view(replace(event_view.build_verdict_view(result), explanation=[]))


def format_exit_code(execution: Step | TypedCommand) -> str:
    return event_view.format_exit_status(execution.exit_code)


def describe_scope(scope: list[str]) -> str:
    return f"Scope: {event_view.format_scope(scope)}."


def format_status(status: RoomStatus) -> str:
    granted_names = [member.name for member in status.members if member.granted]
    lines = [
        f"AI: {AI_MODE_LABELS[status.ai]} · model {status.model}",
        f"Sandbox: {status.system} ({status.image})",
        " ".join([describe_scope(status.scope), *status.notes]),
        f"May give tasks: {', '.join(granted_names) or 'the owner'}",
    ]
    lines += format_open_tasks(status)
    lines += [f"The AI is answering {member.name}." for member in status.answering]
    if status.driver:
        lines.append(f"{status.driver.name} has the keyboard.")
    return "\n".join(lines)


def format_open_tasks(status: RoomStatus) -> list[str]:
    lines = []
    for task in status.running_tasks:
        terminal = f" in {task.terminal}" if task.is_parallel else ""
        progress = f"{task.number}{terminal}, step {task.turn}/{task.budget}"
        lines.append(f"Running task {progress}: {_format_value(task.text)}")
        if request := task.approval:
            lines.append(f"Request {request.number} waits: {_format_value(request.preview)}")
        if task.question:
            lines.append(f"Its question waits for /answer: {_format_value(task.question.text)}")
    for task in status.queue:
        cause = f" (waits for {task.waits_for})" if task.waits_for else ""
        lines.append(f"Queued task {task.number}: {_format_value(task.text[:80])}{cause}")
    return lines


def format_terminal(terminal: TerminalStatus) -> str:
    activities = [f"{terminal.driver.name} has the keyboard"] if terminal.driver else []
    if terminal.command:
        action = "waits for input" if terminal.waiting else "runs"
        activities.append(f"{action}: {_format_value(terminal.command[:200])}")
    return f"{terminal.name}: {', '.join(activities) or 'idle'}"


def format_notes(status: RoomStatus) -> str:
    lines = [f"{it.number}. {_format_value(it.text)} ({it.by.name})" for it in status.room_notes]
    return "\n".join(lines) or "There are no notes. /note TEXT adds one for every task."


def format_list(items: list[str], max_count: int = 8) -> str:
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]).replace("\n", "\\n") + remainder


def quote_lines(text: str) -> str:
    return QUOTE + _format_value(text)


def _select_template(view: EventView) -> str:
    template = "{sentence} ({status})" if view.status else "{sentence}"
    if view.body_format != "text":
        return template + f"\n{QUOTE}{{body}}" + ("\n{hint}" if view.hint else "")
    return template + (": {body}" if view.body else ".") + (" {hint}" if view.hint else "")


def _format_value(value: Member | str | list[str]) -> str:
    """Return `value` as text with `QUOTE` before every line but the first."""
    if isinstance(value, list):
        return format_list(value)
    text = value.name if isinstance(value, Member) else value
    return text.rstrip("\n").replace("\n", "\n" + QUOTE)
