"""Binds a button, or a command in a task's thread, to the task or request that it belongs to."""

import re
from typing import Literal, NamedTuple

from codriver.bridge.room.commands import parse_command
from codriver.bridge.room.events import ApprovalAsked, Member
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.room import Room

# For each command that takes a task or request: the start of arguments that already name one.
EXPLICIT_REFERENCES = {
    "stop": r"answer$|.*\d",
    "undo": r".*\d",
    "diff": r".*\d",
    "continue": r"#?\d+(\s|$)",
    "approve": r"#?\d+$",
    "reject": r"#\d+(\s|$)|\d+$",
    "steer": r"#\d+\s|$",
    "answer": r"#\d+\s|$",
}


class Button(NamedTuple):
    label: str
    style: Literal["primary", "danger", "secondary"]
    action_id: str


def build_stop_button(task_id: int) -> Button:
    return Button("Stop", "secondary", f"stop:{task_id}")


def build_request_buttons(request: ApprovalAsked) -> tuple[Button, Button]:
    # The expiry distinguishes this request from one with the same number in an earlier room.
    reference = f"{request.number}:{int(request.expires)}"
    return (
        Button("Approve", "primary", f"approve:{reference}"),
        Button("Reject", "danger", f"reject:{reference}"),
    )


def run_button_action(room: Room, by: Member, action_id: str) -> None:
    for task in room.state.tasks.values():
        if action_id == build_stop_button(task.number).action_id:
            return room.stop_task(by, task.number)
        if request := task.approval:
            approve, reject = build_request_buttons(request)
            if action_id == approve.action_id:
                return room.approve_call(by, request.number)
            if action_id == reject.action_id:
                return room.reject_call(by, request.number)
    raise RefusedError("That button belongs to a task or request that has ended.")


def bind_command_to_task(room: Room, line: str, task_id: int | None) -> str:
    """Add the reference that a command in a thread implies. `task_id` is None if it is unknown."""
    name, arguments = parse_command(line) or ("", "")
    pattern = EXPLICIT_REFERENCES.get(name)
    if not pattern or re.match(pattern, arguments, re.IGNORECASE):
        return line
    if task_id is None:
        raise RefusedError("This thread has no known task. Give a number, or use the channel.")
    if name not in ("approve", "reject"):
        return f"!{name} #{task_id} {arguments}"
    task = room.state.tasks.get(task_id)
    if not (task and task.approval):
        raise RefusedError(f"Task {task_id} has no request that waits for approval.")
    return f"!{name} #{task.approval.number} {arguments}"
