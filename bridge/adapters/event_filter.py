"""Selects the events that a chat channel receives, and fits their text to its limits."""

import re
import time
from collections.abc import AsyncIterator, Callable

from codriver.bridge.harness import events as h
from codriver.bridge.room import events as e
from codriver.bridge.room.commands import COMMANDS, Attachment
from codriver.bridge.room.state import RoomState
from codriver.bridge.views.text import (
    QUOTE,
    TaskLabels,
    format_call,
    format_entry,
    format_exit_code,
)
from codriver.sandbox.output import printable

# Older progress is dropped, so that a slow network does not delay the verdict.
MAX_PROGRESS_AGE_SECONDS = 5
PROGRESS_EVENTS = (h.CallStarted, h.CallFinished, h.Nudged)
EVENTS_WITH_COMMANDS = (e.ApprovalAsked, e.QuestionAsked, e.DriveStarted, e.Restored, e.Answered)
COMMAND_SLASH = re.compile(rf"(?<!\S)/(?=({'|'.join(c.name for c in COMMANDS)})\b(?![/-]))")
LINE_BYTES, MIN_TRUNCATED_LINES = 200, 3
FULL_TEXT_HINT = "read it whole in the web room or with `codriver log`"


class EventFilter:
    """One for each connection. Of earlier events, only verdicts, answers and requests pass."""

    def __init__(self, state: RoomState, network: str) -> None:
        self._state, self._id_prefix = state, f"{network}:"
        self._connected_seq = state.seq
        # Tasks that were submitted through another adapter before this connection.
        self._unannounced_tasks: set[int | None] = set()
        self._stopped_tasks: set[int | None] = set()
        self._step_prefixes: dict[int | None, str] = {}
        self._has_dropped_progress = False
        self._labels = TaskLabels()

    def format_for_channel(self, entry: e.Entry) -> str | None:
        is_backlog, text = entry.seq <= self._connected_seq, format_entry(entry)
        label = self._labels.track_entry(entry)
        if text and isinstance(entry.event, EVENTS_WITH_COMMANDS):
            text = convert_command_prefixes(text)
        match entry.event:
            case e.Said(by) if self._is_on_network(by):
                return None
            # The verdict repeats the model's conclusion if the evidence supports it.
            case h.ModelSaid():
                return None
            case h.TurnStarted():
                self._step_prefixes[entry.task] = f"{text} "
                return None
            case e.TaskQueued(by) if is_backlog and not self._is_on_network(by):
                self._unannounced_tasks.add(entry.task)
            # The task's verdict follows, and names who stopped it.
            case e.StopAsked() if entry.task not in self._state.tasks:
                return None
            case e.Answered(to) if self._is_on_network(to):
                return text
            case e.ApprovalAsked() | e.QuestionAsked() if is_backlog:
                task = self._state.tasks.get(entry.task or 0)
                return text if task and entry.event in (task.approval, task.question) else None
            case e.TaskEnded() if not (is_backlog and entry.task in self._unannounced_tasks):
                dropped, self._has_dropped_progress = self._has_dropped_progress, False
                note = f"\nNot every step was shown; {FULL_TEXT_HINT}."
                return f"{text}{note if dropped else ''}"
            case event if isinstance(event, PROGRESS_EVENTS) and not is_backlog:
                if time.time() - entry.at > MAX_PROGRESS_AGE_SECONDS:
                    self._has_dropped_progress = True
                    return None
                if isinstance(event, h.CallStarted):
                    text = f"{self._step_prefixes.get(entry.task, '')}{text}"
        return None if is_backlog or not text else label + text

    def is_superseded(self, entry: e.Entry) -> bool:
        """Return True for progress of a stopped task, which would delay its verdict."""
        is_obsolete = entry.task in self._stopped_tasks and isinstance(entry.event, PROGRESS_EVENTS)
        self._has_dropped_progress |= is_obsolete
        return is_obsolete

    async def watch_for_stops(self, entries: AsyncIterator[e.Entry]) -> None:
        """Read ahead of `format_for_channel`, which a slow network delays."""
        async for entry in entries:
            if isinstance(entry.event, e.StopAsked):
                self._stopped_tasks.add(entry.task)
            elif isinstance(entry.event, e.TaskContinued):
                self._stopped_tasks.discard(entry.task)

    def _is_on_network(self, member: e.Member) -> bool:
        return member.id.startswith(self._id_prefix)


def convert_command_prefixes(text: str) -> str:
    """Write /command as !command outside quoted lines: chat clients intercept the slash."""
    lines = text.split("\n")
    return "\n".join(
        line if line.startswith(QUOTE) else COMMAND_SLASH.sub("!", line) for line in lines
    )


def truncate_lines(lines: list[str], max_lines: int) -> list[str]:
    """Keep the first and last lines, with a note that counts the omitted ones."""
    if len(lines) <= max_lines:
        return lines
    head = (max_lines - 1) // 2
    tail = max_lines - 1 - head
    note = f"[{len(lines) - head - tail} lines are NOT shown; {FULL_TEXT_HINT}]"
    return [*lines[:head], note, *lines[-tail:]]


def wrap_lines(text: str, max_bytes: int) -> list[str]:
    """Split into lines of 1 to `max_bytes` bytes. A continuation starts with an ellipsis."""
    chunks = []
    for line in text.encode(errors="replace").split(b"\n"):
        start = 0
        while start < len(line):
            chunk = line[start : start + max_bytes - len("…".encode())].decode(errors="ignore")
            chunks.append(f"…{chunk}" if start else chunk)
            start += len(chunk.encode())
    return chunks


def truncate_to_fit(text: str, max_lines: int, fits: Callable[[str], bool]) -> str:
    """Omit middle lines until at most `max_lines` remain and `fits` accepts the result."""
    if fits(text) and text.count("\n") < max_lines and len(text) < LINE_BYTES * max_lines:
        return text
    lines = wrap_lines(text, LINE_BYTES)
    while True:
        truncated = "\n".join(truncate_lines(lines, max_lines))
        if fits(truncated) or max_lines <= MIN_TRUNCATED_LINES:
            return truncated
        max_lines = max(MIN_TRUNCATED_LINES, max_lines - 1 - max_lines // 4)


def build_transcript(task_id: int, ended: e.TaskEnded, verdict: str) -> Attachment:
    """Return every step of a task as the log holds it, followed by `verdict`."""
    steps = "".join(
        f"{format_call(step.tool, step.arguments)}\n{step.output}\n{format_exit_code(step)}\n\n"
        for step in ended.result.steps
    )
    return Attachment(f"task-{task_id}.txt", printable(steps + verdict).encode())
