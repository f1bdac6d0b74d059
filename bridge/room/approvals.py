"""Paused tasks: posts an approval request or a question, and resumes the task on the response."""

import asyncio
import time

from codriver.bridge.harness.result import Reason, Result
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.state import Paused
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import (
    ApprovalAsked,
    ApprovalDecided,
    Member,
    QuestionAsked,
    Steered,
)
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.room.state import OpenTask
from codriver.bridge.room.task_states import TaskStateStore

# The next request is delayed by this much, so that a duplicate /approve cannot approve it.
DECISION_GAP_SECONDS = 0.5


class Approvals:
    def __init__(self, event_log: EventLog, task_states: TaskStateStore, timeout: float) -> None:
        self._event_log, self._state, self._timeout = event_log, event_log.state, timeout
        self._task_states = task_states
        # By task id: the decisions that have not reached their runner.
        self._decisions: dict[int, ApprovalDecided] = {}
        self._decided_at = 0.0

    async def post_request(self, task: OpenTask, paused: Paused) -> None:
        """Post nothing if an order arrives first, as that drops the call."""
        inbox = self._state.task_records[task.number].inbox
        await asyncio.sleep(self._decided_at + DECISION_GAP_SECONDS - time.monotonic())
        if any(
            isinstance(it.event, Steered) and it.seq > paused.state.last_message_seq for it in inbox
        ):
            return
        request_id, expires = self._state.last_request_id + 1, time.time() + self._timeout
        request = (
            QuestionAsked(paused.question, expires)
            if paused.question
            else ApprovalAsked(request_id, paused.tool, paused.preview, expires)
        )
        self._event_log.record_event(request, task.number)

    async def resume_after_response(self, task: OpenTask, runner: TaskRunner) -> Result | Paused:
        """Wait until the request is resolved, expires or `runner` is stopped; then resume it."""
        request = task.approval or task.question
        try:
            async with asyncio.timeout(request.expires - time.time() if request else None):
                await self._event_log.wait_until(lambda: runner.stop_verdict or not task.is_paused)
        except TimeoutError:
            # A response or a stop in the same event loop iteration takes precedence.
            if task.question:
                runner.stop_task(Reason.NEEDS_INPUT, f"nobody answered: {task.question.text}")
            elif task.approval and not runner.stop_verdict:
                self.record_decision(task, None, approved=False)
                runner.stop_task(Reason.APPROVAL_EXPIRED, "nobody decided the request in time")
        if not (task_state := self._task_states.load_state(task.number)):
            raise RefusedError(f"the state of task {task.number} is missing from the log")
        if decision := self._decisions.pop(task.number, None):
            return await runner.resume_task(task_state, decision.approved, decision.why)
        return await runner.resume_task(task_state)

    def decide_request(
        self, by: Member, request_id: int | None, approved: bool, reason: str = ""
    ) -> None:
        """`request_id` None selects the waiting request, unless tasks run side by side."""
        waiting = {
            task.approval.number: task
            for task in self._state.tasks.values()
            if task.approval and task.approval.expires >= time.time() and not task.is_stopping
        }
        if not waiting:
            raise RefusedError("Nothing is waiting for approval.")
        choices = " or ".join(map(str, waiting))
        if request_id is None:
            if any(task.is_parallel for task in waiting.values()):
                raise RefusedError(f"Tasks run side by side, so name the request: {choices}.")
            request_id = next(iter(waiting))
        if request_id not in waiting:
            raise RefusedError(f"Request {request_id} is not waiting; request {choices} is.")
        self.record_decision(waiting[request_id], by, approved, reason)

    def record_decision(
        self, task: OpenTask, by: Member | None, approved: bool, reason: str = ""
    ) -> None:
        """Close the request of `task`, if it has one. `by` is None for an expiry."""
        if task.approval:
            decision = ApprovalDecided(task.approval.number, by, approved, reason)
            self._event_log.record_event(decision, task.number)
            self._decisions[task.number], self._decided_at = decision, time.monotonic()

    def is_call_redacted(self, task: OpenTask) -> bool:
        """Whether the redactor would change a call of `task` that awaits approval."""
        task_state = self._task_states.load_state(task.number) if task.is_running else None
        calls = (
            task_state.pending_calls
            if task_state and task_state.approval_target is not None
            else []
        )
        return redact_value(calls, self._event_log.redactor) != calls
