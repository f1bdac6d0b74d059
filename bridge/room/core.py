"""The components of a room, and the read-only queries over them."""

import asyncio
from collections.abc import AsyncGenerator
from copy import copy
from dataclasses import replace

from codriver.bridge.config import Settings
from codriver.bridge.harness.tools.mcp_client import McpClient
from codriver.bridge.models.protocol import Model
from codriver.bridge.room.access_tokens import AccessTokens
from codriver.bridge.room.approvals import Approvals
from codriver.bridge.room.background import BackgroundTasks
from codriver.bridge.room.checkpoints import Checkpoints
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import Entry, Member, Noted, TaskQueued
from codriver.bridge.room.members import MemberRegistry
from codriver.bridge.room.permissions import RefusedError, has_permission, require_permission
from codriver.bridge.room.redaction import RedactingModel
from codriver.bridge.room.status import MemberStatus, RoomStatus
from codriver.bridge.room.task_history import create_read_task_tool
from codriver.bridge.room.task_queue import describe_wait
from codriver.bridge.room.task_states import TaskStateStore
from codriver.bridge.room.terminal_control import TerminalControl
from codriver.bridge.room.terminal_screens import TerminalScreens
from codriver.bridge.run_config import build_run_config
from codriver.sandbox.protocol import MAIN_TERMINAL
from codriver.sandbox.session import AsyncSandbox

MAX_SEQ = 2**62


class RoomCore:
    """What the scheduler and the secret manager depend on. `Room` adds the operations."""

    def __init__(
        self, settings: Settings, name: str, log: EventLog, model: Model, sandbox: AsyncSandbox
    ) -> None:
        self.settings, self.name, self.sandbox = settings, name, sandbox
        self.directory = log.store.path.parent
        self.event_log, self.state = log, log.state
        # The last entry that was logged before this server started.
        self.start_seq = log.state.seq
        self.model = RedactingModel(model, lambda: log.redactor)
        self.run_config = build_run_config(settings)
        self.background = BackgroundTasks()
        # The requests for `/ai QUESTION` that are in progress, with their requesters.
        self.pending_answers: dict[asyncio.Task[str], Member] = {}
        self.members = MemberRegistry(log)
        self.access_tokens = AccessTokens(log)
        self.model_tools = (create_read_task_tool(log),)
        self.mcp_client = McpClient(
            settings.mcp, sandbox, lambda text: log.record_event(Noted(text))
        )
        self.task_states = TaskStateStore(log)
        self.approvals = Approvals(log, self.task_states, settings.approval_timeout)
        self.checkpoints = Checkpoints(log, sandbox)
        self.screens = TerminalScreens(settings.home, name, log)
        self.terminal_control = TerminalControl(log, sandbox, self.screens)
        self.screen = self.screens.by_name[MAIN_TERMINAL].buffer

    def is_granted(self, member: Member) -> bool:
        return has_permission(self.state, member, "granted")

    def require_agent_grant(self, member: Member) -> None:
        """An external agent needs the grant of its member, and that of the AI."""
        require_permission(self.state, member, "granted", "call tools")
        if self.state.ai == "off":
            raise RefusedError("The AI has no grant. The owner gives it with /grant ai.")

    def authenticate_token(self, token: str) -> Member | None:
        return self.access_tokens.find_member(token)

    def follow_entries(self, after: int | None = None) -> AsyncGenerator[Entry, None]:
        """Yield each entry after seq `after` (default: the latest) once, stored and then live."""
        seq = self.state.seq if after is None else min(after, self.state.seq)
        return self.event_log.follow_entries(seq)

    def follow_screen(self, terminal: str = MAIN_TERMINAL) -> AsyncGenerator[bytes, None]:
        return self.screens.follow_output(terminal)

    def read_history(self, before: int | None, limit: int) -> list[Entry]:
        return self.event_log.store.read_before(min(before or MAX_SEQ, MAX_SEQ), limit)

    def read_task_request(self, task_id: int) -> TaskQueued:
        event = self.event_log.store.read_task_entries(task_id)[0].event
        assert isinstance(event, TaskQueued)
        return event

    def get_cursor(self, reader: str) -> int:
        """Return the last seq delivered to `reader`. A new reader starts at the latest entry."""
        if self.event_log.store.get_value(f"cursor:{reader}") is None:
            self.set_cursor(reader, self.state.seq)
        return int(self.event_log.store.get_value(f"cursor:{reader}"))

    def set_cursor(self, reader: str, seq: int) -> None:
        self.event_log.store.set_value(f"cursor:{reader}", seq)

    def get_chat_history(self) -> tuple[str, ...]:
        messages = [said for said in self.state.chat_history if self.is_granted(said.by)]
        return tuple(f"{said.by.name}: {said.text}" for said in messages)

    def get_status(self) -> RoomStatus:
        state, present_ids = self.state, {member.id for member in self.members.connections}
        rows, cols = self.sandbox.terminal.size
        running = [copy(task) for task in state.running_tasks.values()]
        limit = self.settings.parallel_tasks
        return RoomStatus(
            room=self.name,
            model=self.model.name,
            image=self.sandbox.backend.image,
            system=self.sandbox.system,
            ai=state.ai,
            scope=state.scope,
            notes=self.sandbox.network.get_notes(),
            members=[
                MemberStatus(m.id, m.name, m.owner, self.is_granted(m), m.id in present_ids)
                for m in state.members.values()
            ],
            queue=[replace(it, waits_for=describe_wait(state, it, limit)) for it in state.queue],
            running=running[0] if running else None,
            approval=state.approval,
            driver=state.driver,
            input=state.input,
            can_undo=state.undo_history.can_undo and not state.running,
            undo_action=state.undo_history.next_action,
            rows=rows,
            cols=cols,
            terminals=self.terminal_control.list_terminals(),
            running_tasks=running,
            approvals=[task.approval for task in running if task.approval],
            questions=[task.question for task in running if task.question],
            secret_names=sorted(state.secret_names),
            room_notes=list(state.notes.values()),
            answering=list(self.pending_answers.values()),
        )

    async def wait_for_change(self) -> None:
        await self.event_log.changed.wait()

    async def wait_until_removed(self, member: Member) -> None:
        """Wait until `member` is removed, or a new invitation revokes their link."""
        state, invitation_seq = self.state, self.state.invitation_seqs.get(member.id)
        await self.event_log.wait_until(
            lambda: (
                member.id not in state.members
                or state.invitation_seqs.get(member.id) != invitation_seq
            )
        )
