"""Starts a room's queued tasks. A started task's `TaskRunner` owns its lifecycle."""

import logging
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from codriver.bridge.harness.agent_runner import AgentRunner, CallSource
from codriver.bridge.harness.events import Nudged
from codriver.bridge.harness.result import Reason, Result, build_stopped_result
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.state import Paused
from codriver.bridge.harness.task import Task
from codriver.bridge.room import events as e
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.event_store import StoreError
from codriver.bridge.room.limits import MAX_QUEUED_TASKS
from codriver.bridge.room.memory import RoomMemory
from codriver.bridge.room.permissions import BusyError
from codriver.bridge.room.state import OpenTask
from codriver.bridge.room.task_history import collect_steps
from codriver.bridge.room.task_hooks import AgentTaskHooks, RoomTaskHooks
from codriver.bridge.room.task_queue import describe_wait, select_terminal
from codriver.errors import CodriverError

logger = logging.getLogger(__name__)


class Agent(CallSource, Protocol):
    @property
    def is_idle(self) -> bool: ...

    async def end_task(self) -> None: ...

    def handle_task_end(self, result: Result) -> None: ...


class TaskScheduler:
    def __init__(self, room: RoomCore, memory: RoomMemory) -> None:
        self._room, self._event_log, self._state = room, room.event_log, room.state
        self._memory = memory
        self._runners: dict[int, TaskRunner] = {}
        # By the id of its open task.
        self._agents: dict[int, Agent] = {}
        # Tasks that have ended and lack their "after" checkpoint. No task starts meanwhile.
        self._finishing_count = 0

    @property
    def is_idle(self) -> bool:
        """Whether no task can progress without a member's action."""
        state = self._state
        return not (self._finishing_count or self._find_startable_task()) and all(
            (task.is_paused or task.terminal in state.drivers) and not task.is_stopping
            for task in state.running_tasks.values()
        )

    def enqueue_task(self, by: e.Member, task: Task) -> int:
        self._require_queue_space()
        task_id = self._event_log.record_task(e.TaskQueued(by, task.text, list(task.checks)))
        self._announce_wait(task_id)
        return task_id

    def requeue_task(self, task_id: int, continuation: e.TaskContinued) -> None:
        self._require_queue_space()
        self._event_log.record_event(continuation, task_id)
        self._announce_wait(task_id)

    def enqueue_agent_task(self, by: e.Member, text: str, agent: Agent, task_id: int | None) -> int:
        """Queue a task whose calls come from `agent`, or continue its task `task_id`."""
        self._require_queue_space()
        if task_id is None:
            task_id = self._event_log.record_task(e.TaskQueued(by, text, is_agent=True))
        else:
            self._event_log.record_event(e.TaskContinued(by), task_id)
        self._agents[task_id] = agent
        self._announce_wait(task_id)
        return task_id

    async def end_idle_agent_tasks(self) -> None:
        """Wait until they have ended and have their checkpoints, so that files can be restored."""
        for agent in list(self._agents.values()):
            if agent.is_idle:
                await agent.end_task()
        await self._event_log.wait_until(lambda: not self._finishing_count)

    def stop_tasks(self, by: e.Member, tasks: list[OpenTask]) -> None:
        for task in tasks:
            try:
                self._event_log.record_event(e.StopAsked(by), task.number)
            finally:
                self.stop_task(task, Reason.PERSON, f"{by.name} stopped it")

    async def interrupt_tasks(self, detail: str) -> None:
        """At startup and shutdown, end every task but those that await an approval or answer."""
        for task in list(self._state.tasks.values()):
            is_agent = self._state.task_records[task.number].is_agent
            if task.is_paused and not (task.is_stopping or is_agent):
                continue
            changed: list[str] = []
            if task.is_running and task.number not in self._runners:
                with suppress(CodriverError):
                    changed = await self._room.checkpoints.list_changed_paths(task.number)
            self.stop_task(task, Reason.INTERRUPTED, detail, changed)
        await self._event_log.wait_until(
            lambda: not any(runner.stop_verdict for runner in self._runners.values())
        )

    async def run_tasks(self) -> None:
        # The previous server may have left tasks paused, or one without its "after" checkpoint.
        for paused_task in self._state.running_tasks.values():
            self._spawn_runner(paused_task, is_restored=True)
        await self._finish_task()
        while True:
            while not (task := self._find_startable_task()) or self._finishing_count:
                await self._event_log.changed.wait()
            terminal = select_terminal(self._state)
            offset = self._room.screens.get_offset(terminal)
            started = e.TaskStarted(self._state.scope, offset, terminal)
            self._event_log.record_event(started, task.number)
            self._spawn_runner(task)

    def _find_startable_task(self) -> OpenTask | None:
        state, limit = self._state, self._room.settings.parallel_tasks
        return next((it for it in state.queue if not describe_wait(state, it, limit)), None)

    def _require_queue_space(self) -> None:
        if len(self._state.queue) >= MAX_QUEUED_TASKS:
            raise BusyError(f"The queue is full ({MAX_QUEUED_TASKS} tasks). Try again later.")

    def _announce_wait(self, task_id: int) -> None:
        state = self._state
        if cause := describe_wait(state, state.tasks[task_id], self._room.settings.parallel_tasks):
            self._event_log.record_event(e.TaskWaiting(cause), task_id)

    def _spawn_runner(self, task: OpenTask, *, is_restored: bool = False) -> None:
        room, agent = self._room, self._agents.get(task.number)
        hooks = (AgentTaskHooks if agent else RoomTaskHooks)(room, task)
        arguments = room.model, hooks.sandbox, room.run_config, hooks
        runner = AgentRunner(*arguments, agent) if agent else TaskRunner(*arguments)
        self._runners[task.number] = runner
        room.background.spawn_task(self._run_task(task, runner, hooks, is_restored=is_restored))

    async def _run_task(
        self, task: OpenTask, runner: TaskRunner, hooks: RoomTaskHooks, *, is_restored: bool
    ) -> None:
        room = self._room
        try:
            if is_restored:
                result = await room.approvals.resume_after_response(task, runner)
            else:
                result = await self._start_task(task, runner, hooks)
            while isinstance(result, Paused):
                await room.approvals.post_request(task, result)
                result = await room.approvals.resume_after_response(task, runner)
        except StoreError:
            raise
        except CodriverError as error:
            result = self._build_result_from_log(task, Reason.SANDBOX_ERROR, str(error))
        except Exception as error:
            logger.exception("task %s raised an unexpected exception", task.number)
            result = self._build_result_from_log(task, Reason.INTERNAL_ERROR, str(error))
        if runner.stop_verdict and runner.stop_verdict.reason == Reason.PERSON:
            with suppress(CodriverError):
                await hooks.sandbox.kill_jobs()
        if task.number in self._agents:
            # The log has the steps. Repeating them at each ending would take quadratic space.
            result = replace(result, steps=[])
            await hooks.wait_for_checkpoint()
            with suppress(CodriverError):
                changed = await room.checkpoints.list_changed_paths(task.number)
                result = replace(result, changed=changed)
        del self._runners[task.number]
        self._record_ending(task, result)
        room.terminal_control.write_note(
            f"── task {task.number}: {result.outcome}\n", task.terminal
        )
        await self._finish_task(hooks)

    async def _start_task(
        self, task: OpenTask, runner: TaskRunner, hooks: RoomTaskHooks
    ) -> Result | Paused:
        room = self._room
        title = f"── task {task.number} from {task.by.name}: {task.text}"
        room.terminal_control.write_note(
            textwrap.shorten(title, 80, placeholder="…"), task.terminal
        )
        async with room.checkpoints.lock:
            hooks.start_checkpoint()
        if task_state := room.task_states.load_state(task.number):
            facts = self._memory.list_task_facts(task)
            return await runner.continue_task(
                task_state, task.continuation, task.by.name, facts, tuple(task.checks)
            )
        return await runner.run_task(self._memory.build_task(task))

    async def _finish_task(self, hooks: RoomTaskHooks | None = None) -> None:
        self._finishing_count += 1
        try:
            if hooks:
                await hooks.wait_for_checkpoint()
            await self._room.checkpoints.checkpoint_after_task()
        except CodriverError as error:
            self._event_log.record_event(e.Noted(f"No checkpoint after the task: {error}"))
        finally:
            self._finishing_count -= 1
            self._event_log.changed.notify_all()

    def stop_task(
        self, task: OpenTask, reason: Reason, detail: str, changed: Sequence[str] = ()
    ) -> None:
        if runner := self._runners.get(task.number):
            runner.stop_task(reason, detail)
            self._event_log.changed.notify_all()
        else:
            self._record_ending(task, self._build_result_from_log(task, reason, detail, changed))

    def _record_ending(self, task: OpenTask, result: Result) -> None:
        self._event_log.record_event(e.TaskEnded(result), task.number)
        if agent := self._agents.pop(task.number, None):
            agent.handle_task_end(result)

    def _build_result_from_log(
        self, task: OpenTask, reason: Reason, detail: str, changed: Sequence[str] = ()
    ) -> Result:
        """Build the stopped result of a task that has no runner."""
        entries = self._event_log.store.read_task_entries(task.number)
        return build_stopped_result(
            reason,
            detail if task.is_running else f"{detail} before it began",
            iterations_used=task.turn,
            iteration_budget=task.budget or self._room.run_config.max_turns,
            nudges=sum(isinstance(entry.event, Nudged) for entry in entries),
            steps=collect_steps(entries),
            changed=list(changed),
        )
