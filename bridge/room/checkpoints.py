"""Takes a snapshot before and after each task, and restores them for /undo and /sbx."""

import asyncio
import re
import textwrap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Literal

from msgspec import Struct

from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import StoreError
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.task_diffs import describe_change
from codriver.bridge.room.undo_history import MAX_TASK_STEPS, Change
from codriver.bridge.views.audit_report import format_timestamp
from codriver.bridge.views.text import format_list
from codriver.errors import CodriverError
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.snapshots.capture import abbreviate_path
from codriver.sandbox.snapshots.manifest import FileVersions
from codriver.sandbox.snapshots.transfer import ListingOverflow

SYSTEM_MEMBER = e.Member("system:codriver", "codriver")
# Histories and caches that programs write as a side effect of reading or running something.
INCIDENTAL_PATH = re.compile(
    r"""
    /(root|home/[^/]+)/\.(
        [\w.-]*(history|hst|hsts) | viminfo | selected_editor
        | (cache|local/state|local/share/(lesshst|nano)|config/(htop|procps))(/.*)?
        | config | local | local/share
    ) | .*/__pycache__(/[^/]+\.pyc)?
    """,
    re.VERBOSE,
)
MAX_LOGGED_CHANGE_COUNT = 200
MAX_LISTED_CHECKPOINT_COUNT = 20


class TimelinePoint(Struct, frozen=True, kw_only=True):
    """A task, a restore or a named snapshot."""

    kind: Literal["task", "continuation", "restore", "snapshot"]
    # "task 4", a restore's operation, or the snapshot's name.
    label: str
    # None for a snapshot that codriver or a Python program named.
    at: float | None
    # What /sbx load takes for the files before it, or None if that checkpoint is not kept.
    snapshot: str | None
    task_id: int | None = None
    # The start of the task's request.
    text: str = ""
    has_effect: bool = True


