"""The steps that /undo can revert: a pure fold over a room's log."""

from dataclasses import dataclass, field
from typing import Literal

from codriver.bridge.room import events as e

# Tasks and restores are counted separately, so that repeated /undo evicts no task.
MAX_TASK_STEPS, MAX_RESTORE_STEPS = 100, 10


@dataclass
class Change:
    """A task or a restore, with the snapshot ids from before and after it.

    Tasks that overlap in time are one change, as their edits cannot be told apart.
    """

    seq: int
    at: float
    # "task 4", or a restore's `how`.
    label: str
    before: str
    # In the order in which they started. Empty for a restore.
    task_ids: list[int] = field(default_factory=list)
    after: str | None = None
    # Reverting an undo is a redo.
    is_undo: bool = False
    # False for a task that changed no file.
    has_effect: bool = True
    # People who typed or uploaded while the task ran.
    other_actors: set[str] = field(default_factory=set)

    @property
    def task_id(self) -> int | None:
        return self.task_ids[0] if self.task_ids else None


@dataclass
class UndoHistory:
    # Oldest first. A step keeps its checkpoints from being pruned.
    steps: list[Change] = field(default_factory=list)
    # Every checkpointed task by id, including those that are not steps. For a task that was
    # continued, its first run that changed files.
    tasks: dict[int, Change] = field(default_factory=dict)
    # A task without an "after" checkpoint. It evicts nothing until its effect is known.
    open_task: Change | None = None
    # A restore that was logged as started, with no checkpoint or restore logged since.
    unfinished_restore: e.RestoreStarted | None = None
    # When each snapshot was saved, by name.
    saved_at: dict[str, float] = field(default_factory=dict)
    _running_ids: set[int] = field(default_factory=set)
    # For each task that awaits its "before" checkpoint: the tasks that ran when it started.
    _overlapping_ids: dict[int, set[int]] = field(default_factory=dict)

    @property
    def changes(self) -> list[Change]:
        return [*self.steps, self.open_task] if self.open_task else self.steps

    @property
    def last_change(self) -> Change | None:
        return self.changes[-1] if self.changes else None

    @property
    def can_undo(self) -> bool:
        return self.last_change is not None

    @property
    def next_action(self) -> Literal["undo", "redo"]:
        """What /undo without a task id would be."""
        return "redo" if self.last_change and self.last_change.is_undo else "undo"

    def list_checkpoints(self) -> dict[str, str]:
        """The snapshot ids to keep, each with a label for its most recent use."""
        labels = {}
        for change in self.changes:
            labels[change.before] = f"before {change.label}"
            if change.after:
                labels[change.after] = f"after {change.label}"
        if restore := self.unfinished_restore:
            labels.setdefault(restore.before, f"before the unfinished {restore.how}")
            if restore.target:
                labels.setdefault(restore.target, f"target of the unfinished {restore.how}")
        return labels

    def apply_entry(self, entry: e.Entry) -> None:
        match event := entry.event:
            case e.TaskStarted() if entry.task:
                self._overlapping_ids[entry.task] = set(self._running_ids)
                self._running_ids.add(entry.task)
            case e.TaskEnded() if entry.task:
                self._running_ids.discard(entry.task)
            case e.Saved(_, name):
                self.saved_at[name] = entry.at
            case e.Ran(by) | e.FileMoved(by, "upload") if self.open_task:
                if self._running_ids.intersection(self.open_task.task_ids):
                    self.open_task.other_actors.add(by.name)
            case e.Checkpointed("before", snapshot_id) if entry.task is not None:
                self.unfinished_restore = None
                self._start_task(entry, entry.task, snapshot_id)
            case e.Checkpointed("after", snapshot_id) if self.open_task:
                self.open_task.after = snapshot_id
                is_unchanged = event.unchanged or snapshot_id == self.open_task.before
                self.open_task.has_effect = not is_unchanged
                self._close_task()
            case e.RestoreStarted():
                self._close_task()
                self.unfinished_restore = event
            case e.Restored(_, how, changed, before, after):
                self._close_task()
                self.unfinished_restore = None
                # Older logs say "undo" for a redo too.
                is_undo = self.next_action == "undo" if how == "undo" else how.startswith("undo ")
                if changed:
                    self._add_step(Change(entry.seq, entry.at, how, before, [], after, is_undo))

    def _start_task(self, entry: e.Entry, task_id: int, snapshot_id: str) -> None:
        change, overlapping_ids = self.open_task, self._overlapping_ids.pop(task_id, set())
        if change and overlapping_ids.intersection(change.task_ids):
            change.task_ids = list(dict.fromkeys([*change.task_ids, task_id]))
            change.label = "tasks " + ", ".join(map(str, change.task_ids))
        else:
            self._close_task()
            change = Change(entry.seq, entry.at, f"task {task_id}", snapshot_id, [task_id])
            self.open_task = change
        if task_id not in self.tasks or not self.tasks[task_id].has_effect:
            self.tasks[task_id] = change

    def _close_task(self) -> None:
        if self.open_task and self.open_task.has_effect:
            self._add_step(self.open_task)
        self.open_task = None

    def _add_step(self, change: Change) -> None:
        self.steps.append(change)
        same_kind = [it for it in self.steps if (it.task_id is None) == (change.task_id is None)]
        if len(same_kind) > (MAX_TASK_STEPS if change.task_id else MAX_RESTORE_STEPS):
            self.steps.remove(same_kind[0])
