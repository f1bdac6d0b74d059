"""Converts the events of a format 1 log to their current meaning."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from codriver.bridge.harness.events import CallFinished
from codriver.bridge.harness.result import Step
from codriver.bridge.room.events import ApprovalDecided, Entry, TaskEnded


def upgrade_format_1_entries(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Marks rejected calls, which format 1 logged as calls that ran and gave no exit code."""
    rejected_tasks: set[int | None] = set()
    rejected_steps: dict[int | None, list[Step]] = {}
    for entry in entries:
        event = entry.event
        match event:
            case ApprovalDecided(by=by, approved=False) if by:
                rejected_tasks.add(entry.task)
            case CallFinished(step) if entry.task in rejected_tasks:
                rejected_tasks.remove(entry.task)
                rejected_steps.setdefault(entry.task, []).append(step)
                event = replace(event, step=replace(step, not_run="rejected"))
            case TaskEnded(result) if rejected := rejected_steps.pop(entry.task, None):
                steps = [
                    replace(step, not_run="rejected") if step in rejected else step
                    for step in result.steps
                ]
                event = replace(event, result=replace(result, steps=steps))
        yield replace(entry, event=event)