class Checkpoints:
    def __init__(self, event_log: EventLog, sandbox: AsyncSandbox) -> None:
        self._event_log = event_log
        self._state = event_log.state
        self._history = event_log.state.undo_history
        self._sandbox = sandbox
        self._snapshots = sandbox.snapshots
        # Held while files are saved or restored. Every other writer waits for it.
        self.lock = asyncio.Lock()

    async def checkpoint_before_task(self, task_id: int) -> None:
        async with self.lock:
            snapshot_id = await self._snapshots.take(partial=True)
            self._event_log.record_event(e.Checkpointed("before", snapshot_id), task_id)
            if unsaved := await self._describe_unsaved(snapshot_id):
                self._record_note(f"Not saved, so /undo cannot restore: {unsaved}.")

    async def checkpoint_after_task(self) -> None:
        async with self.lock:
            if (change := self._history.open_task) and not self._state.running:
                snapshot_id = await self._snapshots.take(partial=True)
                edits = await self._compare_edits(change.before, snapshot_id)
                logged = islice(edits.items(), MAX_LOGGED_CHANGE_COUNT)
                changes = [describe_change(name, versions) for name, versions in logged]
                event = e.Checkpointed("after", snapshot_id, not edits, changes, len(edits))
                self._event_log.record_event(event, change.task_id)
                self._prune_snapshots()

    async def list_changed_paths(self, task_id: int) -> list[str]:
        """What the task changed, up to now if it has no "after" checkpoint."""
        async with self.lock:
            runs = [it for it in self._history.changes if task_id in it.task_ids]
            change = runs[-1] if runs else None
            if not change or not self._is_stored(change.before, change.after or change.before):
                return []
            after = change.after or await self._snapshots.take(partial=True)
            return await self._snapshots.list_changed(change.before, after)

    async def undo_change(self, actor: e.Member, force: bool, task_id: int | None = None) -> None:
        """Restores the files from before task `task_id`, or else before the last step."""
        async with self._lock_while_idle():
            change = self._find_change(task_id)
            action = self._history.next_action if task_id is None else f"undo task {task_id}"
            current, is_current = await self._take_or_reuse_snapshot(force)
            if not force and (loss := await self._describe_loss(change, current, task_id)):
                subject = change.label if change.task_id else f"the {change.label}"
                subject = f"task {task_id}" if task_id else subject
                verb = "Redoing" if action == "redo" else f"Undoing {subject}"
                command = "/undo force" if task_id is None else f"/undo {task_id} force"
                raise RefusedError(f"{verb} would also {loss}. {command} goes ahead.")
            await self._restore_files(actor, action, current, change.before, reset=not is_current)

    async def save_snapshot(self, actor: e.Member, name: str) -> None:
        async with self.lock:
            await self._snapshots.take(name)
            self._event_log.record_event(e.Saved(actor, name))

    def drop_snapshot(self, actor: e.Member, name: str) -> None:
        self._require_snapshot(name, self._snapshots.list_names())
        self._snapshots.remove_name(name)
        self._record_note(f"{actor.name} dropped the snapshot {name}.")
        self._prune_snapshots()

    async def load_snapshot(self, actor: e.Member, name: str) -> None:
        async with self._lock_while_idle():
            self._require_snapshot(name, [*self._snapshots.list_names(), *self._list_recent()])
            target = self._snapshots.resolve_id(name)
            current = await self._snapshots.take(partial=True)
            if unsaved := await self._describe_unsaved(current, target):
                raise RefusedError(
                    f"Loading {name} would destroy what cannot be saved: {unsaved}. "
                    "Remove it, or /sbx reset first."
                )
            await self._restore_files(actor, f"load {name}", current, target)

    async def reset_sandbox(self, actor: e.Member) -> None:
        async with self._lock_while_idle():
            current, _ = await self._take_or_reuse_snapshot(force=True)
            await self._restore_files(actor, "reset", current, None, reset=True)

    async def recover_at_startup(self) -> None:
        """Reports an unfinished restore, and recovers a removed container's files."""
        async with self.lock:
            self._report_unfinished_restore()
            try:
                await self._recover_container()
            except StoreError:
                raise
            except CodriverError as error:
                self._record_note(f"Could not recover the sandbox's files: {error}")

    def describe_snapshots(self) -> str:
        named, recent, labels = [], [], self._list_recent()
        for point in self.list_timeline():
            if point.kind == "snapshot":
                named.append(point.label + _format_time(point.at))
        times = {id_: it.at for it in self._history.changes for id_ in (it.before, it.after)}
        for id_ in islice(reversed(labels), MAX_LISTED_CHECKPOINT_COUNT):
            recent.append(f"{id_} ({labels[id_]}){_format_time(times.get(id_))}")
        sections = {"Snapshots:": named, "Recent checkpoints, which load too:": recent}
        return "\n".join(
            "\n  ".join([title, *lines]) if lines else f"{title} none"
            for title, lines in sections.items()
        )

    def list_timeline(self) -> list[TimelinePoint]:
        """Newest first."""
        history, stored = self._history, set(self._snapshots.list_ids())
        changes = {change.seq: change for change in (*history.tasks.values(), *history.changes)}
        points = [
            TimelinePoint(
                kind="restore"
                if not change.task_id
                else "task"
                if history.tasks[change.task_id] is change
                else "continuation",
                label=change.label,
                at=change.at,
                snapshot=change.before if change.before in stored else None,
                task_id=change.task_id,
                text=self._read_request(change.task_id) if change.task_id else "",
                has_effect=change.has_effect,
            )
            for change in changes.values()
        ]
        points += [
            TimelinePoint(kind="snapshot", label=name, at=history.saved_at.get(name), snapshot=name)
            for name in self._snapshots.list_names()
        ]
        return sorted(points, key=lambda point: point.at or 0, reverse=True)

    async def compare_task(
        self, task_id: int | None, after_id: str | None = None
    ) -> tuple[Change, dict[str, FileVersions]]:
        """What the task changed; by default, the last one that has a checkpoint of its end.

        `after_id` selects one run of a task that was continued.
        """
        async with self.lock:
            runs = [
                change
                for change in (*self._history.tasks.values(), *self._history.changes)
                if change.task_id
                and change.after
                and task_id in (None, *change.task_ids)
                and after_id in (None, change.after)
            ]
            change = max(runs, key=lambda run: run.seq, default=None)
            if not change or not change.after:
                subject = "No task has a" if task_id is None else f"Task {task_id} has no"
                raise RefusedError(f"{subject} checkpoint of its end yet.")
            if not change.has_effect:
                return change, {}
            if not self._is_stored(change.before, change.after):
                raise RefusedError(f"The checkpoints of {change.label} are no longer stored.")
            return change, await self._compare_edits(change.before, change.after)

    def _read_request(self, task_id: int) -> str:
        event = self._event_log.store.read_task_entries(task_id, limit=1)[0].event
        return textwrap.shorten(getattr(event, "text", ""), 120, placeholder="…")

    def _list_recent(self) -> dict[str, str]:
        """Each stored checkpoint's label by id. The log outlives a removed sandbox's snapshots."""
        stored, labels = self._snapshots.list_ids(), self._history.list_checkpoints()
        return {snapshot_id: labels[snapshot_id] for snapshot_id in labels if snapshot_id in stored}

    def _is_stored(self, *snapshot_ids: str | None) -> bool:
        return set(snapshot_ids) <= set(self._snapshots.list_ids())

    def _find_change(self, task_id: int | None) -> Change:
        history = self._history
        change = history.last_change if task_id is None else history.tasks.get(task_id)
        if change and self._is_stored(change.before):
            return change
        if task_id is None:
            raise RefusedError("There is nothing to undo yet.")
        if change is None:
            cause = "has no checkpoint"
        elif change.has_effect:
            cause = f"is no longer stored (the last {MAX_TASK_STEPS} that changed files are)"
        else:
            cause = "changed no file, so its checkpoint was not kept"
        stored_ids = set(self._snapshots.list_ids())
        stored = [it for it in history.changes if it.before in stored_ids]
        task_ids = (
            ", ".join(dict.fromkeys(str(id_) for it in stored for id_ in it.task_ids)) or "none"
        )
        raise RefusedError(f"Task {task_id} {cause}. Tasks to undo: {task_ids}.")

    async def _compare_edits(self, old_id: str, new_id: str) -> dict[str, FileVersions]:
        """The changed paths, without incidental files that were created or updated."""
        changed = await self._snapshots.compare_files(old_id, new_id)
        return {
            path: versions
            for path, versions in changed.items()
            if not (versions.new and INCIDENTAL_PATH.fullmatch(path))
        }

    async def _describe_unsaved(self, snapshot_id: str, target_id: str | None = None) -> str:
        reasons = await self._snapshots.list_unsaved(snapshot_id, target_id)
        return format_list([f"{abbreviate_path(path)} ({reasons[path]})" for path in reasons])

    async def _describe_loss(self, change: Change, current: str, task_id: int | None) -> str:
        """What a restore to before `change` would lose, other than tasks' and restores' changes."""
        if unsaved := await self._describe_unsaved(current, change.before):
            return f"destroy what cannot be saved: {unsaved}"
        steps = [step for step in self._history.changes if step.seq >= change.seq]
        if not self._is_stored(*(id_ for step in steps for id_ in (step.before, step.after))):
            return "revert any later edits, as there is no checkpoint of its end"
        # Edits between one step's end and the next one's start belong to neither.
        starts = [change.before, *(step.after or current for step in steps)]
        edited: set[str] = set()
        for start, end in zip(starts, [*(step.before for step in steps), current], strict=True):
            if start != end:
                edited.update(await self._compare_edits(start, end))
        reverted = await self._snapshots.list_changed(change.before, current)
        if conflicts := [path for path in reverted if path in edited]:
            return f"revert later edits to {format_list(conflicts)}"
        others = sorted({name for step in steps for name in step.other_actors})
        if len(change.task_ids) > 1:
            if task_id is None:
                return "revert them together, as they ran side by side"
            others += [f"task {id_}" for id_ in change.task_ids if id_ != task_id]
        return f"revert what {format_list(others)} did while it ran" if others else ""

    async def _take_or_reuse_snapshot(self, force: bool) -> tuple[str, bool]:
        """A snapshot id, and whether it is current. With `force` it may be older, or ""."""
        try:
            return await self._snapshots.take(partial=True), True
        except ListingOverflow as error:
            if not force:
                raise
            self._record_note(f"Changes since the last checkpoint are not saved: {error}.")
            return self._snapshots.get_latest_id() or "", False

    async def _restore_files(
        self, actor: e.Member, action: str, before: str, target: str | None, reset: bool = False
    ) -> None:
        """Resets the sandbox if `reset`, then restores `target` if there is one."""
        destroyed = before and await self._describe_unsaved(before, target)
        self._event_log.record_event(e.RestoreStarted(actor, action, before, target))
        if destroyed:
            self._record_note(f"Not saved before the {action}, and lost: {destroyed}.")
        try:
            if reset:
                await self._snapshots.reset_sandbox()
            if target:
                await self._snapshots.restore(target, partial=True)
            after = await self._snapshots.take(partial=True)
        except CodriverError:
            self._report_unfinished_restore()
            raise
        changed = await self._snapshots.list_changed(before or after, after)
        if target and (skipped := await self._describe_unsaved(target)):
            self._record_note(f"Not in the checkpoint, so not restored: {skipped}.")
        self._event_log.record_event(e.Restored(actor, action, changed, before or after, after))
        self._prune_snapshots()

    def _report_unfinished_restore(self) -> None:
        restore = self._history.unfinished_restore
        if restore and self._is_stored(restore.before):
            retry = f"/sbx load {restore.target}" if restore.target else "/sbx reset"
            note = (
                f"The {restore.how} did not finish, so files may be missing or incomplete. "
                f"{retry} completes it; /sbx load {restore.before} restores the files from before."
            )
            self._record_note(note)

    async def _recover_container(self) -> None:
        latest_id = self._snapshots.get_latest_id()
        if not latest_id or not await self._snapshots.is_container_replaced():
            return
        name = f"before-recreate-{latest_id[1:7]}"
        self._snapshots.set_name(name, latest_id)
        note = (
            "The sandbox's container was missing, and is a new one. Its last checkpoint is the "
            f"snapshot {name}; /sbx load {name} restores all of it."
        )
        self._record_note(note)
        current = await self._snapshots.take(partial=True)
        # If another command created the container, it may hold newer files anywhere.
        if self._sandbox.recreated:
            target = await self._snapshots.merge_lost_files(latest_id, current)
            if await self._snapshots.list_changed(current, target):
                await self._restore_files(SYSTEM_MEMBER, "recovery", current, target)

    def _record_note(self, text: str) -> None:
        self._event_log.record_event(e.Noted(text))

    def _require_snapshot(self, name: str, known: list[str]) -> None:
        if name not in known:
            raise RefusedError(f"No snapshot is called {name}. /sbx list shows them.")

    def _prune_snapshots(self) -> None:
        self._snapshots.prune_unused(self._list_recent())

    @asynccontextmanager
    async def _lock_while_idle(self) -> AsyncIterator[None]:
        async with self.lock:
            if self._state.running:
                raise RefusedError("A task is running. Wait for it, or /stop it first.")
            yield


def _format_time(at: float | None) -> str:
    return "" if at is None else f", {format_timestamp(at)} UTC"
