"""`Room`: the operations that adapters call. Each checks the permission of the member `by`."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import (
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from typing import Self

import msgspec
from msgspec.structs import replace

from codriver.bridge.config import Settings
from codriver.bridge.harness.questions import warm_up_model
from codriver.bridge.harness.result import Result
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.task import parse_task
from codriver.bridge.models.protocol import Model, ModelError
from codriver.bridge.room import events as e
from codriver.bridge.room import limits
from codriver.bridge.room.agent_sessions import AgentResult, AgentSession
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import (
    EventStore,
    HomeLockedError,
    get_room_directory,
    lock_home,
    read_entries,
    verify_log,
)
from codriver.bridge.room.events import AiMode, Member
from codriver.bridge.room.file_transfer import FileTransfer
from codriver.bridge.room.limits import validate_message
from codriver.bridge.room.masked_input import MaskedPrompt, MaskedPrompts
from codriver.bridge.room.memory import RoomMemory
from codriver.bridge.room.permissions import RefusedError, Role, require_permission
from codriver.bridge.room.questions import Questions
from codriver.bridge.room.scheduler import TaskScheduler
from codriver.bridge.room.scope_control import ScopeControl, compute_initial_scope
from codriver.bridge.room.secrets import SecretManager
from codriver.bridge.room.steering import Steering
from codriver.bridge.room.task_queue import select_task
from codriver.bridge.room.workbench import Workbench
from codriver.bridge.services import open_model
from codriver.bridge.views.audit_report import Format, render_report
from codriver.errors import CodriverError
from codriver.sandbox.protocol import MAIN_TERMINAL
from codriver.sandbox.scope import normalise_targets
from codriver.sandbox.session import AsyncSandbox

__all__ = ["AgentSession", "HomeLockedError", "Room", "get_room_directory"]

SHUTDOWN_TIMEOUT_SECONDS = 5


class Room(RoomCore):
    def __init__(
        self, settings: Settings, name: str, log: EventLog, model: Model, sandbox: AsyncSandbox
    ) -> None:
        super().__init__(settings, name, log, model, sandbox)
        # The address of the web page, if one is served.
        self.base_url: str | None = None
        memory: RoomMemory = RoomMemory(self, lambda: self.secrets.get_model_notes())
        self.scheduler: TaskScheduler = TaskScheduler(self, memory)
        self.secrets = SecretManager(self, self.scheduler)
        self.files = FileTransfer(log, sandbox, self.checkpoints.lock)
        self.workbench = Workbench(self, self.files)
        self.masked_prompts = MaskedPrompts()
        self.add_member, self.find_member = self.members.add_member, self.members.find_member
        self._scope_control = ScopeControl(log, sandbox)
        self._questions = Questions(self, memory)
        self._steering = Steering(self)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, settings: Settings, name: str, *, needs_model: bool = True
    ) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            spec = settings.build_sandbox_spec(f"room-{name}", guarded=True)
            allow = normalise_targets(spec.allow)
            stack.enter_context(lock_home(settings.home))
            event_log = EventLog(stack.enter_context(closing(EventStore(settings.home, name))))
            model = await stack.enter_async_context(open_model(settings, is_required=needs_model))
            scope = compute_initial_scope(event_log.state, allow)
            sandbox = AsyncSandbox(replace(spec, allow=tuple(scope)))
            room = cls(settings, name, event_log, model, sandbox)
            stack.callback(room.screens.close)
            await stack.enter_async_context(sandbox)
            stack.push_async_callback(room._shut_down)
            await room._start_up(allow)
            yield room

    # Chat and tasks

    def post_message(self, by: Member, text: str) -> None:
        text = validate_message(text)
        self.event_log.record_event(e.Said(self.add_member(by), text))

    def ask_question(self, by: Member, text: str) -> None:
        text = validate_message(text)
        self._questions.submit_question(self.add_member(by), text, advice=False)

    def submit_task(self, by: Member, text: str, checks: Iterable[str] = ()) -> int | None:
        """Return the task's id. Without a grant the model only advises, and this returns None."""
        by = self._authorize(by, "granted", "give tasks. Anyone may ask: /ai QUESTION")
        task = parse_task(text, checks)
        if self.state.ai == "off":
            self._questions.submit_question(by, task.text, advice=True)
            return None
        self.secrets.validate_checks(task.checks)
        return self.scheduler.enqueue_task(by, task)

    def stop_task(self, by: Member, task_id: int | None = None) -> None:
        """Stop task `task_id`. By default, stop the current task and the answers for `by`."""
        state = self.state
        if task_id is None:
            by = state.members.get(by.id, by)
            of_others = self.is_granted(by) and not state.tasks
            has_stopped_answer = self._questions.cancel_questions(by, of_others=of_others)
            if has_stopped_answer and not (state.tasks and self.is_granted(by)):
                return
        by = self._authorize(by, "granted", "stop tasks")
        if task_id is not None:
            if task_id not in state.tasks:
                raise RefusedError(f"Task {task_id} is not running or queued.")
            self.scheduler.stop_tasks(by, [state.tasks[task_id]])
        elif candidates := list(state.running_tasks.values()) or state.queue:
            self.scheduler.stop_tasks(by, [select_task(candidates, by, "/stop {}")])
        else:
            raise RefusedError("No task is running.")

    def stop_answers(self, by: Member) -> None:
        """Stop the answers to `/ai QUESTION`: everyone's if `by` is granted, else their own."""
        by = self.add_member(by)
        if not self._questions.cancel_questions(by, of_others=self.is_granted(by)):
            raise RefusedError("The AI is not answering a question of yours.")

    def steer_task(self, by: Member, text: str, task_id: int | None = None) -> None:
        self._steering.steer_task(self._authorize(by, "granted", "steer tasks"), text, task_id)

    def answer_question(self, by: Member, text: str, task_id: int | None = None) -> None:
        by = self._authorize(by, "granted", "answer the AI")
        self._steering.answer_question(by, text, task_id)

    def continue_task(self, by: Member, task_id: int | None = None, text: str = "") -> int:
        """Queue an ended task again, with its context, and return its id."""
        by = self._authorize(by, "granted", "continue tasks")
        if self.state.ai == "off":
            raise RefusedError("The AI has no grant. The owner gives it with /grant ai.")
        task_id, continuation = self._steering.select_ended_task(by, task_id), e.TaskContinued(by)
        if validate_message(text).strip():
            addition = parse_task(text)
            self.secrets.validate_checks(addition.checks)
            continuation = e.TaskContinued(by, addition.text, list(addition.checks))
        self.scheduler.requeue_task(task_id, continuation)
        return task_id

    def add_note(self, by: Member, text: str) -> int:
        return self._steering.add_note(self._authorize(by, "granted", "write notes"), text)

    def remove_note(self, by: Member, number: int) -> None:
        self._steering.remove_note(self._authorize(by, "granted", "remove notes"), number)

    def approve_call(self, by: Member, request_id: int | None = None) -> None:
        by = self._authorize(by, "owner", "approve calls")
        self.approvals.decide_request(by, request_id, approved=True)

    def reject_call(self, by: Member, request_id: int | None = None, reason: str = "") -> None:
        by = self._authorize(by, "owner", "reject calls")
        self.approvals.decide_request(by, request_id, False, validate_message(reason))

    def set_ai_mode(self, by: Member, mode: AiMode) -> None:
        by = self._authorize(by, "owner", "change the AI's grant")
        if mode == "off":
            self.scheduler.stop_tasks(by, list(self.state.tasks.values()))
        self.event_log.record_event(e.AiChanged(by, mode))

    def warm_model(self) -> None:
        async def warm_up() -> None:
            # The first task reports a model server that is down.
            with suppress(ModelError):
                await warm_up_model(self.model, self.run_config, self.model_tools)

        self.background.spawn_task(warm_up())

    # External agents

    def open_agent_session(self, client_name: str) -> AgentSession:
        return AgentSession(self, self.scheduler, f"Tool calls from the MCP client {client_name}")

    async def call_tool(
        self, by: Member, session: AgentSession, name: str, arguments: dict[str, object]
    ) -> AgentResult:
        self.require_agent_grant(by)
        return await session.execute_call(self.add_member(by), name, arguments)

    async def run_task(self, by: Member, text: str, checks: Iterable[str] = ()) -> Result:
        """Submit a task and wait for its result. Cancellation stops the task."""
        self.require_agent_grant(by)
        async with aclosing(self.follow_entries()) as entries:
            task_id = self.submit_task(by, text, checks)
            try:
                while True:
                    entry = await anext(entries)
                    if entry.task == task_id and isinstance(entry.event, e.TaskEnded):
                        return entry.event.result
            finally:
                if task := self.state.tasks.get(task_id or 0):
                    self.scheduler.stop_tasks(by, [task])

    # Members

    def remove_member(self, member: Member) -> None:
        if member.id in self.state.members:
            self.event_log.record_event(e.Left(member))
            self.background.spawn_task(self.terminal_control.revoke_control(member))

    @contextmanager
    def track_presence(self, member: Member) -> Iterator[None]:
        """Count a connection that displays the terminal. A driver without one loses control."""
        try:
            with self.members.track_presence(member):
                yield
        finally:
            if any(driver.id == member.id for driver in self.state.drivers.values()):
                self.background.spawn_task(self._release_disconnected_driver(member))

    def require_permission(self, member: Member, role: Role, action: str) -> None:
        require_permission(self.state, member, role, action)

    async def set_granted(self, by: Member, member: Member, granted: bool) -> None:
        by = self._authorize(by, "owner", "change rights")
        if member.owner or not member.verified:
            raise RefusedError(f"The rights of {member.name} cannot be changed.")
        self.event_log.record_event(e.RightsChanged(by, self.add_member(member), granted))
        if not granted:
            await self._stop_member_activity(by, member)

    def issue_owner_link(self) -> str:
        return f"{self.base_url}#{self.access_tokens.issue_owner_token()}"

    def invite_member(self, by: Member, name: str) -> str:
        """Return a link to the web page that authenticates `name`, and revoke any earlier one."""
        by = self._authorize(by, "owner", "invite members")
        if self.base_url is None:
            raise RefusedError(
                "This room has no web page. Start it with `codriver` to invite people."
            )
        if not (member := self.members.find_invited_member(name)):
            self.members.validate_new_name(name)
        return f"{self.base_url}#{self.access_tokens.invite_member(by, name, member)}"

    async def uninvite_member(self, by: Member, member: Member) -> None:
        by = self._authorize(by, "owner", "uninvite members")
        self.access_tokens.revoke_tokens(member)
        self.event_log.record_event(e.Left(member, by))
        await self._stop_member_activity(by, member)

    # Terminal

    async def acquire_control(self, by: Member, terminal: str = MAIN_TERMINAL) -> None:
        by = self._authorize(by, "granted", "drive")
        async with self.checkpoints.lock:
            await self.terminal_control.acquire_control(by, terminal)

    async def release_control(self, by: Member, terminal: str | None = None) -> None:
        by = self._authorize(by, "granted", "release the keyboard")
        await self.terminal_control.release_control(by, terminal)

    async def close_terminal(self, by: Member, terminal: str) -> None:
        by = self._authorize(by, "granted", "close terminals")
        await self.terminal_control.close_terminal(by, terminal)

    async def release_control_if_held(self, member: Member) -> None:
        await self.terminal_control.revoke_control(member, member)

    def send_keys(self, by: Member, data: bytes, terminal: str | None = None) -> None:
        by = self._authorize(by, "granted", "type in the terminal")
        self.terminal_control.send_keys(by, data, terminal)

    def resize_terminal(
        self, by: Member, rows: int, cols: int, terminal: str | None = None
    ) -> None:
        by = self._authorize(by, "granted", "type in the terminal")
        self.terminal_control.resize_terminal(by, rows, cols, terminal)

    # Files, checkpoints and scope

    async def upload_file(self, by: Member, path: str, data: bytes) -> str:
        by = self._authorize(by, "granted", "move files")
        return await self.files.upload_file(by, path, data)

    async def download_file(self, by: Member, path: str) -> bytes:
        return await self.files.download_file(self._authorize(by, "granted", "move files"), path)

    async def download_output(self, by: Member, path: str) -> bytes:
        return await self.files.download_output(self._authorize(by, "granted", "move files"), path)

    async def undo_change(
        self, by: Member, task_id: int | None = None, force: bool = False
    ) -> None:
        by = self._authorize(by, "owner", "undo")
        await self.scheduler.end_idle_agent_tasks()
        await self.checkpoints.undo_change(by, force, task_id)

    async def save_snapshot(self, by: Member, name: str) -> None:
        await self.checkpoints.save_snapshot(self._authorize(by, "owner", "use snapshots"), name)

    async def load_snapshot(self, by: Member, name: str) -> None:
        by = self._authorize(by, "owner", "use snapshots")
        await self.scheduler.end_idle_agent_tasks()
        await self.checkpoints.load_snapshot(by, name)

    def drop_snapshot(self, by: Member, name: str) -> None:
        self.checkpoints.drop_snapshot(self._authorize(by, "owner", "use snapshots"), name)

    def describe_snapshots(self, by: Member) -> str:
        self._authorize(by, "owner", "use snapshots")
        return self.checkpoints.describe_snapshots()

    async def reset_sandbox(self, by: Member) -> None:
        by = self._authorize(by, "owner", "reset the sandbox")
        await self.scheduler.end_idle_agent_tasks()
        await self.checkpoints.reset_sandbox(by)
        await self.terminal_control.revoke_all(by)

    async def add_scope_targets(self, by: Member, targets: list[str]) -> None:
        by = self._authorize(by, "owner", "change the scope")
        await self._scope_control.add_targets(by, targets)

    async def remove_scope_targets(self, by: Member, targets: list[str]) -> None:
        by = self._authorize(by, "owner", "change the scope")
        await self._scope_control.remove_targets(by, targets)

    # Secrets and the record

    def prompt_for_secret(self, by: Member, name: str) -> MaskedPrompt:
        by = self._authorize(by, "owner", "set a secret")
        self.secrets.validate_name(name)
        return self.masked_prompts.open_prompt(
            by, f"Value of {name}", lambda value: self.secrets.set_secret(by, name, value)
        )

    def prompt_for_redaction(self, by: Member) -> MaskedPrompt:
        by = self._authorize(by, "owner", "redact the record")
        return self.masked_prompts.open_prompt(
            by, "Text to remove from the record", lambda text: self.secrets.redact_text(by, text)
        )

    async def remove_secret(self, by: Member, name: str) -> None:
        await self.secrets.remove_secret(self._authorize(by, "owner", "remove a secret"), name)

    async def build_report(self, by: Member, format: Format) -> str:
        self._authorize(by, "granted", "read the report")
        home, name = self.settings.home, self.name
        return await asyncio.to_thread(
            lambda: render_report(read_entries(home, name), format, name, verify_log(home, name))
        )

    # Lifetime

    async def wait_until_idle(self) -> None:
        """Wait until no task or question can progress without a member's action."""
        await self.event_log.wait_until(lambda: not self.pending_answers and self.scheduler.is_idle)

    async def wait_for_failure(self) -> None:
        """Raise the first fatal error of the room, such as a full disk."""
        await self.background.wait_for_failure()

    async def _start_up(self, allow: list[str]) -> None:
        sandbox, record_event = self.sandbox, self.event_log.record_event
        is_restart = self.state.opened is not None
        record_event(e.Opened(self.model.name, sandbox.backend.image, sandbox.system, allow))
        if is_restart:
            record_event(e.Noted("Shell variables and jobs from before the restart are gone."))
        self.secrets.announce_missing_secrets()
        if (scope := list(sandbox.network.scope)) != self.state.scope:
            record_event(e.ScopeChanged(None, scope))
        await self.terminal_control.revoke_all()
        self._migrate_paused_task()
        await self.scheduler.interrupt_tasks("a restart of the server interrupted it")
        await self.checkpoints.recover_at_startup()
        self.background.spawn_task(self.scheduler.run_tasks())
        self.background.spawn_task(self.event_log.poll_log())
        self.background.spawn_task(self.secrets.redact_foreign_entries())
        self.background.spawn_task(self.workbench.hosts.watch_log())

    async def _shut_down(self) -> None:
        with suppress(CodriverError, TimeoutError):
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_SECONDS):
                await self.scheduler.interrupt_tasks("the server's exit interrupted it")
                await self.terminal_control.revoke_all()
                await self.workbench.hosts.refresh_if_stale()
        await self.background.cancel_all()
        await self.mcp_client.close()

    def _authorize(self, member: Member, role: Role, action: str) -> Member:
        """Require `role`, and return `member` with the name that events must carry."""
        self.require_permission(member, role, action)
        return self.add_member(member)

    def _migrate_paused_task(self) -> None:
        """Format 1 stored one task state, under the key `paused`."""
        store, task = self.event_log.store, self.state.running
        if stored := store.get_value("paused"):
            with store.write_transaction():
                if task and task.approval:
                    task_state = msgspec.json.decode(stored, type=TaskState)
                    self.task_states.save_state(task.number, task_state)
                store.set_value("paused", b"")

    async def _release_disconnected_driver(self, member: Member) -> None:
        try:
            async with asyncio.timeout(limits.DRIVER_TIMEOUT_SECONDS):
                await self.event_log.wait_until(lambda: self.members.is_connected(member))
        except TimeoutError:
            if any(driver.id == member.id for driver in self.state.drivers.values()):
                self.event_log.record_event(e.Noted(f"{member.name} disconnected while driving."))
                await self.terminal_control.revoke_control(member)

    async def _stop_member_activity(self, by: Member, member: Member) -> None:
        tasks = [task for task in self.state.tasks.values() if task.by.id == member.id]
        self.scheduler.stop_tasks(by, tasks)
        await self.terminal_control.revoke_control(member, by)
