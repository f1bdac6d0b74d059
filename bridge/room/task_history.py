"""Reads earlier tasks from the log, and the tool that offers them to the model."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from msgspec import Meta

from codriver.bridge.harness.events import CallFinished, CallStarted
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.base import Tool, ToolContext
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.state import TaskRecord
from codriver.bridge.views.text import format_call, format_entry, format_exit_code
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle

MAX_LINE_CHARACTERS = 200
# Reserved in a page for the line that names the next offset.
PAGE_FOOTER_CHARACTERS = 100


def collect_steps(entries: Sequence[e.Entry]) -> list[Step]:
    """Return a task's steps. A call that a crash interrupted has no exit code."""
    steps: list[Step] = []
    for entry in entries:
        match entry.event:
            case CallStarted(tool, arguments):
                steps.append(Step(tool, arguments, None, ""))
            case CallFinished(step) if step.not_run:
                steps.append(step)
            case CallFinished(step):
                steps[-1:] = [step]
    return steps


def summarize_task(task_id: int, record: TaskRecord) -> str:
    text = truncate_middle(record.text, MAX_LINE_CHARACTERS)
    ending = f"{record.outcome}: {record.summary}" if record.outcome else "not ended"
    return f"Task {task_id} from {record.by.name}: {text}\n{ending}"


def read_task_history(event_log: EventLog, task_id: int | None, step_number: int | None) -> str:
    """Return the index of all tasks, the report of task `task_id`, or one step's output."""
    records = event_log.state.task_records
    if task_id is None:
        return "\n".join(summarize_task(*item) for item in reversed(records.items()))
    if task_id not in records:
        return render_prompt("room.no_task", number=task_id)
    entries = event_log.store.read_task_entries(task_id)
    steps = collect_steps(entries)
    results = [it.event.result for it in entries if isinstance(it.event, e.TaskEnded)]
    # A result has the output of the commands that ended after their call had returned.
    if results and len(results[-1].steps) <= len(steps):
        steps[: len(results[-1].steps)] = results[-1].steps
    if step_number is None:
        order_types = (e.Steered, e.TaskContinued, e.QuestionAnswered)
        return render_prompt(
            "room.task_report",
            number=task_id,
            record=records[task_id],
            result=results[-1] if results else None,
            orders=[format_entry(it) for it in entries if isinstance(it.event, order_types)],
            steps=[truncate_middle(_describe_step(step), MAX_LINE_CHARACTERS) for step in steps],
        )
    if not 1 <= step_number <= len(steps):
        return render_prompt("room.no_step", number=task_id, count=len(steps))
    return f"{_describe_step(steps[step_number - 1])}\n{steps[step_number - 1].output}"


def create_read_task_tool(event_log: EventLog) -> type[Tool]:
    class ReadTask(Tool, frozen=True):
        name: ClassVar[str] = "read_task"
        description: ClassVar[str] = render_prompt("room.read_task")
        is_read_only: ClassVar[bool] = True

        task: int | None = None
        step: int | None = None
        offset: Annotated[int, Meta(ge=0)] = 0

        async def execute(self, context: ToolContext) -> ToolCallRecord:
            text = read_task_history(event_log, self.task, self.step)
            end = self.offset + context.page_size - PAGE_FOOTER_CHARACTERS
            page = text[self.offset : end]
            if end < len(text):
                page += "\n" + render_prompt("room.more", count=len(text) - end, offset=end)
            return context.build_record(0, page)

    return ReadTask


def _describe_step(step: Step) -> str:
    return f"{format_call(step.tool, step.arguments)} ({step.not_run or format_exit_code(step)})"
