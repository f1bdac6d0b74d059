"""Pure rules over the open tasks: which may start, and which one a command means."""

from itertools import count

from codriver.bridge.room.events import Member
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.state import OpenTask, RoomState


def describe_wait(state: RoomState, task: OpenTask, parallel_tasks: int) -> str:
    """Complete "it waits for ..." for a queued task, or return "" if it may start."""
    running = list(state.running_tasks.values())
    is_full = len(running) >= parallel_tasks
    # One member's tasks run in order, as a later one may depend on an earlier one.
    blockers = running if is_full else [other for other in running if other.by.id == task.by.id]
    if blockers:
        return " or ".join(map(_describe_blocker, blockers))
    if driver := state.drivers.get(select_terminal(state)):
        return f"{driver.name} to release the keyboard"
    for earlier in state.queue[: state.queue.index(task)]:
        if parallel_tasks == 1 or earlier.by.id == task.by.id:
            return f"task {earlier.number}"
    return ""


def select_terminal(state: RoomState) -> str:
    """Return the first of main, main-2, main-3 and so on that no running task uses."""
    used = {task.terminal for task in state.running_tasks.values()}
    names = ("main" if index == 1 else f"main-{index}" for index in count(1))
    return next(name for name in names if name not in used)


def select_task(candidates: list[OpenTask], by: Member, usage: str) -> OpenTask:
    """Return the task that a command without a number means. `usage` has `{}` for the number."""
    if not any(task.is_parallel for task in candidates):
        return candidates[0]
    if own_tasks := [task for task in candidates if task.by.id == by.id]:
        return own_tasks[0]
    choices = " or ".join(f"{usage.format(it.number)} ({it.by.name}'s)" for it in candidates)
    raise RefusedError(f"Tasks run side by side, so name the task: {choices}.")


def _describe_blocker(task: OpenTask) -> str:
    if task.approval:
        return f"task {task.number} (request {task.approval.number} needs the owner)"
    return f"task {task.number}" + (" (its question needs an answer)" if task.question else "")
