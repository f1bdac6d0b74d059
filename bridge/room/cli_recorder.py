"""Records `codriver run`, `sandbox shell` and `sandbox cp` in the format of a room's log."""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, Self

from msgspec.structs import replace

from codriver.bridge.config import select_exclusions
from codriver.bridge.harness.events import CallStarted
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.task import Task
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.host_inventory import HostInventory
from codriver.bridge.room.task_states import TaskStateStore
from codriver.bridge.room.terminal_recording import TerminalRecording
from codriver.errors import UsageError
from codriver.sandbox.protocol import SandboxSpec, TypedCommand
from codriver.sandbox.session import AsyncSandbox

USER = e.Member("cli:owner", "owner (command line)", owner=True)
RUN_NAME = re.compile(r"run-\d{8}-\d{6}-[0-9a-f]{6}")
ROOM_SANDBOX_NAME = re.compile(r"room-([A-Za-z0-9].*)")
MAX_NAME_LENGTH = 64
WITHHELD = "[withheld: the room has secrets]"


def generate_run_name() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def get_record_name(sandbox_name: str) -> str:
    if room := ROOM_SANDBOX_NAME.fullmatch(sandbox_name):
        return room[1]
    name = sandbox_name if RUN_NAME.fullmatch(sandbox_name) else f"sandbox-{sandbox_name}"
    if len(name) > MAX_NAME_LENGTH:
        return f"{name[: MAX_NAME_LENGTH - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


class CliRecorder:
    """Emits no event that changes a room's scope, members, queue or pending approval."""

    def __init__(self, name: str, event_log: EventLog, recording: TerminalRecording) -> None:
        self.name, self.event_log, self._recording = name, event_log, recording
        self._task_id: int | None = None
        self._task_states = TaskStateStore(event_log)

    @classmethod
    @contextmanager
    def open(cls, spec: SandboxSpec) -> Iterator[Self]:
        name = get_record_name(spec.name or generate_run_name())
        with closing(EventStore(spec.home, name)) as store:
            event_log = EventLog(store)
            with closing(TerminalRecording(spec.home, name)) as recording:
                yield cls(name, event_log, recording)

    def add_room_exclusions(self, spec: SandboxSpec) -> SandboxSpec:
        """A room's scope exclusions also apply to other commands that use its sandbox."""
        if not spec.allow:
            return spec
        return replace(spec, allow=(*spec.allow, *select_exclusions(self.event_log.state.scope)))

    def record_event(self, event: e.RoomEvent) -> None:
        self.event_log.record_event(event, self._task_id)

    def record_sandbox(self, sandbox: AsyncSandbox, command: str, model_name: str = "") -> None:
        scope = list(sandbox.network.scope)
        self.record_event(
            e.SandboxOpened(USER, command, sandbox.backend.image, sandbox.system, scope, model_name)
        )

    def record_copy(
        self, direction: Literal["upload", "download"], sandbox_path: str, host_path: Path
    ) -> None:
        paths = host_path.rglob("*") if host_path.is_dir() else [host_path.resolve()]
        size = sum(
            path.stat().st_size for path in paths if not path.is_symlink() and path.is_file()
        )
        path_text = (
            WITHHELD if self.has_secrets() else sandbox_path.encode(errors="replace").decode()
        )
        self.record_event(e.FileMoved(USER, direction, path_text, size))

    @contextmanager
    def record_task(
        self, text: str, checks: list[str], scope: list[str], state: TaskState | None = None
    ) -> Iterator[None]:
        """Events recorded inside the block belong to the task, which continues `state` if given."""
        queued = e.TaskQueued(USER, text, checks, external=True)
        # Without its state, a continuation that crashed here would start again from nothing.
        with self.event_log.store.write_transaction():
            self._task_id = self.event_log.record_task(queued)
            if state:
                self.save_state(state)
        try:
            self.record_event(e.TaskStarted(scope, self._recording.offset))
            yield
        finally:
            self._task_id = None

    def save_state(self, state: TaskState) -> None:
        assert self._task_id is not None, "only a task has a state"
        self._task_states.save_state(self._task_id, state)

    def load_last_state(self) -> TaskState:
        """Raises UsageError if the last task cannot be continued outside its room."""
        room_state = self.event_log.state
        task_id = room_state.last_task_id
        if not (record := room_state.task_records.get(task_id)):
            raise UsageError(f"--continue: the record {self.name} has no task")
        state = self._task_states.load_state(task_id)
        last_seq = state.last_message_seq if state else 0
        has_unread_order = any(
            entry.seq > last_seq and not isinstance(entry.event, e.Said) for entry in record.inbox
        )
        if task_id in room_state.tasks or has_unread_order:
            raise UsageError(
                f"--continue: task {task_id} is open or has unread orders in room {self.name}; "
                "use /continue there"
            )
        if state:
            return state
        entries = self.event_log.store.read_task_entries(task_id)
        if any(isinstance(entry.event, CallStarted) for entry in entries):
            raise UsageError(
                f"--continue: task {task_id} has no saved context, because an earlier release ran "
                "it; give it as a new task"
            )
        return TaskState(task=Task(record.text, tuple(record.checks)), turn_budget=0)

    async def record_hosts(self, sandbox: AsyncSandbox) -> None:
        await HostInventory(self.event_log, sandbox).refresh_table()

    def record_command(self, typed: TypedCommand) -> None:
        command = WITHHELD if self.has_secrets() else typed.command
        self.record_event(e.Ran(USER, TypedCommand(command, typed.exit_code)))

    def record_output(self, data: bytes) -> None:
        if not self.has_secrets():
            self._recording.write_frame("o", data)

    def has_secrets(self) -> bool:
        """Whether the room redacts any text. Only its server knows the values."""
        self.event_log.load_new_entries()
        return self.event_log.state.is_redacting or bool(self.event_log.state.secret_names)

    def record_size(self, rows: int, columns: int) -> None:
        self._recording.write_size(rows, columns)
