"""An external agent's connection to a room. Its calls run as one task, which ends when idle."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from codriver.bridge.harness.result import Reason, Result, Step
from codriver.bridge.models.protocol import ToolCall
from codriver.bridge.room import events as e
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.scheduler import TaskScheduler
from codriver.bridge.room.task_queue import describe_wait
from codriver.prompts import render_prompt

IDLE_TIMEOUT_SECONDS = 60


class AgentResult(Struct, frozen=True):
    text: str
    # None if the task ended before the call had a result.
    step: Step | None = None


class AgentSession:
    """Every call continues the same task, so that its step numbers stay valid as evidence."""

    def __init__(self, room: RoomCore, scheduler: TaskScheduler, description: str) -> None:
        self._room, self._scheduler, self._description = room, scheduler, description
        self._task_id: int | None = None
        self._call_lock = asyncio.Lock()
        self._call_count = 0
        # The call that no runner has received, and the result that its caller awaits.
        self._queued_call: ToolCall | None = None
        self._result: asyncio.Future[AgentResult] | None = None
        self._is_ending = False

    @property
    def is_idle(self) -> bool:
        return not self._call_lock.locked()

    async def execute_call(
        self, by: e.Member, name: str, arguments: dict[str, object]
    ) -> AgentResult:
        """Calls run one at a time. Cancellation kills the command, or withdraws the request."""
        async with self._call_lock:
            await self._room.event_log.wait_until(lambda: not self._is_ending)
            # A grant may have been revoked while this call waited for the previous one.
            self._room.require_agent_grant(by)
            self._enqueue_task(by)
            self._call_count += 1
            self._queued_call = ToolCall(
                name=name, arguments=arguments, id=f"mcp{self._call_count}"
            )
            self._result = asyncio.get_running_loop().create_future()
            self._room.event_log.changed.notify_all()
            try:
                return await self._result
            except asyncio.CancelledError:
                self._queued_call = None
                if task := self._room.state.tasks.get(self._task_id or 0):
                    self._is_ending = True
                    self._scheduler.stop_task(
                        task, Reason.INTERRUPTED, "the agent cancelled a call"
                    )
                raise

    async def end_task(self) -> None:
        """Wait until the task has ended. The next call continues it."""
        if self._task_id in self._room.state.tasks:
            self._is_ending = True
            self._room.event_log.changed.notify_all()
            await self._room.event_log.wait_until(lambda: not self._is_ending)

    # For the scheduler and the runner

    async def receive_call(self) -> ToolCall | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                await self._room.event_log.wait_until(
                    lambda: self._queued_call or self._is_ending or self._blocks_queue()
                )
        call, self._queued_call = self._queued_call, None
        self._is_ending |= call is None
        return call

    def send_result(self, step: Step | None, text: str) -> None:
        if self._result and not self._result.done():
            redacted_text = self._room.event_log.redactor.redact_text(text)
            self._result.set_result(AgentResult(redacted_text, step))

    def handle_task_end(self, result: Result) -> None:
        self._queued_call, self._is_ending = None, False
        self.send_result(None, render_prompt("mcp.ended", detail=result.detail))

    def _enqueue_task(self, by: e.Member) -> None:
        if self._task_id not in self._room.state.tasks:
            self._task_id = self._scheduler.enqueue_agent_task(
                by, self._description, self, self._task_id
            )

    def _blocks_queue(self) -> bool:
        state, limit = self._room.state, self._room.settings.parallel_tasks
        return any(describe_wait(state, task, limit) for task in state.queue)
