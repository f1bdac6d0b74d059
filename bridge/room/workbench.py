"""The room's operations on findings, hosts, files, diffs and search. Each checks `by`."""

import asyncio
from itertools import islice

from codriver.bridge.room import search, workspace_browser
from codriver.bridge.room.checkpoints import TimelinePoint
from codriver.bridge.room.core import MAX_SEQ, RoomCore
from codriver.bridge.room.event_store import read_entries, verify_log
from codriver.bridge.room.events import Checkpointed, Member
from codriver.bridge.room.file_transfer import FileTransfer
from codriver.bridge.room.findings import Decision, FindingDraft, Findings
from codriver.bridge.room.host_inventory import HostInventory
from codriver.bridge.room.permissions import RefusedError, require_permission
from codriver.bridge.room.task_diffs import FileDiff, build_file_diff
from codriver.bridge.room.workspace_browser import DirectoryListing, FilePreview
from codriver.bridge.views.audit_report import Format
from codriver.bridge.views.finding_list import EvidenceStep, FindingRecord
from codriver.bridge.views.findings_report import render_findings_report
from codriver.bridge.views.host_table import HostTable
from codriver.bridge.views.text import quote_lines
from codriver.sandbox.output import printable

# Adapters import this module only.
__all__ = ["Decision", "FindingDraft", "Workbench"]

MAX_CHAT_DIFF_FILE_COUNT = 10
MAX_CHAT_DIFF_LINE_COUNT = 40
MAX_CHAT_DIFF_LINE_LENGTH = 200


class Workbench:
    def __init__(self, room: RoomCore, files: FileTransfer) -> None:
        self._room, self._files, self._log = room, files, room.event_log
        self._findings = Findings(room.event_log)
        self.hosts = HostInventory(room.event_log, room.sandbox)
        self.describe_findings = self._findings.describe_findings

    # Every member can read the log, so reading what comes from it needs no permission.

    def list_findings(self) -> list[FindingRecord]:
        return self._room.state.findings.list_by_severity()

    def read_evidence(self, seq: int) -> EvidenceStep:
        return self._findings.read_evidence(seq)

    def list_changes(self, task_id: int) -> list[Checkpointed]:
        """The checkpoints after each run of the task that changed files."""
        history = self._room.state.undo_history
        runs = [it for it in (history.tasks.get(task_id), *history.changes) if it]
        # Tasks that ran side by side share the checkpoints of the first.
        task_ids = sorted({it.task_ids[0] for it in runs if task_id in it.task_ids})
        events = (it.event for id_ in task_ids for it in self._log.store.read_task_entries(id_))
        return [event for event in events if isinstance(event, Checkpointed) and event.changes]

    async def search_history(
        self, query: str, before: int | None = None, steps_only: bool = False
    ) -> search.SearchPage:
        home, name = self._room.settings.home, self._room.name
        before = min(before or MAX_SEQ, MAX_SEQ)
        return await asyncio.to_thread(
            search.search_log, home, name, query, before, steps_only, self._log.redactor
        )

    # Findings, hosts and the client's report

    def add_finding(self, by: Member, draft: FindingDraft) -> int:
        return self._findings.add_finding(self._authorize(by, "add findings"), draft)

    def edit_finding(self, by: Member, number: int, revision: int, draft: FindingDraft) -> None:
        self._findings.edit_finding(self._authorize(by, "edit findings"), number, revision, draft)

    def decide_finding(
        self, by: Member, number: int, status: Decision, revision: int | None = None
    ) -> None:
        """With `revision`, refuse if the finding was edited after `by` read it."""
        by = self._authorize(by, "accept or dismiss findings")
        self._findings.decide_finding(by, number, status, revision)

    async def list_hosts(self, by: Member) -> HostTable:
        """Only a granted member causes the workspace to be read again."""
        if self._room.is_granted(by):
            return await self.hosts.refresh_table()
        return self._room.state.findings.hosts

    async def build_client_report(self, by: Member, format: Format) -> str:
        self._authorize(by, "read the report")
        await self.hosts.refresh_table()
        home, name = self._room.settings.home, self._room.name
        return await asyncio.to_thread(
            lambda: render_findings_report(
                read_entries(home, name), format, name, verify_log(home, name)
            )
        )

    # Files and checkpoints

    async def list_directory(self, by: Member, path: str) -> DirectoryListing:
        self._authorize(by, "browse files")
        return await workspace_browser.list_directory(self._room.sandbox, path, self._log.redactor)

    async def preview_file(self, by: Member, path: str) -> FilePreview:
        self._authorize(by, "browse files")
        return await workspace_browser.preview_file(self._room.sandbox, path, self._log.redactor)

    async def download_directory(self, by: Member, path: str) -> bytes:
        return await self._files.download_directory(self._authorize(by, "move files"), path)

    async def upload_directory(self, by: Member, path: str, body: bytes) -> str:
        return await self._files.upload_directory(self._authorize(by, "move files"), path, body)

    def list_timeline(self, by: Member) -> list[TimelinePoint]:
        self._authorize(by, "see checkpoints")
        return self._room.checkpoints.list_timeline()

    async def read_diff(
        self, by: Member, task_id: int, path: str, after_id: str | None = None
    ) -> FileDiff:
        """`path` is as the task's `Checkpointed` event lists it."""
        self._authorize(by, "read diffs")
        change, files = await self._room.checkpoints.compare_task(task_id, after_id)
        snapshots, redactor = self._room.sandbox.snapshots, self._log.redactor
        for name, versions in files.items():
            if redactor.redact_text(name) == path.removesuffix("/"):
                return await build_file_diff(snapshots, name, versions, redactor)
        raise RefusedError(f"{path} is not among the changes of {change.label}.")

    async def describe_diff(self, by: Member, task_id: int | None = None) -> str:
        self._authorize(by, "read diffs")
        change, files = await self._room.checkpoints.compare_task(task_id)
        lines = [f"Paths that {change.label} changed: {len(files) or 'none'}."]
        if len(change.task_ids) > 1:
            lines.append("They ran side by side, so their changes cannot be told apart.")
        snapshots, redactor = self._room.sandbox.snapshots, self._log.redactor
        for name, versions in islice(files.items(), MAX_CHAT_DIFF_FILE_COUNT):
            diff = await build_file_diff(snapshots, name, versions, redactor)
            lines.append(f"{diff.change.kind} {diff.change.path} {diff.note}".replace("\n", "\\n"))
            for line in diff.lines[:MAX_CHAT_DIFF_LINE_COUNT]:
                suffix = "…" * (len(line) > MAX_CHAT_DIFF_LINE_LENGTH)
                lines.append(quote_lines(line[:MAX_CHAT_DIFF_LINE_LENGTH] + suffix))
            if (omitted_count := len(diff.lines) - MAX_CHAT_DIFF_LINE_COUNT) > 0:
                lines.append(f"… {omitted_count} more lines")
        if (omitted_count := len(files) - MAX_CHAT_DIFF_FILE_COUNT) > 0:
            lines.append(f"… {omitted_count} more paths")
        return printable("\n".join(line.rstrip() for line in lines))

    def _authorize(self, member: Member, action: str) -> Member:
        require_permission(self._room.state, member, "granted", action)
        return self._room.members.add_member(member)
